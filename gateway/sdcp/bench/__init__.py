"""Measures any OpenAI-compatible server, as its clients see it."""
