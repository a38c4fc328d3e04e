"""The cache: levels 2 and 3. It is trusted with nothing."""
