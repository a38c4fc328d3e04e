"""The target model's tokenizer, chat template and stop tokens."""

import json
import re
from pathlib import Path

from jinja2 import TemplateError
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast  # unlike AutoTokenizer, this imports no torch
from transformers.convert_slow_tokenizer import bytes_to_unicode

from sdcp.frontend.api_errors import ApiError, excerpt

_CHARACTERS: dict[int, str] = bytes_to_unicode()  # type: ignore[no-untyped-call]
_BYTE_OF = {character: byte for byte, character in _CHARACTERS.items()}

_CHUNK_CHARACTERS = 4096
# Cutting a text changes the tokens next to the cut. This allows for far more than it ever does.
_CUT_MARGIN_TOKENS = 256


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
        self._longest_token = max(map(len, self.backend.get_vocab()))
        decoder = self.backend.decoder
        self._is_byte_level = bool(decoder and decoder.decode(["\u0120"]) == " ")
        self._drops_first_space = bool(decoder and decoder.decode(["\u2581a"]) == "a")
        declared = [self._tokenizer.eos_token_id]
        if (generation := folder / "generation_config.json").exists():
            eos = json.loads(generation.read_bytes()).get("eos_token_id")
            declared += eos if isinstance(eos, list) else [eos]
        self.stop_tokens = sorted({token for token in declared if token is not None})

    def bytes_of(self, token: int) -> bytes:
        """A token's raw bytes. The tokenizer's `decode` loses them if they are half a character."""
        piece: str = self.backend.id_to_token(token) or ""
        if token in self._added:
            return piece.encode()
        if self._is_byte_level:
            return bytes(_BYTE_OF[character] for character in piece)
        if byte := re.fullmatch(r"<0x([0-9A-F]{2})>", piece):
            return bytes.fromhex(byte[1])
        return piece.replace("\u2581", " ").encode()

    def continuation_bytes(self, token: int, first: bool) -> bytes:
        """What a token adds to a text that continues a prompt. A special token adds nothing."""
        special = token in self._added and self._added[token].special
        return b"" if special else self.bytes_of(token)

    def reply_bytes(self, token: int, first: bool) -> bytes:
        """The same for a chat reply, less the space that SentencePiece starts a text with."""
        raw = self.continuation_bytes(token, first)
        return raw.removeprefix(b" ") if first and self._drops_first_space else raw

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        # Unlike the tokenizer's `encode`, this releases the GIL while it works.
        (encoding,) = self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return encoding.ids

    def tokens_at_least(self, text: str, enough: int) -> int:
        """A lower bound on the text's tokens, found with work in proportion to `enough`.

        The tokenizer needs over a hundred bytes of memory for each token, so a text that may be
        far too long is counted in chunks first. Their sum is only an estimate, since each cut can
        add tokens. Once it passes `enough`, the prefix read so far is tokenized in one piece, which
        leaves a single cut to allow for. The result is 0 if the text may have fewer than `enough`.
        """
        estimate, threshold = 0, enough + 2 * _CUT_MARGIN_TOKENS
        if len(text) <= threshold:
            return 0
        for end in range(_CHUNK_CHARACTERS, len(text), _CHUNK_CHARACTERS):
            estimate += len(self.encode(text[end - _CHUNK_CHARACTERS : end], False))
            if estimate >= threshold:
                # Some added tokens swallow all whitespace before them, so keep what follows it.
                prefix = text[:end] + text[end:].lstrip()[: self._longest_token]
                if (bound := len(self.encode(prefix, False)) - _CUT_MARGIN_TOKENS) >= enough:
                    return bound
                threshold *= 2
        return 0

    def render_chat(self, messages: list[dict[str, str]]) -> str:
        if not self.has_chat_template:
            raise ApiError(400, "This model has no chat template: use /v1/completions.", "model")
        try:
            text: str = self._tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, tokenize=False
            )
        except TemplateError as error:
            reason = excerpt(str(error), 200)  # A template may quote a message.
            raise ApiError(400, f"The chat template refused: {reason}", "messages") from error
        return text
