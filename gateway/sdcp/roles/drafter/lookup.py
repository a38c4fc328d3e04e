"""Prompt lookup: what followed the last time that the text ended as it does now."""

from collections.abc import Iterable, Sequence
from hashlib import sha256

import numpy as np

from sdcp.ports import ModelMessage
from sdcp.protocol.q_rows import QRows

LOOKUP_DIGEST = sha256(b"sdcp prompt lookup").digest()
_INDEXED_LENGTHS = (3, 2, 1)
_LONGEST_GUESS = 16


class LookupIndex:
    def __init__(self, tokens: Iterable[int]) -> None:
        self._tokens: list[int] = []
        self._follower_at: dict[tuple[int, ...], int] = {}
        self.extend(tokens)

    def extend(self, tokens: Iterable[int]) -> None:
        for token in tokens:
            for length in _INDEXED_LENGTHS:
                self._follower_at[tuple(self._tokens[-length:])] = len(self._tokens)
            self._tokens.append(token)

    def guess(self) -> list[int]:
        """As many tokens as matched: the longer a copy has run, the likelier it goes on."""
        tokens = self._tokens
        for length in _INDEXED_LENGTHS:
            if at := self._follower_at.get(tuple(tokens[-length:])):
                matched = 1
                while matched < min(at, _LONGEST_GUESS):
                    if tokens[at - 1 - matched] != tokens[-1 - matched]:
                        break
                    matched += 1
                return tokens[at : at + matched]
        return []


class LookupModel:
    """Stands in for a draft model, and proposes the hint that a real one would only check."""

    def __init__(self, tokenizer: bytes, vocab: int) -> None:
        self._vocab = vocab
        digests = {"model": LOOKUP_DIGEST.hex(), "tokenizer": tokenizer.hex()}
        self._info = digests | {
            "vocab": vocab,
            "context": 2**31,
            "pool_tokens": 2**62,
            "pages_used": 0,
            "pages_spare": 0,
            "page_tokens": 1024,
            "page_bytes": 0,
            "kv_format": "",
        }

    async def run(self, calls: Sequence[ModelMessage]) -> list[ModelMessage]:
        return list(map(self._answer, calls))

    def _answer(self, message: ModelMessage) -> ModelMessage:
        call = message.fields
        if call["op"] == "adopt":
            return ModelMessage({"held": call["keep"] + len(call["tokens"])})
        if call["op"] != "draft":
            return ModelMessage(self._info if call["op"] == "info" else {})
        # A proposal may not be empty, and a wrong token costs the verifier next to nothing.
        tokens = call["hint"][: call["m"]] or call["tokens"][-1:]
        ones = np.ones(len(tokens), np.float32)
        one_hot = QRows(self._vocab, [1] * len(tokens), np.array(tokens, np.int32), ones)
        return ModelMessage({"tokens": tokens}, one_hot if "draws" in call else None)
