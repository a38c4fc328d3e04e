"""Errors in the shape that OpenAI's clients expect."""

from collections.abc import Callable
from typing import Any, Self

from sdcp.protocol.extensions import UNKNOWN_MODEL
from sdcp.protocol.problems import BadContract, Problem, TooLarge

_TYPES = {
    401: "authentication_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "server_error",
}


def excerpt(text: str, characters: int = 80) -> str:
    """At most one line of a text that came from a client, for quoting in an error."""
    line = "".join(text[:characters].splitlines()[:1])
    return text if line == text else f"{line}..."


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code

    @classmethod
    def of(cls, problem: Problem | Self) -> Self:
        """What a client is told of a failure, which may be another gateway's."""
        if not isinstance(problem, Problem):
            return problem
        if str(problem) == UNKNOWN_MODEL:
            # We ask only for weights that have been up. The router may have started since then.
            return cls(503, "No verifier of this model is up.")
        if isinstance(problem, BadContract | TooLarge):
            return cls(400, str(problem))
        return cls(problem.status if problem.status in (429, 503) else 500, str(problem))

    @classmethod
    def raise_together(cls, *checks: Callable[[], object]) -> None:
        """Run every check, and raise one error with the messages of all that fail."""
        errors = []
        for check in checks:
            try:
                check()
            except cls as error:
                errors.append(error)
        if errors:
            raise cls(errors[0].status, " ".join(map(str, errors)), errors[0].param, errors[0].code)

    def headers(self) -> dict[str, str]:
        if self.status == 401:
            return {"WWW-Authenticate": "Bearer"}
        return {"Retry-After": "1"} if self.status in (429, 503) else {}

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        error = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        return {"error": error}
