"""The APIs that clients speak. Each is a folder that only translates (see dialect.py)."""
