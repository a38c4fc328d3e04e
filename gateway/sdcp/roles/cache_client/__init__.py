"""The cache gateways as the other roles use them: for KV pages, q rows and long prompts."""
