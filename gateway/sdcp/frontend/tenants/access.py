"""API keys: who is calling, which answers they own, and whose cached prefixes they share."""

import hmac
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from hashlib import sha256
from typing import Any

from sdcp.frontend.errors import ApiError
from sdcp.tenancy.tenants import Tenant

_HALF = 16  # of an answer's stored owner, in bytes


@dataclass(frozen=True, slots=True)
class Caller:
    key: bytes
    """The key's digest, which is empty where the API has no keys."""
    tenant: Tenant
    tenant_keys: tuple[bytes, ...]
    """The digests of this key and of the others that have its name."""

    @property
    def tenant_id(self) -> bytes:
        """The id that all keys of one name share, or the key's digest if it has no name."""
        name = self.tenant.name
        return b"name\0" + sha256(name.encode()).digest() if name else self.key


ANYONE = Caller(b"", Tenant(), (b"",))


class Keys:
    """The valid API keys, held as digests so that a look-up's timing reveals nothing of them."""

    def __init__(self, tenants: Mapping[str, Tenant]) -> None:
        self.required = bool(tenants)
        self.replace(tenants)

    def replace(self, tenants: Mapping[str, Tenant]) -> None:
        """Replace the keys, from any thread. A key stays required even if none is left."""
        self._callers = {caller.key: caller for caller in callers_of(tenants)}

    def is_revoked(self, caller: Caller) -> bool:
        return self.required and caller.key not in self._callers

    def caller(self, authorization: str) -> Caller:
        if not self.required:
            return ANYONE
        scheme, _, key = authorization.partition(" ")
        caller = self._callers.get(_digest(key.strip()))
        if scheme.lower() != "bearer" or caller is None:
            message = "Send a valid API key in the header `Authorization: Bearer KEY`."
            raise ApiError(401, message, code="invalid_api_key")
        return caller


def callers_of(tenants: Mapping[str, Tenant]) -> list[Caller]:
    by_name: dict[str | bytes, dict[bytes, Tenant]] = {}
    for key, tenant in tenants.items():
        digest = _digest(key)
        by_name.setdefault(tenant.name or digest, {})[digest] = tenant
    return [
        Caller(digest, tenant, tuple(group))
        for group in by_name.values()
        for digest, tenant in group.items()
    ]


def ownership(caller: Caller, session: bytes) -> bytes:
    """Return the owner to store with an answer. It differs for each answer and reveals no key.

    One half stands for the name and the other for the key, so the answer survives a change of
    either. In a stored memo of version 1 or 2, both halves may stand for the key.
    """
    return _mark(caller.tenant_id, session)[:_HALF] + _mark(caller.key, session)[_HALF:]


def owns(caller: Caller, session: bytes, owner: bytes) -> bool:
    """Say whether the answer with this first session and this stored owner is the caller's."""
    return hmac.compare_digest(owner[:_HALF], _mark(caller.tenant_id, session)[:_HALF]) or any(
        hmac.compare_digest(owner[_HALF:], _mark(key, session)[_HALF:])
        for key in caller.tenant_keys
    )


def scope(caller: Caller, salt: str, end_user: Sequence[Any]) -> bytes:
    """Cached prefixes are shared only within a scope. So neither timing nor the count of cached
    tokens confirms a guess at the prompt of another key, or of another named end user.
    """
    text = f"user\0{json.dumps([salt, *end_user])}" if any(end_user) else f"scope\0{salt}"
    return hmac.digest(caller.key, text.encode(), "sha256")[:16]


def author(caller: Caller, labels: list[Any]) -> bytes:
    """Return the id of a key's end user, by which drafters keep each author's texts apart."""
    return hmac.digest(caller.key, b"author\0" + json.dumps(labels).encode(), "sha256")[:16]


def tenant_mark(caller: Caller) -> bytes | None:
    """Return the opaque tenant id by which schedulers take turns, or None without API keys."""
    return hmac.digest(caller.tenant_id, b"tenant", "sha256")[:16] if caller.key else None


def _mark(holder: bytes, session: bytes) -> bytes:
    return hmac.digest(holder, b"owner\0" + session, "sha256")


def _digest(key: str) -> bytes:
    return sha256(key.encode(errors="surrogateescape")).digest()
