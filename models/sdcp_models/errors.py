"""The errors of loading and running a model. Each message is one sentence for the caller."""

BAD_LOGITS = "The model's logits are NaN or infinite."


class ModelError(Exception):
    """The error for a model that cannot be served."""


class NeedsVllm(ModelError):
    """The native engine lacks something that the model's architecture uses."""


class BadRequest(Exception):
    """One request cannot be answered. The others in its batch are unharmed."""


def first_line(error: BaseException) -> str:
    """Return the first line of an error's message, without its full stop."""
    return (str(error).strip() or repr(error)).splitlines()[0].rstrip(".")
