"""The router keeps each running session on a living verifier and drafter. Start at `reconciler`."""
