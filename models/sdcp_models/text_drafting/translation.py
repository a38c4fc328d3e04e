"""Translates the target's text to the draft model's tokens, and a draft to the target's tokens."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from sdcp_models.checkpoints.checkpoint import Checkpoint
from sdcp_models.text_drafting.codec import SPECIAL, TextCodec

_UNSETTLED_TOKENS = 8
"""The number of trailing tokens that are tokenised again each round, as new text can merge them."""
_PLAIN_MARKERS = {
    "start, system": b"",
    "system, user": b"\n\nQuestion:\n",
    "start, user": b"Question:\n",
    "user, assistant": b"\n\nAnswer:\n",
    "assistant, user": b"\n\nQuestion:\n",
    "user, answer": b"\n\nAnswer:\n",
}
"""The text between messages, by their roles, for a draft model without a chat template."""


@dataclass(slots=True)
class Settled:
    """The prefix of a session's text whose draft-model tokens are final, with those tokens."""

    text: bytes = b""
    tokens: list[int] = field(default_factory=list)


class Translation:
    def __init__(self, target: Checkpoint, own: Checkpoint) -> None:
        self.target, self.own = TextCodec(target), TextCodec(own)
        self.own_stop = self.own.encode(self.own.end)
        own_markers = _PLAIN_MARKERS | self.own.turn_markers
        self._replacements = {self.target.end: self.own.end} | {
            marker: own_markers[name]
            for name, marker in self.target.turn_markers.items()
            if SPECIAL.search(marker)  # Any other marker could be a user's own text.
        }
        longest_first = sorted(filter(None, self._replacements), key=len, reverse=True)
        self._markers = re.compile(b"|".join(map(re.escape, longest_first)) or b"(?!)")

    def read(self, text: bytes, settled: Settled) -> list[int]:
        """Return the target's whole text in the draft model's tokens and chat template."""
        text = self._markers.sub(lambda found: self._replacements[found[0]], text)
        text = self.own.start + text.removeprefix(self.own.start)
        if not text.startswith(settled.text):
            settled.text, settled.tokens = b"", []
        new = self.own.encode(text[len(settled.text) :])
        tokens = settled.tokens + new
        for count in range(len(new) - _UNSETTLED_TOKENS, 0, -1)[:_UNSETTLED_TOKENS]:
            rest = self.own.decode(new[count:])
            # A tokenizer that normalises its text may not spell it back.
            if text.endswith(rest) and not _continues_a_character(rest):
                settled.text = text[: len(text) - len(rest)]
                settled.tokens += new[:count]
                break
        return tokens or self.own_stop or [0]

    def write(self, draft: Sequence[int]) -> list[int]:
        """Return a draft in the target's tokens, ending at its first special token."""
        text, *rest = SPECIAL.split(self.own.decode(draft))
        if rest:
            is_shared = rest[0] != self.own.end and self.target.has(rest[0])
            text += rest[0] if is_shared else self.target.end
        return self.target.encode(text)


def _continues_a_character(text: bytes) -> bool:
    return b"\x80" <= text[:1] < b"\xc0"
