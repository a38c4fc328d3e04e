"""What the gateways and the engines share. Nothing here imports torch."""
