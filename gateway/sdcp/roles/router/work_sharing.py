"""Divides the periodic work among the living routers: checking verifiers and retiring sessions.

Each router writes a key to the store again and again, and watches the others do so. The verifiers
are dealt out in the order of their URIs, so the shares are even, and those of a router that dies
pass to the others. Routers may disagree for a moment. That only delays or repeats a check.
"""

from collections.abc import Callable, Iterable

from sdcp.protocol.stored.records import Stored
from sdcp.protocol.wire import codec
from sdcp.protocol.wire.identifiers import to_base64url
from sdcp.runtime.node import Node, now
from sdcp.runtime.ports import Delete, Entry, Put, Store


class WorkSharing:
    def __init__(self, node: Node, store: Store, prefix: str) -> None:
        self.prefix = prefix
        self._store = store
        self._ttl_s = node.timing.status_ttl_s
        self._own_key = prefix + to_base64url(node.uri.encode())
        self._others: dict[str, float] = {}
        """The time at which each other router counts as dead, keyed by its key in etcd."""

    def observe(self, entry: Entry, fresh: bool) -> None:
        """Note another router's heartbeat key. Only a `fresh` write shows that it is alive."""
        if entry.value is None:
            self._others.pop(entry.key, None)
        elif entry.key != self._own_key:
            self._others[entry.key] = now() + self._ttl_s * fresh

    async def renew(self) -> None:
        expired = [Delete(key) for key, expires_at in self._others.items() if expires_at < now()]
        await self._store.transact([], [Put(self._own_key, codec.encode(Stored())), *expired[:1]])

    def verifiers_of_others(self, verifiers: Iterable[str]) -> set[str]:
        own, routers = self._position()
        return {uri for place, uri in enumerate(sorted(verifiers)) if place % routers != own}

    def own_sessions(self) -> Callable[[bytes], bool]:
        """Return a test of whether a session's or a group's id is in this router's share."""
        own, routers = self._position()
        return lambda session: session[-1] % routers == own

    def _position(self) -> tuple[int, int]:
        """Return this router's index among the living routers, and the number of those."""
        living = [key for key, expires_at in self._others.items() if now() < expires_at]
        return sum(key < self._own_key for key in living), len(living) + 1
