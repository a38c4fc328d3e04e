"""The target model's tokenizer, chat template and stop tokens."""

import json
from pathlib import Path

from jinja2 import TemplateError
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast  # unlike AutoTokenizer, this imports no torch

from sdcp.frontend.api_errors import ApiError


class Vocabulary:
    def __init__(self, folder: Path) -> None:
        self._tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
        self.backend: Tokenizer = self._tokenizer.backend_tokenizer
        self.backend.no_truncation()  # some checkpoints were saved with it on
        self.backend.no_padding()
        self.size = len(self._tokenizer)
        declared = [self._tokenizer.eos_token_id]
        if (generation := folder / "generation_config.json").exists():
            eos = json.loads(generation.read_bytes()).get("eos_token_id")
            declared += eos if isinstance(eos, list) else [eos]
        self.stop_tokens = sorted({token for token in declared if token is not None})

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        # Unlike `encode`, this lets go of the GIL, so a huge prompt stalls no other stream.
        (encoding,) = self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return encoding.ids

    def encode_chat(self, messages: list[dict[str, str]]) -> list[int]:
        if not self._tokenizer.chat_template:
            raise ApiError(400, "This model has no chat template: use /v1/completions.", "model")
        try:
            text = self._tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, tokenize=False
            )
        except TemplateError as error:
            raise ApiError(400, f"The chat template refused: {error}", "messages") from error
        # The template writes whatever start token the model wants.
        return self.encode(text, add_special_tokens=False)
