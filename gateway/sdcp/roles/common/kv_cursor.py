"""One session's place in a model's KV cache.

Calls are positional: keep this many tokens, whose hash is this, and extend with these. So a
retry is harmless, rollback is a length, and a model that lost the prefix says so.
"""

import struct
from collections.abc import Mapping, Sequence
from hashlib import sha256
from typing import Any

from sdcp.ports import ModelMessage
from sdcp.protocol.messages import Sampling
from sdcp.protocol.problems import SessionClosed
from sdcp.protocol.q_rows import QRows
from sdcp.roles.common.model_queue import ModelQueue
from sdcp.roles.common.node import Node

_STEP_TOKENS = 2  # a drafter is this far behind after a round that accepted everything


def model_sampling(sampling: Sampling) -> dict[str, float]:
    temperature, top_p = sampling.temperature_milli, sampling.top_p_milli
    return {
        "temperature": 1.0 if temperature is None else temperature / 1000,
        "top_k": min(sampling.top_k or 0, 2**31 - 1),
        "top_p": 1.0 if top_p is None else top_p / 1000,
    }


class KvCursor:
    """One call at a time."""

    def __init__(self, node: Node, queue: ModelQueue, tokens: Sequence[int]) -> None:
        self._queue = queue
        self._chunk = node.limits.prefill_chunk
        # Unique, so that releasing an earlier cursor of the session cannot hit this one.
        self._key = node.rng.randbytes(12).hex()
        self._tokens = list(tokens)
        self._held = 0
        self._held_hash = sha256()
        self._after_call: list[int] | None = None  # in the KV, after all of `_tokens`
        self._released = False

    def __len__(self) -> int:
        return len(self._tokens)

    def speculated(self, tokens: Sequence[int]) -> None:
        """Note what the last call left in the KV after the committed tokens."""
        self._after_call = list(tokens)

    def extend(self, committed: Sequence[int]) -> None:
        """Add committed tokens, and keep the KV of as many as were speculated rightly."""
        held = self._held
        if self._after_call is not None:
            held = len(self._tokens)
            for guess, token in zip(self._after_call, committed, strict=False):
                if guess != token:
                    break
                held += 1
        self._after_call = None
        self._tokens += committed
        self._hold(held)

    async def prefill(self) -> None:
        """Send whole chunks. The rest travels with the next call, which saves a pass."""
        while len(self._tokens) - self._held > self._chunk:
            end = self._held + self._chunk
            if await self._send({"op": "extend"}, end) is None:
                return
            self._hold(end)

    async def call(self, fields: Mapping[str, Any], q: QRows | None = None) -> ModelMessage:
        await self.prefill()
        if result := await self._send(fields, len(self._tokens), q):
            return result
        await self.prefill()
        # A second miss means that sessions are evicting each other. One whole call cannot miss.
        while not (result := await self._send(fields, len(self._tokens), q)):
            pass
        return result

    async def release(self) -> None:
        self._released = True
        await self._queue.release(self._key)

    async def _send(
        self, fields: Mapping[str, Any], end: int, q: QRows | None = None
    ) -> ModelMessage | None:
        if self._released:
            raise SessionClosed("the session has ended")
        self._after_call = None
        tokens = self._tokens[self._held : end]
        prefix = self._held_hash.hexdigest()
        position = {"session": self._key, "keep": self._held, "prefix": prefix, "tokens": tokens}
        prefill_tokens = len(tokens) if len(tokens) > _STEP_TOKENS else 0
        call = ModelMessage({**fields, **position}, q)
        result = await self._queue.call(call, len(self._tokens), prefill_tokens)
        if not result.fields.get("miss"):
            return result
        self._held, self._held_hash = 0, sha256()
        return None

    def _hold(self, count: int) -> None:
        # The last token stays out: the pass over it yields the next distribution.
        new = self._tokens[self._held : min(count, len(self._tokens) - 1)]
        self._held_hash.update(struct.pack(f"<{len(new)}i", *new))
        self._held += len(new)
