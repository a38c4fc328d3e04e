"""Each token's raw bytes. A tokenizer's `decode` loses them if they are half of a character."""

import re

from tokenizers import Tokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

_CHARACTERS: dict[int, str] = bytes_to_unicode()  # type: ignore[no-untyped-call]
_BYTE_OF = {character: byte for byte, character in _CHARACTERS.items()}


class TokenSpelling:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._added = tokenizer.get_added_tokens_decoder()
        decoder = tokenizer.decoder
        self._is_byte_level = bool(decoder and decoder.decode(["\u0120"]) == " ")

    def bytes_of(self, token: int) -> bytes:
        piece: str = self._tokenizer.id_to_token(token) or ""
        if token in self._added:
            return piece.encode()
        if self._is_byte_level:
            return bytes(_BYTE_OF[character] for character in piece)
        if byte := re.fullmatch(r"<0x([0-9A-F]{2})>", piece):
            return bytes.fromhex(byte[1])
        return piece.replace("\u2581", " ").encode()
