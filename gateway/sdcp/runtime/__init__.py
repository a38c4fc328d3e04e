"""What every gateway process is given: its ports to the world, its tuning, metrics and traces."""
