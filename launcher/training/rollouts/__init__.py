"""Sampling completions and episodes from the model in training."""
