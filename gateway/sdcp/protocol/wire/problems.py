"""Errors as Problem Details (RFC 9457): the eight types of table 2, and plain HTTP ones."""

import json
from http import HTTPStatus
from typing import Any, ClassVar

from sdcp.protocol.wire.identifiers import from_base64url, to_base64url
from sdcp.protocol.wire.messages import SessionState

MEDIA_TYPE = "application/problem+json"
_MOST_BYTES_READ = 16 << 10
_TYPE_PREFIX = "https://iana.org/assignments/http-problem-types#"


class Problem(Exception):
    status: int = 500
    suffix: ClassVar[str | None] = None

    def __init__(self, detail: str = "", code: str | None = None) -> None:
        """`code` is an extension member, for causes that the spec gives no type of their own."""
        super().__init__(detail)
        self.code = code

    @property
    def transient(self) -> bool:
        """Whether the same request may succeed if it is sent again."""
        return self.status in (408, 429) or self.status >= 500

    def members(self) -> dict[str, Any]:
        return {
            "type": _TYPE_PREFIX + self.suffix if self.suffix else "about:blank",
            "title": self.suffix or HTTPStatus(self.status).phrase,
            "status": self.status,
            "detail": str(self),
        } | ({"code": self.code} if self.code else {})

    def to_json(self) -> bytes:
        return json.dumps(self.members()).encode()


class StaleEpoch(Problem):
    status, suffix = 409, "sdcp-stale-epoch"


class StaleBase(Problem):
    status, suffix = 409, "sdcp-stale-base"

    def __init__(self, detail: str, state: SessionState | None = None) -> None:
        super().__init__(detail)
        self.state = state

    def members(self) -> dict[str, Any]:
        members = super().members()
        if self.state:
            members["session_state"] = self.state.model_dump(exclude_none=True) | {
                "session": to_base64url(self.state.session),
                "digest": to_base64url(self.state.digest),
            }
        return members


class QUnavailable(Problem):
    status, suffix = 409, "sdcp-q-unavailable"


class BadContract(Problem):
    status, suffix = 422, "sdcp-bad-contract"


class Limit(Problem):
    status, suffix = 422, "sdcp-limit"


class SessionClosed(Problem):
    status, suffix = 410, "sdcp-session-closed"


class BadProposal(Problem):
    status, suffix = 422, "sdcp-bad-proposal"


class NotAssigned(Problem):
    status, suffix = 403, "sdcp-not-assigned"


class Malformed(Problem):
    status = 400


class Forbidden(Problem):
    status = 403


class NotFound(Problem):
    status = 404


class MethodNotAllowed(Problem):
    status = 405


class TooSlow(Problem):
    status = 408


class Conflict(Problem):
    status = 409


class TooLarge(Problem):
    status = 413


class UnsupportedMediaType(Problem):
    status = 415


class Overloaded(Problem):
    status = 429


class Unavailable(Problem):
    status = 503


_KINDS = Problem.__subclasses__()
_BY_STATUS = {kind.status: kind for kind in _KINDS if not kind.suffix}


def parse_problem(status: int, body: bytes) -> Problem:
    """Rebuild a peer's error. One that is not Problem Details is known by its status alone."""
    try:
        members = json.loads(body[:_MOST_BYTES_READ])
        detail = str(members.get("detail", ""))
        code = str(members.get("code") or "") or None
        type_uri = str(members.get("type", ""))
        kind = next((k for k in _KINDS if k.suffix and type_uri.endswith(k.suffix)), None)
        if kind is StaleBase and (state := members.get("session_state")):
            for name in ("session", "digest"):
                state[name] = from_base64url(state[name])
            return StaleBase(detail, SessionState.model_validate(state))
    except (ValueError, AttributeError, KeyError, TypeError, RecursionError):
        kind, detail, code = None, f"HTTP status {status}", None
    by_class = Malformed if 400 <= status < 500 else Unavailable
    problem = (kind or _BY_STATUS.get(status, by_class))(detail)
    problem.code = code
    return problem
