"""The protocol's decisions, as pure functions. Start at `session`, a session's state machine."""
