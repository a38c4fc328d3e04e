"""Calls between gateways: `peers` makes them, and `resources` serves them."""
