"""Prompt lookup, which guesses that the text goes on as it did the last time that it ended so."""

from collections.abc import Sequence

from sdcp.protocol.wire.messages import Cost
from sdcp.roles.drafter.sources.source import Offer, Source, match_confidence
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

_INDEXED_LENGTHS = (3, 2, 1)
_LONGEST_GUESS = 16


class PromptLookup(Source):
    def __init__(self, prompt: Sequence[int]) -> None:
        self._tokens: list[int] = []
        self._follower_at: dict[tuple[int, ...], int] = {}
        self.extend(prompt)

    def extend(self, committed: Sequence[int]) -> None:
        for token in committed:
            for length in _INDEXED_LENGTHS:
                self._follower_at[tuple(self._tokens[-length:])] = len(self._tokens)
            self._tokens.append(token)

    def offer(self, cost: Cost | None) -> Offer | None:
        """Offer what followed the last n-gram match, as many tokens as matched, as a hint."""
        tokens = self._tokens
        for length in _INDEXED_LENGTHS:
            if at := self._follower_at.get(tuple(tokens[-length:])):
                matched, most = 1, min(at, _LONGEST_GUESS)
                while matched < most and tokens[at - 1 - matched] == tokens[-1 - matched]:
                    matched += 1
                return Offer(tokens[at : at + matched], match_confidence(matched), is_hint=True)
        return None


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
