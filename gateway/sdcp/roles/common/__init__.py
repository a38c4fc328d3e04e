"""What more than one role needs."""
