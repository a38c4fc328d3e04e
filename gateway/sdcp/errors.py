"""Errors that the person at the terminal can put right."""

from pydantic import ValidationError


class UserError(Exception):
    """Shown as one message, with no traceback. It says what is wrong and what to do."""


def first_fault(error: ValidationError) -> tuple[str, str]:
    """Where a value failed validation, and why."""
    fault = error.errors(include_input=False, include_url=False)[0]
    return ".".join(map(str, fault["loc"])), fault["msg"].removeprefix("Value error, ")
