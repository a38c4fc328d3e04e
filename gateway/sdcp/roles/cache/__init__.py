"""The cache role, which keeps KV pages, q rows and stored answers. Its readers check its data."""
