"""Errors that the person at the terminal can put right."""

from collections.abc import Callable

from pydantic import ValidationError


class UserError(Exception):
    """An error that says what is wrong and what to do, and is shown with no traceback."""

    @classmethod
    def raise_together(cls, *checks: Callable[[], object]) -> None:
        """Run every check, so that one attempt shows all that is wrong."""
        messages: list[str] = []
        for check in checks:
            try:
                check()
            except UserError as error:
                messages += str(error).split("\n")
        if messages:
            raise cls("\n".join(dict.fromkeys(messages)))


def first_fault(error: ValidationError) -> tuple[str, str]:
    """Return the dotted name of the first field that failed validation, and the reason."""
    fault = error.errors(include_input=False, include_url=False)[0]
    return ".".join(map(str, fault["loc"])), fault["msg"].removeprefix("Value error, ")
