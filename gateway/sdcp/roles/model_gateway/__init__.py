"""What the drafter and the verifier share, as the two gateways that each drive a model."""
