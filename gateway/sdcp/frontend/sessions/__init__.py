"""The front end's side of the protocol: placing, creating and reading sessions."""
