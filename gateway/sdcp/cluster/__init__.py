"""Configuration, certificates, and a whole cluster on one machine."""
