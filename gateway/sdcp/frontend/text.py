"""Tokens to text, as they arrive."""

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

    def push(self, token: int) -> str:
        self._tokens.append(token)
        piece = self._decoder.step(self._tokenizer, token) or ""
        self._decoded_length += len(piece)
        return self._release(piece)

    def flush(self) -> str:
        """What was held back, once no more tokens will come."""
        if self.stopped:
            return ""
        whole = self._tokenizer.decode(self._tokens, skip_special_tokens=True)
        return self._release(whole[self._decoded_length :]) + self._held

    def _release(self, piece: str) -> str:
        text = self._held + piece
        if found := [at for stop in self._stop_strings if (at := text.find(stop)) >= 0]:
            self.stopped, self._held = True, ""
            return text[: min(found)]
        cut = next(
            (
                at
                for at in range(len(text))
                if any(stop.startswith(text[at:]) for stop in self._stop_strings)
            ),
            len(text),
        )
        self._held = text[cut:]
        return text[:cut]
