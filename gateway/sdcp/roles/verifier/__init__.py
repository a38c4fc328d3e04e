"""The verifier: the only party that commits output."""
