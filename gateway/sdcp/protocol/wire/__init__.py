"""The spec's messages and errors, their CBOR encoding, and their digests."""
