"""Black-box checks of any drafter, verifier or router, by the spec alone."""
