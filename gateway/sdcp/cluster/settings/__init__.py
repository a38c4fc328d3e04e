"""A cluster's settings, and the files that they name."""
