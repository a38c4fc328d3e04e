"""API keys: who is calling, which answers they own, and whose cached prefixes they share."""

import hmac
from collections.abc import Iterable
from hashlib import sha256

from aiohttp import web

from sdcp.frontend.api_errors import ApiError

ANYONE = b""
CALLER = web.RequestKey("caller", bytes)


class Keys:
    """Keys are held as digests, so that the time a look-up takes says nothing about them."""

    def __init__(self, keys: Iterable[str]) -> None:
        self._digests = set(map(_digest, keys))
        self.required = bool(self._digests)

    def caller(self, authorization: str) -> bytes:
        if not self.required:
            return ANYONE
        scheme, _, key = authorization.partition(" ")
        if scheme.lower() != "bearer" or (digest := _digest(key.strip())) not in self._digests:
            message = "Send a valid API key in the header `Authorization: Bearer KEY`."
            raise ApiError(401, message, code="invalid_api_key")
        return digest


def ownership(caller: bytes, session: bytes) -> bytes:
    """An answer's stored owner. It differs for each answer, so it neither shows nor links keys."""
    return hmac.digest(caller, b"owner\0" + session, "sha256")


def scope(caller: bytes, salt: str) -> bytes:
    """Cached prefixes are shared only within a scope, so timing reveals no other key's prompts."""
    return hmac.digest(caller, b"scope\0" + salt.encode(), "sha256")[:16]


def _digest(key: str) -> bytes:
    return sha256(key.encode(errors="surrogateescape")).digest()
