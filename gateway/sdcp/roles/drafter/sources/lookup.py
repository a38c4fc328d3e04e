"""Prompt lookup, which guesses that the text goes on as it did the last time that it ended so."""

from collections.abc import Sequence

from sdcp.protocol.wire.messages import M_LIMIT, Cost, Verdict
from sdcp.roles.drafter.sources.source import Draft, Offer, Source, match_confidence
from sdcp.speculation.allowed_drafters import LOOKUP_DIGEST
from sdcp_models.interface.features import RULE_FEATURES
from sdcp_models.interface.messages import (
    AdoptReply,
    AdoptRequest,
    Done,
    DraftReply,
    DraftRequest,
    InfoReply,
    InfoRequest,
    Reply,
    Request,
)

# An agent's context has many near copies of a line, so the longest run that matches is looked up.
_INDEXED_LENGTHS = (12, 3, 2, 1)
_LONGEST_MATCH = 64
_COPYING = 6
"""The matching tokens from which the model is taken to be copying, as from a tool's result."""


class PromptLookup(Source):
    def __init__(self, prompt: Sequence[int], stand_in: Source | None = None) -> None:
        """`stand_in` is the draft model's source, where that model is only a `LookupModel`."""
        self._stand_in = stand_in
        self._tokens: list[int] = []
        self._follower_at: dict[int, int] = {}
        """The place after the last occurrence of each run of tokens, keyed by the run's hash."""
        self.extend(prompt)

    def extend(self, committed: Sequence[int]) -> None:
        tokens, first = self._tokens, len(self._tokens)
        tokens += committed
        for length in _INDEXED_LENGTHS:
            start = max(first, length)
            runs = zip(*(tokens[start - length + i :] for i in range(length)), strict=False)
            self._follower_at.update(zip(map(hash, runs), range(start, len(tokens)), strict=False))

    def offer(self, cost: Cost | None) -> Offer | None:
        """Offer what followed the last match. After a short match, that is only a hint."""
        tokens = self._tokens
        for length in _INDEXED_LENGTHS:
            if at := self._follower_at.get(hash(tuple(tokens[-length:]))):
                matched, most = 1, min(at, _LONGEST_MATCH)
                while matched < most and tokens[at - 1 - matched] == tokens[-1 - matched]:
                    matched += 1
                is_hint = matched < _COPYING
                following = tokens[at : at + (matched if is_hint else M_LIMIT)]
                return Offer(following, match_confidence(matched), is_hint=is_hint)
        return None

    def record(self, draft: Draft, verdict: Verdict) -> None:
        # The stand-in's acceptance decides whether drafting pays, so it must count the long copies.
        if self._stand_in:
            self._stand_in.record(draft, verdict)


class LookupModel:
    """A stand-in draft model for prompt lookup, which returns the request's hint as its draft."""

    def __init__(self, tokenizer: bytes, vocab: int, vocabulary: str = "") -> None:
        self._info = InfoReply(
            model=LOOKUP_DIGEST,
            tokenizer=tokenizer,
            vocab=vocab,
            context=2**31,
            page_tokens=1024,
            page_bytes=0,
            kv_format="",
            pool_tokens=2**62,
            pages_used=0,
            pages_spare=0,
            features=RULE_FEATURES,
            batch_tokens=2**31,
            vocabulary=vocabulary,
            name="lookup",
        )

    async def run(self, requests: Sequence[Request]) -> list[Reply]:
        return list(map(self._reply, requests))

    def _reply(self, request: Request) -> Reply:
        match request:
            case InfoRequest():
                return self._info
            case AdoptRequest():
                return AdoptReply(held=request.keep + len(request.tokens))
            case DraftRequest():
                # A proposal may not be empty, and a wrong token costs the verifier next to nothing.
                return DraftReply(request.hint[: request.m] or request.tokens[-1:])
        return Done()
