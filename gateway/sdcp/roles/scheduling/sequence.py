"""One session's tokens, and how many of them a model has in its KV."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from sdcp.runtime.node import now
from sdcp_models.interface.hashes import PrefixHash, extend_page_hashes
from sdcp_models.interface.messages import (
    DecodeRequest,
    DraftRequest,
    Positional,
    Reply,
    VerifyRequest,
)

P = TypeVar("P", bound=Positional)

DECODE_TOKENS = 2
"""A sequence with more uncomputed tokens than this is prefilling. A verifier's has one after each
round, and a drafter's has two after a round that accepted the whole draft.
"""


def settle(reply: asyncio.Future[Any], outcome: Reply | Exception | None) -> None:
    if reply.done():
        return
    if isinstance(outcome, Exception):
        reply.set_exception(outcome)
    else:
        reply.set_result(outcome)


@dataclass(slots=True)
class Step:
    """What a session is waiting for: one request, after as much prefill as that needs."""

    request: Callable[..., VerifyRequest | DecodeRequest | DraftRequest] | None
    """A function that builds the request, or None if the session wants only the prefill."""
    draft_tokens: int = 0
    """The rows that the request adds to a pass beyond the sequence's own tokens."""
    q_bytes: int = 0
    leave: int = DECODE_TOKENS
    """The number of tokens that a prefill-only step may leave uncomputed."""
    misses: int = 0
    reply: asyncio.Future[Any] = field(default_factory=asyncio.Future)


@dataclass(eq=False, slots=True)
class TokenSequence:
    name: str
    """The sequence's name at the model. It is unique, so a late release cannot hit another."""
    session: bytes
    scope: str | None
    tokens: list[int]
    """The prompt and the committed output. Tokens are only ever added."""
    owner: bytes = b""
    """The sequence's `tenant`, or without API keys its scope. Different owners take turns."""
    tenant: bytes | None = None
    """The id of the sequence's API key, if it has one."""
    scores_prompt: bool = False
    """Whether the sequence's steps compute a prompt's logprobs, and so count as prefill."""
    num_computed: int = 0
    """How many leading tokens have their KV in the model."""
    num_cached: int = 0
    """How many of the computed tokens came from a cache, and so needed no pass."""
    draft_in_kv: Sequence[int] | None = None
    """The drafted tokens whose KV the last step left in the model, after that of `tokens`."""
    is_past_prompt: bool = False
    """Whether the first prefill is over. A drafter that then falls behind counts as decoding."""
    page_hashes: list[bytes] = field(default_factory=list)
    prefix_hash: PrefixHash = field(default_factory=PrefixHash)

    # The scheduler's state.
    step: Step | None = None
    arrival: int = 0
    created_at: float = field(default_factory=now)
    decoding_since: float = 0
    last_used_at: float = 0
    overtaken_by: int = 0
    """The tokens of shorter prompts that were admitted while this sequence waited for room."""
    returns_quickly: bool = False
    in_flight: bool = False
    fetch: asyncio.Task[None] | None = None
    """The search of the caches for the sequence's prefix. It is repeated if the KV is lost."""
    released: bool = False

    # The prefix cache's state.
    known_cached: bool = False
    """Whether a peer has said that the cache holds pages of this sequence."""
    in_memory: bool = False
    """Whether the sequence's pages stay in the model, since a cache would write them to disk."""
    pages_offered: int = 0
    pages_published: int = 0

    @property
    def num_pending(self) -> int:
        return len(self.tokens) - self.num_computed

    @property
    def is_prefilling(self) -> bool:
        return len(self.tokens) - self.num_computed > DECODE_TOKENS

    @property
    def is_in_prompt(self) -> bool:
        return self.scores_prompt or (self.is_prefilling and not self.is_past_prompt)

    @property
    def goes_whole(self) -> bool:
        """Whether the prompt must go in one request, which keeps no KV and so cannot miss. Two
        misses in one step mean that another gateway's sessions keep evicting it between chunks.
        """
        return self.step is not None and self.step.misses > 1

    def request(self, kind: Callable[..., P], end: int) -> P:
        """Build a request that keeps the computed tokens, and adds the rest up to `end`."""
        keep, self.draft_in_kv = self.num_computed, None
        prefix = self.prefix_hash.of(self.tokens, keep)
        return kind(self.name, keep, prefix, self.tokens[keep:end], self.scope)

    def end_step(self, outcome: Reply | Exception | None) -> None:
        step, self.step = self.step, None
        if step:
            settle(step.reply, outcome)

    def append(self, committed: Sequence[int]) -> None:
        """Add committed tokens. The KV of a draft is kept for as far as the draft was right."""
        computed = self.num_computed
        if self.draft_in_kv is not None:
            computed = len(self.tokens)
            for drafted, token in zip(self.draft_in_kv, committed, strict=False):
                if drafted != token:
                    break
                computed += 1
        self.draft_in_kv = None
        self.tokens += committed
        self.mark_computed(computed)

    def mark_computed(self, count: int) -> None:
        # The last token always stays pending, because the pass over it yields the next logits.
        self.num_computed = min(count, len(self.tokens) - 1)
        if not (self.is_past_prompt or self.is_prefilling):
            self.is_past_prompt, self.decoding_since = True, now()

    def lose_kv(self) -> None:
        if self.fetch:
            self.fetch.cancel()
        self.num_computed = self.num_cached = 0
        self.draft_in_kv = self.fetch = None
        self.is_past_prompt = False

    def hash_pages(self, page_tokens: int) -> list[bytes]:
        """Return the prefix hash of each whole page. A sequence without a scope has none."""
        if self.scope:
            extend_page_hashes(self.page_hashes, self.scope, self.tokens, page_tokens)
        return self.page_hashes
