"""The router keeps the catalogue of model names in etcd, for operators and front ends."""

from sdcp.protocol.stored.catalogue import Catalogue
from sdcp.protocol.wire import codec
from sdcp.protocol.wire.problems import Conflict
from sdcp.rpc.resources import Call
from sdcp.runtime.ports import Entry, Holds, Put, Store

_UNKNOWN = 2**64 - 1  # No front end has this revision, so each asks for the catalogue itself.


class StoredCatalogue:
    def __init__(self, store: Store, key: str) -> None:
        self.key = key
        self.revision = _UNKNOWN
        """The last revision seen in etcd. A front end reads the catalogue again when it changes."""
        self.watched = Catalogue()
        self._store = store

    def observe(self, entry: Entry | None) -> None:
        self.watched = _decode(entry)
        self.revision = self.watched.revision

    async def read(self, _: Call) -> Catalogue:
        return _decode(await self._store.get(self.key))

    async def replace(self, call: Call) -> None:
        new, entry = call.body(Catalogue), await self._store.get(self.key)
        if (old := _decode(entry)) == new:
            return  # This is a retry of a change that was made.
        guard = Holds(self.key, entry.value if entry else None)
        put, is_next = Put(self.key, codec.encode(new)), new.revision == old.revision + 1
        if not (is_next and (await self._store.transact([guard], [put])).succeeded):
            raise Conflict("the catalogue has changed since it was read")


def _decode(entry: Entry | None) -> Catalogue:
    return codec.decode(Catalogue, entry.value) if entry and entry.value else Catalogue()
