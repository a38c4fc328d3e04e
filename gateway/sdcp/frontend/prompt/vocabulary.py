"""The target model's tokenizer, chat template and stop tokens."""

from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast  # unlike AutoTokenizer, this imports no torch

from sdcp.frontend.grammar.building import Grammars
from sdcp.frontend.model_formats.description import ModelFormat
from sdcp.frontend.prompt.template import ChatTemplate
from sdcp_models.checkpoints.checkpoint import Checkpoint, read_json
from sdcp_models.interface.token_bytes import TokenSpelling

TokenBytes = Callable[[int, bool], bytes]
"""A function from a token, and whether it is the first with any text, to the bytes that it adds."""

_CHUNK_CHARACTERS = 4096
# Cutting a text changes the tokens next to the cut. This allows for far more than it ever does.
_CUT_MARGIN_TOKENS = 256


class Vocabulary:
    def __init__(
        self,
        folder: Path,
        chat_template: str | None = None,
        embedded: int | None = None,
        model_format: ModelFormat | None = None,
    ) -> None:
        """Load a tokenizer. `embedded` is the model's number of embeddings, if it has fewer."""
        tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
        if chat_template is not None:
            tokenizer.chat_template = chat_template
        elif not tokenizer.chat_template and (file := folder / "chat_template.json").exists():
            # A multimodal model may keep it there, where only transformers' processors look.
            tokenizer.chat_template = read_json(file).get("chat_template")
        self.backend: Tokenizer = tokenizer.backend_tokenizer
        self.backend.no_truncation()  # Some checkpoints were saved with truncation on.
        self.backend.no_padding()
        self.size = embedded or len(tokenizer)
        self.bytes_of = TokenSpelling(self.backend).bytes_of
        added = self.backend.get_added_tokens_decoder()
        self.special = {t.content: token for token, t in added.items() if t.special}
        spelt = {t.content: token for token, t in added.items()}
        self.grammars = Grammars(folder / "tokenizer.json", len(tokenizer), spelt)
        first = tokenizer.bos_token_id
        self.start_tokens: list[int] = [first] if self.encode("")[:1] == [first] else []
        """The tokens that `encode` puts before a text."""
        self._longest_token = max(map(len, self.backend.get_vocab()))
        decoder = self.backend.decoder
        self._drops_first_space = bool(decoder and decoder.decode(["\u2581a"]) == "a")
        declared = eos_tokens(Checkpoint(str(folder), folder).generation_config())
        declared |= eos_tokens({"eos_token_id": tokenizer.eos_token_id})
        self.stop_tokens = sorted(token for token in declared if 0 <= token < self.size)
        self.chat_template: ChatTemplate | None = None
        if tokenizer.chat_template:
            stops = [text for text, token in spelt.items() if token in self.stop_tokens]
            self.chat_template = ChatTemplate(tokenizer, stops, model_format)

    def token_bytes(self, shown: Collection[str] = (), starts_a_text: bool = False) -> TokenBytes:
        """Return a function that spells tokens. A special token is empty, unless it is `shown`.

        SentencePiece puts a space before a text's first word. A text of its own, such as a chat's
        reply, leaves that out, while one that continues a prompt keeps it.
        """
        hidden = {token for text, token in self.special.items() if text not in shown}
        drops_space = starts_a_text and self._drops_first_space

        def token_bytes(token: int, first: bool) -> bytes:
            raw = b"" if token in hidden else self.bytes_of(token)
            return raw.removeprefix(b" ") if first and drops_space else raw

        return token_bytes

    def encode(
        self, text: str, add_special_tokens: bool = True, is_chat: bool = False
    ) -> list[int]:
        """Tokenize a text. Set `is_chat` if the text was rendered by `chat_template`."""
        tokenizer = self.backend
        if is_chat and self.chat_template:
            tokenizer = self.chat_template.control_tokens.tokenizer_for(text)
        # Unlike the tokenizer's `encode`, this releases the GIL while it works.
        (encoding,) = tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return encoding.ids

    def tokens_at_least(self, text: str, enough: int, is_chat: bool = False) -> int:
        """Return a lower bound on the text's tokens, with work in proportion to `enough`.

        The tokenizer needs over a hundred bytes of memory for each token, so a text that may be
        far too long is counted in chunks first. Their sum is only an estimate, since each cut can
        add tokens. Once it passes `enough`, the prefix read so far is tokenized in one piece, which
        leaves a single cut to allow for. The result is 0 if the text may have fewer than `enough`.
        """
        estimate, threshold = 0, enough + 2 * _CUT_MARGIN_TOKENS
        if len(text) <= threshold:
            return 0
        for end in range(_CHUNK_CHARACTERS, len(text), _CHUNK_CHARACTERS):
            estimate += len(self.encode(text[end - _CHUNK_CHARACTERS : end], False, is_chat))
            if estimate >= threshold:
                # Some added tokens swallow all whitespace before them, so keep what follows it.
                prefix = text[:end] + text[end:].lstrip()[: self._longest_token]
                bound = len(self.encode(prefix, False, is_chat)) - _CUT_MARGIN_TOKENS
                if bound >= enough:
                    return bound
                threshold *= 2
        return 0


def eos_tokens(generation_config: Mapping[str, Any]) -> set[int]:
    eos = generation_config.get("eos_token_id")
    return {token for token in (eos if isinstance(eos, list) else [eos]) if type(token) is int}
