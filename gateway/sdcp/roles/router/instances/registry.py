"""The drafters and verifiers that are alive, as this router sees it (section 6.1 of the spec).

An instance is alive for `ttl_ms` after this router receives its status, by this router's clock.
Routers also write each status that they receive to the store and watch each other's writes, so an
instance that can reach one router is known to all.

A status that is already in the store when a router lists it may be of any age: it may be from
before the whole cluster was restarted. So it is only a reason to expect a report. Until the report
comes or is overdue, the instance is given no new session, and keeps those that it has.
"""

import logging
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TypeVar

from sdcp.protocol.rules import features
from sdcp.protocol.stored.routing import StoredStatus
from sdcp.protocol.wire import codec
from sdcp.protocol.wire.identifiers import to_base64url
from sdcp.protocol.wire.messages import Contract, Status, StatusRole
from sdcp.runtime.node import Node, now
from sdcp.runtime.ports import Delete, Entry, NoAnswer, Put, Store

log = logging.getLogger(__name__)
T = TypeVar("T")

MAX_TTL_S = 300
_REMEMBERED_MODELS = 64


@dataclass(slots=True)
class _Known:
    status: Status
    expires_at: float = 0
    first_hand_until: float = 0
    """The time until which the instance's own report to this router outranks any copy in etcd."""
    expected_until: float = 0
    """The time by which the instance must report, if its status was found in etcd at start-up."""


class Registry:
    def __init__(self, node: Node, store: Store, prefix: str) -> None:
        self.prefix = prefix
        self._node = node
        self._store = store
        self._known: dict[str, _Known] = {}
        self._writing: set[str] = set()
        self._served: deque[tuple[bytes | None, bytes | None]] = deque(maxlen=_REMEMBERED_MODELS)
        self._first_reports_due_at = now() + node.timing.status_ttl_s

    # Learning

    def report(self, status: Status) -> None:
        """Record a status that an instance has sent to this router, and share it through etcd."""
        expires_at = _expiry(status)
        # A withdrawal must outlast the store's copy of the last report, which may arrive later.
        first_hand_until = expires_at if status.ttl_ms else now() + self._node.timing.status_ttl_s
        self._learn(_Known(status, expires_at, first_hand_until))
        if status.ttl_ms and status.instance not in self._writing:
            self._writing.add(status.instance)
            self._node.spawn(self._write(status))

    def observe(self, entry: Entry, fresh: bool) -> None:
        """Record a status from etcd. It is `fresh` if a watch has just seen it being written."""
        if entry.value is None:
            return
        status = codec.decode(StoredStatus, entry.value).status
        known = self._known.get(status.instance)
        if known and known.first_hand_until >= now():
            return
        if fresh:
            self._learn(_Known(status, expires_at=_expiry(status)))
        elif known is None or not self.may_be_alive(status.instance):
            self._learn(_Known(status, expected_until=_expiry(status)))

    def _learn(self, known: _Known) -> None:
        status = known.status
        self._known[status.instance] = known
        digests = status.model, status.tokenizer
        if status.role == StatusRole.VERIFIER and digests not in self._served:
            self._served.append(digests)

    async def call(self, uri: str, send: Callable[[], Awaitable[T]]) -> T:
        """Make an idempotent call. If it goes unanswered twice, count the instance as expired.

        One lost message must not move an instance's sessions. The second try costs little when
        the instance really is gone: a dead process refuses it at once, and a hung one has
        usually let its status expire during the first, in which case there is no second.
        An instance whose status has arrived meanwhile is only slow, and stays alive.
        """
        known = self._known.get(uri)
        try:
            try:
                return await send()
            except NoAnswer:
                if not self.may_be_alive(uri):
                    raise
            return await send()
        except NoAnswer:
            if known and known is self._known.get(uri) and self.may_be_alive(uri):
                log.warning("%r does not answer", uri)
                known.expires_at = known.expected_until = 0
            raise

    async def forget_expired(self) -> None:
        for uri, known in list(self._known.items()):
            if max(known.expires_at, known.first_hand_until, known.expected_until) < now():
                await self._store.transact([], [Delete(self._key(uri))])
                if self._known.get(uri) is known:
                    del self._known[uri]

    # Asking

    def alive(self) -> list[Status]:
        """Return the instances that may be given new sessions."""
        return [known.status for known in self._known.values() if now() < known.expires_at]

    def may_be_alive(self, uri: str, boot_id: bytes | None = None) -> bool:
        """Return whether an instance may keep its sessions, as it may until its report is overdue.

        Another boot id means that the process which had them has died, even within its TTL.
        """
        if (known := self._known.get(uri)) is None:
            return now() < self._first_reports_due_at
        if now() < known.expected_until:
            return True
        return now() < known.expires_at and boot_id in (None, known.status.boot_id)

    def offers(self, uri: str, feature: str) -> bool:
        known = self._known.get(uri)
        return known is not None and feature in features.offered_by(known.status)

    def expects_a_verifier(self) -> bool:
        """Return whether etcd names a verifier that this router is still waiting to hear from."""
        return any(
            known.status.role == StatusRole.VERIFIER and now() < known.expected_until
            for known in self._known.values()
        )

    def is_foreign(self, contract: Contract) -> bool:
        """Return whether verifiers have reported, but never one with the contract's model."""
        return bool(self._served) and not any(
            model in (None, contract.target) and tokenizer in (None, contract.tokenizer)
            for model, tokenizer in self._served
        )

    def _key(self, uri: str) -> str:
        return self.prefix + to_base64url(uri.encode())

    async def _write(self, status: Status) -> None:
        try:
            put = Put(self._key(status.instance), codec.encode(StoredStatus(status=status)))
            await self._store.transact([], [put])
        finally:
            self._writing.discard(status.instance)


def _expiry(status: Status) -> float:
    return now() + min(status.ttl_ms / 1000, MAX_TTL_S)
