"""Errors in the shape that OpenAI's clients expect."""

from typing import Any, Self

from sdcp.protocol.problems import BadContract, Problem, TooLarge

_TYPES = {
    401: "authentication_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "server_error",
}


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
        if not isinstance(problem, Problem):
            return problem
        if isinstance(problem, BadContract | TooLarge):
            return cls(400, str(problem))
        return cls(problem.status if problem.status in (429, 503) else 500, str(problem))

    def headers(self) -> dict[str, str]:
        if self.status == 401:
            return {"WWW-Authenticate": "Bearer"}
        return {"Retry-After": "1"} if self.status in (429, 503) else {}

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        error = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        return {"error": error}
