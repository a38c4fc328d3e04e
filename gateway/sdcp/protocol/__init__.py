"""The protocol itself: values and transitions, with no I/O, clock or entropy."""
