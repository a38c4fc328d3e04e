"""Certificate files, and how a running process takes up new ones."""
