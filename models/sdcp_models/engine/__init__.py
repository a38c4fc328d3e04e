"""The loop that answers a batch of draft and verify requests, on any backend."""
