"""Trains a draft model to agree with one target. `__main__` has the steps."""
