"""The router's view of the drafters and verifiers, and its choice among them for a session."""
