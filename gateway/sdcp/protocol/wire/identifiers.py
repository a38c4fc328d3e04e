"""The identifiers of peers and sessions, and their spelling in URL paths."""

import base64
import re
from enum import StrEnum
from functools import lru_cache
from typing import NamedTuple

SESSION_ID_BYTES = 16
NO_SESSION = bytes(SESSION_ID_BYTES)
"""An id that no session has, which gateways ask about to see whether a router works."""


class Role(StrEnum):
    """A peer's role, which its certificate gives as the organisational unit."""

    ROUTER = "router"
    DRAFTER = "drafter"
    VERIFIER = "verifier"
    CACHE = "cache"
    FRONTEND = "frontend"
    OPERATOR = "operator"


class Peer(NamedTuple):
    """The holder of a verified client certificate."""

    uri: str
    role: Role


def to_base64url(data: bytes) -> str:
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()


def from_base64url(text: str) -> bytes:
    if not re.fullmatch(r"[A-Za-z0-9_-]*", text):
        raise ValueError("not base64url")
    return base64.urlsafe_b64decode(text + "=" * (-len(text) % 4))


@lru_cache(maxsize=4096)  # A reader names its session again after every round.
def parse_session_id(text: str) -> bytes:
    session = from_base64url(text)
    if len(session) != SESSION_ID_BYTES:
        raise ValueError("not a session id")
    return session
