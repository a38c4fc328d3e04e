"""An operator's tools for a cluster: its certificates, its catalogue and a view of its state."""
