"""The wiring that makes a running gateway out of settings, a role and the real adapters."""
