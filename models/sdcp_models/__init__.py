"""What runs inside Triton: the draft and target models."""
