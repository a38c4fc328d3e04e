"""A model of etcd: one linearizable map with revisions, reached over the faulty network."""

import asyncio

from sdcp.runtime.ports import STORE_FULL, Entry, NoAnswer, Outcome, Put
from tests.simulation.fakes.network import RESET


class Database:
    def __init__(self, on_put):
        self.entries = {}
        self.revision = 1
        self.compacted = 0
        self.changes = []
        self.watches = []
        self.error_after_apply = 0.0
        self.is_full = False
        self._on_put = on_put

    def scan(self, prefix):
        return [self.entries[key] for key in sorted(self.entries) if key.startswith(prefix)]

    def transact(self, guards, writes):
        found = {g.key: self.entries[g.key] for g in guards if g.key in self.entries}
        if any((found[g.key].value if g.key in found else None) != g.value for g in guards):
            return Outcome(False, self.revision, found)
        revision = self.revision + 1
        for write in writes:
            if isinstance(write, Put):
                self._on_put(write.key, write.value)
                self.entries[write.key] = Entry(write.key, write.value, revision)
                self._changed(self.entries[write.key])
                continue
            for entry in self.scan(write.key):
                if write.prefix or entry.key == write.key:
                    del self.entries[entry.key]
                    self._changed(Entry(entry.key, None, revision))
        return Outcome(True, self.revision, {})

    def compact(self, revision):
        self.compacted = max(self.compacted, revision)
        self.changes = [entry for entry in self.changes if entry.revision > self.compacted]

    def lose_watches(self):
        for _, queue in self.watches:
            queue.put_nowait(None)
        self.watches.clear()

    def _changed(self, entry):
        self.revision = entry.revision
        self.changes.append(entry)
        for prefix, queue in self.watches:
            if entry.key.startswith(prefix):
                queue.put_nowait(entry)


class SimulatedStore:
    def __init__(self, database, network, client, timeout_s):
        self._database = database
        self._network = network
        self._client = client
        self._timeout_s = timeout_s
        self.is_full = False

    async def revision(self):
        return await self._call(lambda db: db.revision)

    async def get(self, key):
        return await self._call(lambda db: db.entries.get(key))

    async def scan(self, prefix):
        return await self._call(lambda db: (db.scan(prefix), db.revision))

    async def last(self, prefix):
        return await self._call(lambda db: next(reversed(db.scan(prefix)), None))

    async def transact(self, guards, writes):
        if Put not in map(type, writes):
            return await self._call(lambda db: db.transact(guards, writes))
        outcome = await self._call(lambda db: None if db.is_full else db.transact(guards, writes))
        self.is_full = outcome is None
        if self.is_full:
            raise NoAnswer(STORE_FULL)
        return outcome

    async def may_hold_keys_outside(self, prefix):
        return await self._call(lambda db: any(not key.startswith(prefix) for key in db.entries))

    async def compact(self, revision):
        await self._call(lambda db: db.compact(revision))

    async def watch(self, prefix, after_revision):
        database, network, queue = self._database, self._network, asyncio.Queue()
        if after_revision < database.compacted:
            raise NoAnswer("the revision has been compacted")
        for entry in database.changes:
            if entry.revision > after_revision and entry.key.startswith(prefix):
                queue.put_nowait(entry)
        database.watches.append((prefix, queue))
        while (entry := await queue.get()) and not network.is_cut("etcd", self._client):
            if network.rng.random() < network.lateness:
                await asyncio.sleep(network.rng.random())
            yield entry
        database.watches = [watch for watch in database.watches if watch[1] is not queue]
        raise NoAnswer("the watch was lost")

    async def _call(self, operation):
        def serve(reply):
            result = operation(self._database)
            unknown = self._network.rng.random() < self._database.error_after_apply
            reply(RESET if unknown else result)

        return await self._network.call(self._client, "etcd", serve, self._timeout_s)
