"""Incremental detokenization, with stop strings."""

import codecs
from bisect import bisect_right
from collections.abc import Sequence

from sdcp.frontend.prompt.vocabulary import TokenBytes


class Detokenizer:
    """A decoder that holds back an incomplete character, and text that may become a stop string."""

    def __init__(
        self, token_bytes: TokenBytes, stop_strings: Sequence[str], min_tokens: int = 0
    ) -> None:
        """Set up the decoder. Stop strings that end within `min_tokens` tokens are ignored."""
        self.stopped_at: str | None = None
        """The stop string that has ended the text."""
        self.length = 0
        """The characters decoded so far, those that are held back included."""
        self.offsets: list[int] = []
        """For each token, the offset in the text of the character that holds its first byte."""
        self._token_bytes = token_bytes
        self._stop_strings = stop_strings
        self._min_tokens = min_tokens
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._begun = False
        self._held = ""
        self._released_length = 0
        self._token_ends: list[int] = []

    def push(self, token: int) -> str:
        piece = self._decoder.decode(self._token_bytes(token, not self._begun))
        self._begun = self._begun or bool(self._token_bytes(token, False))
        self.offsets.append(self.length)
        self.length += len(piece)
        in_a_character = bool(self._decoder.getstate()[0])
        self._token_ends.append(self.length + in_a_character)
        return self._release(self._held + piece, more_to_come=True)

    def flush(self) -> str:
        """Release the held text after the last token. An incomplete character is dropped."""
        if self.stopped_at:
            return ""
        text = self._release(self._held, more_to_come=False)
        self._released_length += 1  # The tokens of that character count as released too.
        return text

    def tokens_released(self) -> int:
        """Count the tokens whose text has all been released."""
        return bisect_right(self._token_ends, self._released_length)

    def _release(self, text: str, more_to_come: bool) -> str:
        may_stop = more_to_come and len(self.offsets) > self._min_tokens
        # A match that lies wholly in the held text came within `min_tokens`, and stays text.
        held, stops = len(self._held), self._stop_strings
        places = ((text.find(stop, max(0, held - len(stop) + 1)), stop) for stop in stops)
        if may_stop and (found := [place for place in places if place[0] >= 0]):
            cut, self.stopped_at = min(found)
        else:
            cut = self._start_of_possible_stop(text) if more_to_come else len(text)
        self._held = text[cut:]
        self._released_length += cut
        return text[:cut]

    def _start_of_possible_stop(self, text: str) -> int:
        starts = range(len(text))
        stops = [stop[:-1] for stop in self._stop_strings]
        return next((at for at in starts if any(s.startswith(text[at:]) for s in stops)), len(text))
