"""Grammar masks, computed on threads beside the forward passes."""
