"""Decisions about drafting that several parts share. Nothing here does I/O."""
