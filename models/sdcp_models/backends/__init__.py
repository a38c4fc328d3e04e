"""The forward passes. Each backend implements the interfaces of `runner`."""
