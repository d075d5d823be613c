"""Training a model's scores, on one process or several."""
