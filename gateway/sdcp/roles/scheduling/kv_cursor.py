"""One session's place in a model's KV cache.

Calls are positional: keep this many tokens, whose hash is this, and extend with these. So a
retry is harmless, rollback is a length, and a model that lost the prefix says so.
"""

import struct
from collections.abc import Mapping, Sequence
from contextlib import suppress
from hashlib import sha256
from typing import Any

from sdcp.ports import ModelMessage
from sdcp.protocol.messages import Sampling
from sdcp.protocol.pages import extend_names
from sdcp.protocol.problems import SessionClosed, Unavailable
from sdcp.protocol.q_rows import QRows
from sdcp.roles.instance import Instance

_STEP_TOKENS = 2  # a drafter is this far behind after a round that accepted everything


def model_sampling(sampling: Sampling) -> dict[str, float]:
    temperature, top_p = sampling.temperature_milli, sampling.top_p_milli
    return {
        "temperature": 1.0 if temperature is None else temperature / 1000,
        "top_k": min(sampling.top_k or 0, 2**31 - 1),
        "top_p": 1.0 if top_p is None else top_p / 1000,
    }


class KvCursor:
    """One call at a time. With `referred`, a message has said that the cache holds its pages."""

    def __init__(
        self, instance: Instance, scope: str, tokens: Sequence[int], referred: bool = False
    ) -> None:
        self.cached_tokens = 0
        """How many of the first tokens needed no pass."""
        self._instance = instance
        self._queue = instance.scheduler
        self._chunk = instance.node.limits.prefill_chunk
        self._scope = None if instance.node.limits.kv_cache == "off" else scope
        self._referred = referred
        self._key = instance.scheduler.new_session()
        self._tokens = list(tokens)
        self._held = 0
        self._held_hash = sha256()
        self._after_call: list[int] | None = None  # in the KV, after all of `_tokens`
        self._released = False
        self._names: list[bytes] = []
        self._offered = 0  # pages
        self._published = 0

    def __len__(self) -> int:
        return len(self._tokens)

    def reference(self) -> str | None:
        """The last page of the longest prefix that is known to be in the cache."""
        names, publisher = self._names, self._instance.publisher
        while self._published < len(names) and publisher.has_published(names[self._published]):
            self._published += 1
        with suppress(Unavailable):
            if self._published:
                return self._instance.stored.reference(names[self._published - 1])
        return None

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
        worth_looking = self._referred or len(self._tokens) > self._chunk
        if self._scope and worth_looking and not self._held and len(self._tokens) > 1:
            await self._adopt_cached_pages()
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
        # All again: the cache may have dropped the first ones while level 1 served them.
        self._instance.publisher.offer(self._names[: self._offered])
        await self._queue.release(self._key)

    async def _adopt_cached_pages(self) -> None:
        self._referred = False
        names, loader = self._page_names(len(self._tokens) - 1), self._instance.loader
        tried_from = None
        while await self._adopt([]) and self._held != tried_from:
            tried_from = self._held
            missing = names[self._held // self._page_tokens :]
            if not missing or await loader.load(missing, self._adopt):
                return

    async def _adopt(self, pages: list[bytes]) -> bool:
        """Whether the session now ends with these pages, or with none, after the pool's own."""
        before, kv = self._held, b"".join(pages)
        end = before + len(pages) * self._page_tokens if pages else len(self._tokens) - 1
        if result := await self._send({"op": "adopt", "kv_bytes": len(kv)}, end, kv=kv):
            self._hold(result.fields["held"])
            self.cached_tokens += len(pages) * self._page_tokens
            self._offer(self._held, fresh=False)
        return result is not None

    async def _send(
        self, fields: Mapping[str, Any], end: int, q: QRows | None = None, kv: bytes = b""
    ) -> ModelMessage | None:
        if self._released:
            raise SessionClosed("the session has ended")
        self._after_call = None
        tokens = self._tokens[self._held : end]
        prefix = self._held_hash.hexdigest()
        position = {"session": self._key, "keep": self._held, "prefix": prefix, "tokens": tokens}
        prefill_tokens = len(tokens) if len(tokens) > _STEP_TOKENS else 0
        call = ModelMessage({**fields, **position, "scope": self._scope}, q, kv)
        if self._scope and prefill_tokens:
            self._name_pages()
        result = await self._queue.call(call, len(self._tokens), self._names, prefill_tokens)
        if result.fields.get("miss"):
            self._held, self._held_hash, self.cached_tokens = 0, sha256(), 0
            return None
        reused = result.fields.get("reused", 0)
        self.cached_tokens += reused
        if fields["op"] != "adopt":
            self._offer(self._held + reused, fresh=False)
            self._offer(end, fresh=bool(prefill_tokens))
        return result

    def _hold(self, count: int) -> None:
        # The last token stays out: the pass over it yields the next distribution.
        new = self._tokens[self._held : min(count, len(self._tokens) - 1)]
        self._held_hash.update(struct.pack(f"<{len(new)}i", *new))
        self._held += len(new)

    @property
    def _page_tokens(self) -> int:
        return self._queue.info.page_tokens

    def _name_pages(self) -> None:
        extend_names(self._names, self._scope or "", self._tokens, self._page_tokens)

    def _page_names(self, tokens: int) -> list[bytes]:
        self._name_pages()
        return self._names[: tokens // self._page_tokens]

    def _offer(self, tokens: int, fresh: bool) -> None:
        """Nobody looks for less than a chunk, so a shorter session publishes nothing."""
        pages, publisher = tokens // self._page_tokens, self._instance.publisher
        if self._scope and pages > self._offered and len(self._tokens) > self._chunk:
            names, self._offered = self._page_names(tokens)[self._offered :], pages
            (publisher.hurry if fresh else publisher.offer)(names)
