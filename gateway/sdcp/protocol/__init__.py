"""SDCP's messages, stored formats and state transitions, with no I/O, clock or entropy."""
