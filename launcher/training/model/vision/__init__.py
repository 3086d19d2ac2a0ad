"""Pictures in training: the vision tower, the cache of its features, and what each model family does with them."""
