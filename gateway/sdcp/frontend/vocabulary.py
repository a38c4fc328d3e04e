"""The target model's tokenizer, chat template and stop tokens."""

import json
import re
from pathlib import Path

from jinja2 import TemplateError
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast  # unlike AutoTokenizer, this imports no torch
from transformers.convert_slow_tokenizer import bytes_to_unicode

from sdcp.frontend.api_errors import ApiError

_CHARACTERS: dict[int, str] = bytes_to_unicode()  # type: ignore[no-untyped-call]
_BYTE_OF = {character: byte for byte, character in _CHARACTERS.items()}


class Vocabulary:
    def __init__(self, folder: Path) -> None:
        self._tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
        self.backend: Tokenizer = self._tokenizer.backend_tokenizer
        self.backend.no_truncation()  # some checkpoints were saved with it on
        self.backend.no_padding()
        self.size = len(self._tokenizer)
        self.has_chat_template = bool(self._tokenizer.chat_template)
        self._added = self.backend.get_added_tokens_decoder()
        self.special = {t.content: token for token, t in self._added.items() if t.special}
        self.longest_token = max(map(len, self.backend.get_vocab()))
        decoder = self.backend.decoder
        self._is_byte_level = bool(decoder and decoder.decode(["\u0120"]) == " ")
        self._drops_first_space = bool(decoder and decoder.decode(["\u2581a"]) == "a")
        declared = [self._tokenizer.eos_token_id]
        if (generation := folder / "generation_config.json").exists():
            eos = json.loads(generation.read_bytes()).get("eos_token_id")
            declared += eos if isinstance(eos, list) else [eos]
        self.stop_tokens = sorted({token for token in declared if token is not None})

    def bytes_of(self, token: int) -> bytes:
        """The tokenizer's own decoding cannot give these, where a token is part of a character."""
        piece: str = self.backend.id_to_token(token) or ""
        if token in self._added:
            return piece.encode()
        if self._is_byte_level:
            return bytes(_BYTE_OF[character] for character in piece)
        if byte := re.fullmatch(r"<0x([0-9A-F]{2})>", piece):
            return bytes.fromhex(byte[1])
        return piece.replace("\u2581", " ").encode()

    def continuation_bytes(self, token: int, first: bool) -> bytes:
        special = token in self._added and self._added[token].special
        return b"" if special else self.bytes_of(token)

    def reply_bytes(self, token: int, first: bool) -> bytes:
        """SentencePiece starts every text with a space that is no part of it."""
        raw = self.continuation_bytes(token, first)
        return raw.removeprefix(b" ") if first and self._drops_first_space else raw

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        # Unlike `encode`, this lets go of the GIL, so a huge prompt stalls no other stream.
        (encoding,) = self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return encoding.ids

    def encode_chat(self, messages: list[dict[str, str]]) -> list[int]:
        if not self.has_chat_template:
            raise ApiError(400, "This model has no chat template: use /v1/completions.", "model")
        try:
            text = self._tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, tokenize=False
            )
        except TemplateError as error:
            raise ApiError(400, f"The chat template refused: {error}", "messages") from error
        # The template writes whatever start token the model wants.
        return self.encode(text, add_special_tokens=False)
