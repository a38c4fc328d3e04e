"""The two ways in which the model side says no. Each message is one sentence for the caller."""


class ModelError(Exception):
    """The model cannot be served."""


class BadRequest(Exception):
    """One request cannot be answered. The others in its batch are unharmed."""
