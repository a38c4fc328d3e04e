"""Tracks which session's tokens are on which pages of the KV pool. Backends hold the memory."""
