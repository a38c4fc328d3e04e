"""The other roles' client of the cache gateways, for KV pages, q rows and long prompts."""
