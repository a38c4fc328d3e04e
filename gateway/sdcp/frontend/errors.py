"""The errors that clients see, before a dialect gives them its own JSON shape."""

import logging
import re
from collections.abc import Callable
from typing import Self

from sdcp.protocol.extensions.resources import UNKNOWN_MODEL
from sdcp.protocol.wire.problems import BadContract, Problem, TooLarge

log = logging.getLogger(__name__)

# This matches a URL, a host with a port, an IP address, and a file's path.
_ADDRESS = re.compile(
    r"://|\bunix:|([a-z][\w.-]{0,253}|\]):\d{2,5}\b|\b\d{1,3}(\.\d{1,3}){3}\b|::[\da-f]+\b"
    r"|(^|\s)/(?!v1/)[\w.-]+/",
    re.IGNORECASE,
)


def excerpt(text: str, characters: int = 80) -> str:
    """Cut a client's text to at most one short line, for quoting in an error."""
    line = "".join(text[:characters].splitlines()[:1])
    return text if line == text else f"{line}..."


def without_addresses(cause: str) -> str:
    """Return a failure's cause for a client to read. A cause that names an address is only logged.

    All of such a text is withheld, since a library's own words may repeat the host in any form.
    """
    if not _ADDRESS.search(cause):
        return cause
    log.warning("a request failed", extra={"cause": cause})
    return "A part of the cluster failed or did not answer. The front end's log says which."


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(without_addresses(message) if status >= 500 else message)
        self.status = status
        self.param = param
        self.code = code

    @classmethod
    def of(cls, problem: Problem | Self) -> Self:
        """Convert a failure, which may be another gateway's, to the error that a client gets."""
        if not isinstance(problem, Problem):
            return problem
        if problem.code == UNKNOWN_MODEL:
            # We ask only for weights that have been up. The router may have started since then.
            return cls(503, "No verifier of this model is up.")
        cause = without_addresses(str(problem))
        if isinstance(problem, BadContract | TooLarge):
            return cls(400, cause)
        return cls(problem.status if problem.status in (429, 503) else 500, cause)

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
