"""API keys: who is calling, which answers they own, and whose cached prefixes they share."""

import hmac
import json
from collections.abc import Mapping
from hashlib import sha256
from typing import Any

from aiohttp import web

from sdcp.frontend.allowance import Allowance
from sdcp.frontend.api_errors import ApiError
from sdcp.tenants import Tenant

ANYONE = b""
CALLER = web.RequestKey("caller", bytes)


class Keys:
    """Keys are held as digests, so that the time a look-up takes says nothing about them."""

    def __init__(self, tenants: Mapping[str, Tenant]) -> None:
        self.required = bool(tenants)
        self._allowances: dict[str | bytes, Allowance] = {}
        self.replace(tenants)

    def replace(self, tenants: Mapping[str, Tenant]) -> None:
        """Any thread may call this. Keys stay required even if none is left."""
        self._tenants = {key_digest(key): tenant for key, tenant in tenants.items()}

    def caller(self, authorization: str) -> tuple[bytes, Allowance]:
        if not self.required:
            return ANYONE, Allowance(Tenant())
        scheme, _, key = authorization.partition(" ")
        tenant = self._tenants.get(digest := key_digest(key.strip()))
        if scheme.lower() != "bearer" or tenant is None:
            message = "Send a valid API key in the header `Authorization: Bearer KEY`."
            raise ApiError(401, message, code="invalid_api_key")
        allowance = self._allowances.setdefault(tenant.name or digest, Allowance(tenant))
        allowance.tenant = tenant
        return digest, allowance


def ownership(caller: bytes, session: bytes) -> bytes:
    """An answer's stored owner. It differs for each answer, so it neither shows nor links keys."""
    return hmac.digest(caller, b"owner\0" + session, "sha256")


def scope(caller: bytes, salt: str) -> bytes:
    """Cached prefixes are shared only within a scope, so timing reveals no other key's prompts."""
    return hmac.digest(caller, b"scope\0" + salt.encode(), "sha256")[:16]


def author(caller: bytes, labels: list[Any]) -> bytes:
    """Names one end user of a key to the drafters, which keep each author's texts apart."""
    return hmac.digest(caller, b"author\0" + json.dumps(labels).encode(), "sha256")[:16]


def key_digest(key: str) -> bytes:
    return sha256(key.encode(errors="surrogateescape")).digest()
