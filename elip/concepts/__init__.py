"""REAL: how often captions name each concept, and the prompts, subsets and classifiers that follow from it."""
