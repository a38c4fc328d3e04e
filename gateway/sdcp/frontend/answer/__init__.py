"""The neutral events of an answer, which are made from its sessions' tokens."""
