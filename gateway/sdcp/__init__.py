"""The gateways of the Speculative Decoding Coordination Protocol (SDCP)."""
