"""The web application, and the routes that generate nothing."""
