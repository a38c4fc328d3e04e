"""Which session's tokens are on which pages of the KV pool. The backends hold the pages' memory."""
