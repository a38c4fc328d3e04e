"""The two ways in which the model side says no. Each message is one sentence for the caller."""


class ModelError(Exception):
    """The model cannot be served."""


class CallError(Exception):
    """One call cannot be answered; the others in its batch are unharmed."""
