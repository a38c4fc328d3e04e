"""Tokens to text, as they arrive."""

from bisect import bisect_right
from collections.abc import Sequence

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream


class TextStream:
    """Never releases half of a character, or text that may yet turn out to be a stop string."""

    def __init__(self, tokenizer: Tokenizer, stop_strings: Sequence[str]) -> None:
        self.stopped = False
        self._tokenizer = tokenizer
        self._stop_strings = stop_strings
        self._decoder = DecodeStream(skip_special_tokens=True)
        self._tokens: list[int] = []
        self._decoded_length = 0
        self._held = ""
        self._released_length = 0
        self._token_ends: list[int] = []  # in the text; unknown until a character is whole

    def push(self, token: int) -> str:
        self._tokens.append(token)
        piece = self._decoder.step(self._tokenizer, token)
        return self._release(piece, more_to_come=True) if piece else ""

    def flush(self) -> str:
        """What was held back, once no more tokens will come."""
        if self.stopped:
            return ""
        whole = self._tokenizer.decode(self._tokens, skip_special_tokens=True)
        return self._release(whole[self._decoded_length :], more_to_come=False)

    def tokens_released(self) -> int:
        """How many tokens have had all of their text released."""
        return bisect_right(self._token_ends, self._released_length)

    def offset_of(self, index: int) -> int:
        """Where a released token's text starts."""
        return self._token_ends[index - 1] if index else 0

    def _release(self, piece: str, more_to_come: bool) -> str:
        self._decoded_length += len(piece)
        self._token_ends += [self._decoded_length] * (len(self._tokens) - len(self._token_ends))
        text = self._held + piece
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
