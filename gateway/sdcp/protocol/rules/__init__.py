"""What a verifier may do with a session, and what it must then record. Start at `session`."""
