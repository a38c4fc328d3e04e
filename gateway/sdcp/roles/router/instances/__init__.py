"""Which drafters, verifiers and routers are alive, and which of them suits a session."""
