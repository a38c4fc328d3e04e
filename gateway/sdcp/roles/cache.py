"""The cache: opaque objects in memory, each under its writer's lease."""

from dataclasses import dataclass

from sdcp.ports import Request, Response
from sdcp.protocol.extensions import Usage
from sdcp.protocol.identity import Peer, Role
from sdcp.protocol.problems import Forbidden, NotFound, Overloaded, TooLarge
from sdcp.protocol.q_rows import DENSE_MEDIA_TYPE, SPARSE_MEDIA_TYPE, QRows
from sdcp.roles.common.node import Node, now
from sdcp.roles.common.resources import Call, Resource, Resources

MAX_OBJECT_BYTES = 64 << 20
_OVERHEAD_BYTES = 512  # so that the budget bounds the number of objects too


@dataclass(frozen=True, slots=True)
class _Object:
    body: bytes
    sparse: bool
    size: int
    owner: str
    expires_at: float


class Cache:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._objects: dict[str, _Object] = {}
        self._used_bytes = 0
        self._budget_bytes = node.limits.cache_mb << 20
        users = (Role.ROUTER, Role.DRAFTER, Role.VERIFIER)
        self.resources = Resources(
            [
                Resource("PUT", "objects/{id}", users, self._put),
                Resource("GET", "objects/{id}", users, self._get),
                Resource("DELETE", "objects/{id}", users, self._release),
                Resource("GET", "usage", [Role.OPERATOR], self.usage),
            ]
        )

    def start(self) -> None:
        self._node.every(self._node.timing.check_s, self._expire)

    async def handle(self, peer: Peer, request: Request) -> Response:
        return await self.resources.handle(peer, request)

    async def drain(self) -> None:
        """Nothing to hand on: a drafter publishes its rows again."""

    async def usage(self, _: Call) -> Usage:
        return Usage(load=100 * self._used_bytes // self._budget_bytes, objects=len(self._objects))

    async def _put(self, call: Call) -> None:
        body = call.request.body
        if sparse := call.request.content_type == SPARSE_MEDIA_TYPE:
            rows = QRows.from_sparse(body)
            if 4 * rows.vocab * len(rows.lengths) > MAX_OBJECT_BYTES:
                raise TooLarge(f"the dense form of these rows is over {MAX_OBJECT_BYTES} bytes")
        previous = self._own(call)
        size = len(body) + len(call.name) + _OVERHEAD_BYTES
        if size > self._budget_bytes:
            raise TooLarge(f"the cache holds {self._budget_bytes} bytes in all")
        if self._used_bytes + size - (previous.size if previous else 0) > self._budget_bytes:
            raise Overloaded("the cache is full of leased objects")
        lease_s = self._node.timing.lease_s
        if (lease_ms := call.number("lease_ms")) is not None:
            lease_s = min(lease_s, lease_ms / 1000)
        self._remove(call.name)
        self._objects[call.name] = _Object(body, sparse, size, call.peer.uri, now() + lease_s)
        self._used_bytes += size

    async def _get(self, call: Call) -> Response:
        if (found := self._live(call.name)) is None:
            raise NotFound("no such object")
        if not found.sparse:
            return Response(200, found.body, DENSE_MEDIA_TYPE)
        if SPARSE_MEDIA_TYPE in call.request.accept:
            return Response(200, found.body, SPARSE_MEDIA_TYPE)
        return Response(200, QRows.from_sparse(found.body).to_dense(), DENSE_MEDIA_TYPE)

    async def _release(self, call: Call) -> None:
        self._own(call)
        self._remove(call.name)

    async def _expire(self) -> None:
        for name in [name for name in self._objects if not self._live(name)]:
            self._remove(name)

    def _live(self, name: str) -> _Object | None:
        found = self._objects.get(name)
        return found if found and now() < found.expires_at else None

    def _own(self, call: Call) -> _Object | None:
        found = self._live(call.name)
        if found and found.owner != call.peer.uri:
            raise Forbidden("another instance holds the lease on this object")
        return found

    def _remove(self, name: str) -> None:
        if removed := self._objects.pop(name, None):
            self._used_bytes -= removed.size
