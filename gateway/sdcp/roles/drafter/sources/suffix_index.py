"""The suffix index, which drafts what followed where an earlier session's text ended the same way.

Agents repeat their work, and the earlier answer is then a long draft that costs no model step. The
index keeps the newest texts, prompts and answers alike, up to a number of tokens. A hash table maps
each run of 16 or of 64 tokens to the latest place where it ended. A new entry overwrites whatever
was in its slot, so the table never grows, and what it points to is compared before it is believed.

A match is always from a text of the same author, which stands for one end user of one API key.
Otherwise the speed of an answer, and its count of accepted tokens, would tell one user what another
had written. A session that names no author is neither kept here nor drafted from here.
"""

from collections import OrderedDict
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from sdcp.protocol.wire.messages import M_LIMIT, Cost
from sdcp.roles.drafter.sources.source import Offer, Source, match_confidence
from sdcp.roles.model_gateway.session_kv import SessionKv

_SHORTEST_MATCH = 16  # A shorter match is often chance, or a chat template's own text.
_LONGEST_MATCH = 256  # Only this many of a session's last tokens are compared.
_LONGER_RUN = 64
_SLOTS_PER_TOKEN = 4
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class SuffixIndex:
    def __init__(self, capacity_tokens: int) -> None:
        self.tokens_held = 0
        self._capacity = capacity_tokens
        self._texts: OrderedDict[int, tuple[bytes, NDArray[np.uint32]]] = OrderedDict()
        """Each text's author and tokens, keyed by the text's number, the oldest first."""
        self._last_number = 0
        self._slots = np.zeros((_SLOTS_PER_TOKEN * capacity_tokens, 2), np.uint32)
        """Each slot holds a text's number, and the index of the token after the run."""

    def add(self, author: bytes, tokens: Sequence[int]) -> None:
        text = np.array(tokens[max(0, len(tokens) - self._capacity) :], np.uint32)
        if len(text) <= _SHORTEST_MATCH:
            return
        self.tokens_held += len(text)
        while self.tokens_held > self._capacity:
            self.tokens_held -= len(self._texts.popitem(last=False)[1][1])
        self._last_number = (self._last_number + 1) % 2**32
        self._texts[self._last_number] = author, text
        for run, slots in self._slots_of_runs(author, text[:-1]):
            self._slots[slots, 0] = self._last_number
            self._slots[slots, 1] = np.arange(run, len(text))

    def match(self, author: bytes, tokens: Sequence[int]) -> Offer | None:
        if not self._texts:
            return None
        end = np.array(tokens[-_LONGEST_MATCH:], np.uint32)
        best, longest = None, _SHORTEST_MATCH
        for _, slots in self._slots_of_runs(author, end[-_LONGER_RUN:]):
            number, after = self._slots[slots[-1]].tolist()
            own_author, text = self._texts.get(number, (None, end))
            if own_author != author:
                continue
            count = min(after, len(end))
            agrees = text[after - count : after] == end[len(end) - count :]
            length = int(np.logical_and.accumulate(agrees[::-1]).sum())
            if length >= longest:
                following, longest = text[after : after + M_LIMIT].tolist(), length
                best = Offer(following, match_confidence(length))
        return best

    def _slots_of_runs(
        self, author: bytes, text: NDArray[np.uint32]
    ) -> Iterator[tuple[int, NDArray[np.uint64]]]:
        """Yield each indexed length that fits in the text, with the slots of all such runs."""
        hashes, run = text.astype(np.uint64) + np.frombuffer(author, np.uint64, 1), 1
        while run < _LONGER_RUN and run < len(hashes):
            # Two neighbouring runs make one of twice the length.
            mixed = (hashes[:-run] ^ hashes[:-run] >> np.uint64(29)) * _MULTIPLIER
            hashes, run = mixed + hashes[run:], 2 * run
            if run in (_SHORTEST_MATCH, _LONGER_RUN):
                yield run, (hashes * _MULTIPLIER >> np.uint64(16)) % np.uint64(len(self._slots))


class EarlierTexts(Source):
    """The draft source for one session that reads the suffix index, and adds to it at the end."""

    def __init__(self, index: SuffixIndex, author: bytes, text: SessionKv) -> None:
        self._index, self._author, self._text = index, author, text

    def offer(self, cost: Cost | None) -> Offer | None:
        return self._index.match(self._author, self._text.tokens)

    def close(self) -> None:
        self._index.add(self._author, self._text.tokens)
