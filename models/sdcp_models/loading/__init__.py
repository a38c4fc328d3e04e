"""Finds a named model, loads it on the right backend, and gives it an engine."""
