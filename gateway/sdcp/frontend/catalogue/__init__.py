"""The models that the front end serves, with each one's verifiers and sampling defaults."""
