"""Reading sources, and preparing them for training."""
