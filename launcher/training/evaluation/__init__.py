"""Scoring a model, alone or beside its base: as a job of its own, or at the end of training."""
