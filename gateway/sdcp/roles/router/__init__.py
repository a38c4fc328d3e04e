"""The router: places sessions, and places them again when something fails."""
