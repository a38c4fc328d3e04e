"""An object store, which outlives its cache and can fail in every way."""

import asyncio

from sdcp.runtime.node import now
from sdcp.runtime.ports import Listed, NoAnswer


class SimulatedBucket:
    def __init__(self, rng, budget_bytes=float("inf")):
        self.objects = {}
        self.written_at = {}
        self.dead = self.full = False
        self.delay_s = 0.002
        self._rng = rng
        self._budget_bytes = budget_bytes

    def damage(self):
        rng = self._rng
        for name, body in list(self.objects.items()):
            at = rng.randrange(len(body) + 1)
            flipped = body[:at] + bytes(byte ^ 1 for byte in body[at : at + 1]) + body[at + 1 :]
            another = rng.choice(list(self.objects.values()))
            self.objects[name] = rng.choice([body[:at], flipped, another])[: len(body)]
            if rng.random() < 0.2:
                del self.objects[name]

    async def listing(self):
        await self._reach()
        for name, body in list(self.objects.items()):
            yield Listed(name, len(body), now() - self.written_at[name])

    async def get(self, name):
        await self._reach()
        return self.objects.get(name)

    async def put(self, name, body):
        await self._reach()
        if not self.full or self._rng.random() < 0.3:  # a failed write may have been applied
            self.objects[name], self.written_at[name] = body, now()
        assert sum(map(len, self.objects.values())) <= self._budget_bytes, "over the budget"
        if self.full:
            raise NoAnswer("no space left")

    async def delete(self, name):
        await self._reach()
        self.objects.pop(name, None)

    async def _reach(self):
        await asyncio.sleep(self.delay_s)
        if self.dead:
            raise NoAnswer("the store is down")
