"""The cache's HTTP resources: leased objects, KV pages and stored answers."""

import asyncio
from collections import Counter

from sdcp.protocol.extensions.resources import Found, Level, Lookup, Usage
from sdcp.protocol.wire.identifiers import Peer, Role
from sdcp.protocol.wire.problems import Forbidden, NotFound, Unavailable
from sdcp.protocol.wire.q_rows import DENSE_MEDIA_TYPE, SPARSE_MEDIA_TYPE, QRows
from sdcp.roles.cache.answer_store import AnswerStore
from sdcp.roles.cache.memory import Leased, Memory
from sdcp.roles.cache.page_store import PAGE_NAME, PageStore
from sdcp.rpc.resources import Call, Resource, Resources
from sdcp.runtime import metrics
from sdcp.runtime.node import Node, now
from sdcp.runtime.ports import ObjectStore, Request, Response

_MEMORY, _STORE = 2, 3


class Cache:
    def __init__(self, node: Node, pages: ObjectStore, answers: ObjectStore) -> None:
        self._node = node
        self._memory = Memory(node.limits.cache_mb << 20, node.timing.page_s)
        self._store = PageStore(pages, node.limits.store_mb << 20, node.timing.page_s)
        self._answers = AnswerStore(node, answers)
        self._found: Counter[int] = Counter()
        """How many of the pages that readers looked for were at each level, with 0 for none."""
        models = (Role.DRAFTER, Role.VERIFIER)
        users = (Role.ROUTER, *models)
        self.resources = Resources(
            [
                Resource("PUT", "objects/{id}", users, self._put),
                Resource("GET", "objects/{id}", users, self._get),
                Resource("DELETE", "objects/{id}", users, self._release),
                Resource("POST", "lookups", models, self._look_up),
                Resource("PUT", "pages/{id}", models, self._put_page),
                Resource("GET", "pages/{id}", models, self._get_page),
                Resource("DELETE", "pages/{id}", models, self._discard_page),
                Resource("PUT", "answers/{id}", [Role.ROUTER], self._answers.put),
                Resource("GET", "answers/{id}", [Role.ROUTER], self._answers.get),
                Resource("DELETE", "answers/{id}", [Role.ROUTER], self._answers.delete),
                Resource("GET", "usage", [Role.OPERATOR], self.usage),
            ]
        )

    def start(self) -> None:
        self._node.every(self._node.timing.check_s, self._memory.expire)
        self._node.every(self._node.timing.stall_s, self._store.refresh_index)
        self._node.every(self._node.timing.stall_s, self._store.expire)
        self._node.every(self._node.timing.stall_s, self._answers.expire)

    async def handle(self, peer: Peer, request: Request) -> Response:
        return await self.resources.handle(peer, request)

    async def drain(self) -> None:
        """Do nothing, since a cache's pages are in the store and drafters republish q rows."""

    def fit(self) -> bool:
        """Return True, since a cache serves q rows and pages from memory even without a store."""
        return True

    def set_gauges(self) -> None:
        levels: dict[int, Memory | PageStore] = {_MEMORY: self._memory, _STORE: self._store}
        for level, held in levels.items():
            metrics.cache_used.labels(level).set(held.used_bytes)
            metrics.cache_budget.labels(level).set(held.budget_bytes)

    async def usage(self, _: Call) -> Usage:
        memory, store, found = self._memory, self._store, self._found

        def describe(level: int, held: Memory | PageStore, misses: int) -> Level:
            sizes = {"used_bytes": held.used_bytes, "budget_bytes": held.budget_bytes}
            return Level(level=level, **sizes, hits=found[level], misses=misses)

        levels = [
            describe(_MEMORY, memory, found[0] + found[_STORE]),
            describe(_STORE, store, found[0]),
        ]
        load = 100 * memory.leased_bytes // memory.budget_bytes
        faults = store.faults + self._answers.faults
        return Usage(load=load, objects=len(memory.leased), levels=levels, cache_faults=faults)

    # Leased objects

    async def _put(self, call: Call) -> None:
        body = call.request.body
        if sparse := call.request.content_type == SPARSE_MEDIA_TYPE:
            QRows.from_sparse(body)  # A malformed body is the writer's error, not a reader's.
        self._check_owner(call)
        lease_s = self._node.timing.lease_s
        if (lease_ms := call.number("lease_ms")) is not None:
            lease_s = min(lease_s, lease_ms / 1000)
        self._memory.lease(call.name, Leased(body, sparse, call.peer.uri, now() + lease_s))

    async def _get(self, call: Call) -> Response:
        if (found := self._memory.find(call.name)) is None:
            raise NotFound("no such object")
        if not found.sparse:
            return Response(200, found.body, DENSE_MEDIA_TYPE)
        if SPARSE_MEDIA_TYPE in call.request.accept:
            return Response(200, found.body, SPARSE_MEDIA_TYPE)
        return Response(200, QRows.from_sparse(found.body).to_dense(), DENSE_MEDIA_TYPE)

    async def _release(self, call: Call) -> None:
        self._check_owner(call)
        self._memory.release(call.name)

    def _check_owner(self, call: Call) -> None:
        found = self._memory.find(call.name)
        if found and found.owner != call.peer.uri:
            raise Forbidden("another instance holds the lease on this object")

    # Pages

    async def _look_up(self, call: Call) -> Found:
        lookup = call.body(Lookup)
        levels = [self._level_of(name, lookup.reading) for name in lookup.names]
        if lookup.reading:
            self._found.update(levels)
            for level, count in Counter(levels).items():
                metrics.cache_lookups.labels(level or "nowhere").inc(count)
        # Touching the last page first makes a prefix be evicted from its end.
        for name in reversed(lookup.names):
            self._memory.touch(name)
            self._store.touch(name)
        return Found(levels=bytes(levels))

    def _level_of(self, name: str, reading: bool) -> int:
        stored = self._store.holds(name)
        # A writer is asked again for a page that the store missed while it was down.
        wanted = not (reading or stored) and self._store.writable and self._store.budget_bytes
        if self._memory.page(name) is not None and not wanted:
            return _MEMORY
        return _STORE if stored else 0

    async def _put_page(self, call: Call) -> None:
        name, body = _page_name(call), call.request.body
        self._memory.keep(name, body)
        # Waiting for the store slows the writer to its pace. The wait is short, or a slow store
        # would look like a dead cache.
        writing = self._node.spawn(self._store.write(name, body))
        await asyncio.wait([writing], timeout=self._node.timing.call_timeout_s / 3)

    async def _get_page(self, call: Call) -> Response:
        if (body := self._memory.page(name := _page_name(call))) is None:
            reading = self._node.spawn(self._read_from_store(name))
            await asyncio.wait([reading], timeout=self._node.timing.call_timeout_s * 2 / 3)
            if not reading.done():
                raise Unavailable("the store is slow")
            body = reading.result()
        if body is None:
            raise NotFound("no such page")
        return Response(200, body, DENSE_MEDIA_TYPE)

    async def _read_from_store(self, name: str) -> bytes | None:
        if (body := await self._store.read(name)) is not None:
            self._memory.keep_if_wanted_again(name, body)
        return body

    async def _discard_page(self, call: Call) -> None:
        self._memory.drop(name := _page_name(call))
        self._node.spawn(self._store.discard(name))


def _page_name(call: Call) -> str:
    if not PAGE_NAME.fullmatch(call.name):
        raise NotFound("a page's name is 64 hexadecimal digits")
    return call.name
