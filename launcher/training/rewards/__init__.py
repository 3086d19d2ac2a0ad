"""Scoring what the model sampled."""
