"""One tokenizer, as a two-way map between tokens and bytes.

Text is bytes here, because a round can end in the middle of a character. A special token is written
between two bytes that UTF-8 never uses, so that a user's text which spells one stays text.
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress

from transformers import PreTrainedTokenizerFast

from sdcp_models.checkpoints.checkpoint import Checkpoint
from sdcp_models.interface.token_bytes import TokenSpelling

SPECIAL = re.compile(rb"(\xfe[^\xfe\xff]+\xff)")
_STRAY_BYTES = re.compile("([\udc80-\udcff]+)")
_LEAD = "\ue000"
"""A character put before a fragment of text, so that SentencePiece adds no space to the text."""
_PROBE = "qprobeq"


class TextCodec:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._tokenizer = PreTrainedTokenizerFast.from_pretrained(checkpoint.folder)
        self._backend = backend = self._tokenizer.backend_tokenizer
        backend.no_truncation()
        backend.no_padding()
        self.vocab = checkpoint.vocab()
        self._bytes = list(map(TokenSpelling(backend).bytes_of, range(len(self._tokenizer))))
        for token, added in backend.get_added_tokens_decoder().items():
            if added.special:
                self._bytes[token] = b"\xfe%b\xff" % self._bytes[token]
        self._token_of = {raw: token for token, raw in enumerate(self._bytes)}
        first, last = self._tokenizer.bos_token_id, self._tokenizer.eos_token_id
        self.start = self.decode([first] if backend.encode("").ids[:1] == [first] else [])
        """The bytes of the start token that the tokenizer puts before a text, if it has one."""
        self.turn_markers = self._find_turn_markers()
        """What the chat template writes between messages, by the roles before and after."""
        ends = SPECIAL.findall(self.turn_markers.get("assistant, user", b""))
        self.end: bytes = ends[0] if ends else self.decode([] if last is None else [last])
        """The special token that ends an answer."""
        backend.encode_special_tokens = True
        # SentencePiece puts a space before a text, which is wrong for a part of one.
        self._lead = "" if self.decode(self._ids("a")) == b"a" else _LEAD
        self._lead_tokens = len(self._ids(self._lead))

    def has(self, special: bytes) -> bool:
        return special in self._token_of

    def decode(self, tokens: Iterable[int]) -> bytes:
        return b"".join(map(self._bytes.__getitem__, tokens))

    def encode(self, text: bytes) -> list[int]:
        """Tokenise the text, leaving out whatever the model has no token for."""
        tokens: list[int] = []
        for index, part in enumerate(SPECIAL.split(text)):
            if index % 2:
                tokens += [self._token_of[part]] if self.has(part) else []
                continue
            for place, run in enumerate(_STRAY_BYTES.split(part.decode(errors="surrogateescape"))):
                if place % 2:
                    tokens += self._longest_matches(run.encode(errors="surrogateescape"))
                elif run:
                    tokens += self._ids(self._lead + run)[self._lead_tokens :]
        return [token for token in tokens if token < self.vocab]

    def _ids(self, text: str) -> list[int]:
        return list(self._backend.encode(text, add_special_tokens=False).ids)

    def _longest_matches(self, raw: bytes) -> Iterator[int]:
        """Tokenise the bytes of an incomplete character, which the tokenizer cannot be given."""
        start = 0
        while start < len(raw):
            pieces = (raw[start : start + length] for length in (3, 2, 1))
            if piece := next(filter(self._token_of.__contains__, pieces), b""):
                yield self._token_of[piece]
            start += len(piece) or 1

    def _find_turn_markers(self) -> dict[str, bytes]:
        markers: dict[str, bytes] = {}
        # Of two markers with the same text, the later one is used.
        for roles in (["system", "user"], ["user", "assistant", "user"]):
            # A model may have no template, and a template is a program that can fail in any way.
            with suppress(Exception):
                messages = [{"role": role, "content": _PROBE} for role in roles]
                text = self._tokenizer.apply_chat_template(
                    messages, tokenize=False, add_generation_prompt=True
                )
                names = map(", ".join, zip(["start", *roles], [*roles, "answer"], strict=True))
                parts = self.decode(self._ids(str(text))).split(_PROBE.encode())
                markers |= dict(zip(names, parts, strict=True))
        return markers
