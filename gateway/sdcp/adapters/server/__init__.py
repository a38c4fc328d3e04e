"""The servers of a gateway: Envoy or anycorn for the protocol, and a plain port for metrics."""
