"""The ways in which the model side says no. Each message is one sentence for the caller."""

BAD_LOGITS = "The model's logits are NaN or infinite."


class ModelError(Exception):
    """The model cannot be served."""


class NeedsVllm(ModelError):
    """The native engine lacks something that the model's architecture uses."""


class BadRequest(Exception):
    """One request cannot be answered. The others in its batch are unharmed."""


def first_line(error: BaseException) -> str:
    """Of a library's message, as a clause."""
    return (str(error).strip() or repr(error)).splitlines()[0].rstrip(".")
