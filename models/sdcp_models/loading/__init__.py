"""From a model's name to an engine that is ready to serve."""
