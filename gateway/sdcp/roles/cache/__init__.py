"""The cache role: level 2 in memory and level 3 in an object store. Readers check its data."""
