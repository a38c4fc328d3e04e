"""What an operator does to a running cluster: certificates, the catalogue and a view of its state."""
