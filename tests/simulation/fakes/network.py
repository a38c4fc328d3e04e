"""Messages that are delayed, lost, duplicated and reordered, between processes that die."""

import asyncio
import contextvars
from zlib import crc32

from sdcp.runtime.ports import NoAnswer


class Network:
    def __init__(self, loop, rng):
        self.loop = loop
        self.rng = rng
        self.loss = 0.0
        self.duplication = 0.0
        self.lateness = 0.0
        self.cut = []  # one-way (sender, receiver) pairs; None matches anyone
        self.trace = 0
        self._wire = contextvars.Context()  # belongs to no process

    def heal(self):
        self.loss = self.duplication = self.lateness = 0.0
        self.cut.clear()

    def is_cut(self, sender, receiver):
        return any(a in (sender, None) and b in (receiver, None) for a, b in self.cut)

    def transmit(self, sender, receiver, arrive):
        rng = self.rng
        self.trace = crc32(f"{self.loop.time()} {sender} {receiver}".encode(), self.trace)
        if (self.cut and self.is_cut(sender, receiver)) or rng.random() < self.loss:
            return
        for _ in range(1 + (rng.random() < self.duplication)):
            late = rng.random() < self.lateness
            delay = rng.uniform(0.1, 2.5) if late else rng.uniform(0.0005, 0.005)
            self.loop.call_later(delay, arrive, context=self._wire)

    async def call(self, sender, receiver, serve, timeout_s):
        """`serve(reply)` runs when the request arrives, even after the caller has given up."""
        future = self.loop.create_future()

        def reply(result):
            def arrive():
                if not future.done():
                    future.set_result(result)

            self.transmit(receiver, sender, arrive)

        self.transmit(sender, receiver, lambda: serve(reply))
        try:
            async with asyncio.timeout(timeout_s):
                result = await future
        except TimeoutError:
            raise NoAnswer(f"{receiver} timed out") from None
        if result is RESET:
            raise NoAnswer(f"{receiver} reset the connection")
        return result


RESET = object()
