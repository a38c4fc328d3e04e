"""The router serves, stores and deletes the sessions that are suspended or have ended."""
