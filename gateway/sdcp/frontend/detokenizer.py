"""Incremental detokenization, with stop strings."""

import codecs
from bisect import bisect_right
from collections.abc import Callable, Sequence

TokenBytes = Callable[[int, bool], bytes]
"""The bytes that a token adds to a text, given whether it is the first to add any."""


class Detokenizer:
    """Holds back half of a character, and text that may yet turn out to be a stop string."""

    def __init__(self, token_bytes: TokenBytes, stop_strings: Sequence[str]) -> None:
        self.stopped = False
        self.offsets: list[int] = []
        """For each token, where the character of its first byte starts."""
        self._token_bytes = token_bytes
        self._stop_strings = stop_strings
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._begun = False
        self._decoded_length = 0
        self._held = ""
        self._released_length = 0
        self._token_ends: list[int] = []

    def push(self, token: int) -> str:
        piece = self._decoder.decode(self._token_bytes(token, not self._begun))
        self._begun = self._begun or bool(self._token_bytes(token, False))
        self.offsets.append(self._decoded_length)
        self._decoded_length += len(piece)
        in_a_character = bool(self._decoder.getstate()[0])
        self._token_ends.append(self._decoded_length + in_a_character)
        return self._release(self._held + piece, more_to_come=True)

    def flush(self) -> str:
        """What was held back, once no more tokens will come. Half of a character is dropped."""
        if self.stopped:
            return ""
        text = self._release(self._held, more_to_come=False)
        self._released_length += 1  # so that the tokens of that half count as released
        return text

    def tokens_released(self) -> int:
        """How many tokens have had all of their text released."""
        return bisect_right(self._token_ends, self._released_length)

    def _release(self, text: str, more_to_come: bool) -> str:
        if found := [at for stop in self._stop_strings if (at := text.find(stop)) >= 0]:
            self.stopped, cut = True, min(found)
        else:
            cut = self._start_of_possible_stop(text) if more_to_come else len(text)
        self._held = text[cut:]
        self._released_length += cut
        return text[:cut]

    def _start_of_possible_stop(self, text: str) -> int:
        starts = range(len(text))
        stops = self._stop_strings
        return next((at for at in starts if any(s.startswith(text[at:]) for s in stops)), len(text))
