"""The verifier, which is the only role that commits output. Start at `live_session`."""
