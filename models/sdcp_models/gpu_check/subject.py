"""Models with seeded random weights, and their reference logits from stock transformers."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from torch import Tensor
from transformers import AutoModelForCausalLM, LlamaConfig

from sdcp_models.backends.gpu.fused import FusedRunner
from sdcp_models.backends.gpu.loading import place
from sdcp_models.backends.runner import LoadOptions, Span, forward_all
from sdcp_models.backends.trial import in_float32, stock_logits
from sdcp_models.engine.engine import Engine
from sdcp_models.errors import ModelError
from sdcp_models.interface.hashes import PrefixHash
from sdcp_models.interface.messages import Miss, Refusal, Request

TAIL = 8
"""The number of tokens at the end of each test text whose logits are compared."""


@dataclass(frozen=True, slots=True)
class Shape:
    name: str
    settings: dict[str, Any]
    text_lengths: tuple[int, int, int] = (1300, 75, 11)
    largest_graph: int = 1024
    kv_mb: float = 5120
    dtype: torch.dtype = torch.bfloat16
    aims: dict[str, float] = field(default_factory=dict)
    """The target time of each named call, as a multiple of the time to read the weights once."""


def _llama(vocab: int, hidden: int, mlp: int, layers: int, heads: int) -> dict[str, Any]:
    sizes = {"vocab_size": vocab, "hidden_size": hidden, "intermediate_size": mlp}
    sizes |= {"num_hidden_layers": layers, "num_attention_heads": heads}
    return sizes | {"num_key_value_heads": -(-heads // 4), "max_position_embeddings": 8192}


REAL_SHAPES = (
    Shape(
        "The shape of Llama 3.2 1B",
        _llama(128256, 2048, 8192, 16, 32) | {"tie_word_embeddings": True},
        aims={"draft step, greedy, batch 1": 2},
    ),
    Shape(
        "The shape of Llama 3.1 8B",
        _llama(128256, 4096, 14336, 32, 32),
        aims={"verify 4 drafts, greedy, batch 1": 1.4},
    ),
)
# The small model is fp16, because the interpreter truncates to bf16 where a GPU would round.
SMALL_SHAPE = Shape("A small Llama", _llama(300, 64, 96, 2, 2), (12, 18, 9), 4, 1, torch.float16)
SMALL_VLLM_SHAPE = Shape("A small Llama", _llama(300, 512, 512, 2, 8), kv_mb=8)


class Subject:
    def __init__(self, shape: Shape, device: torch.device) -> None:
        self.shape = shape
        self._stock = stock = random_model(LlamaConfig(**shape.settings), shape.dtype, device)
        self.model = place(stock, stock.config.vocab_size, device, LoadOptions(shape.kv_mb))
        if not isinstance(self.model.runner, FusedRunner):
            raise ModelError("the fused runner disagrees with transformers")
        self.runner = self.model.runner
        stock.set_attn_implementation("eager")
        looked_up = 0 if stock.config.tie_word_embeddings else stock.lm_head.weight.nbytes
        self.bytes_read = self.model.weight_bytes - looked_up

        rng = np.random.default_rng(0)
        self.texts = [rng.integers(self.model.vocab, size=n).tolist() for n in shape.text_lengths]
        self.expected = torch.cat([self.reference(text, TAIL) for text in self.texts])
        rounded = torch.cat([stock_logits(stock, text, device, TAIL) for text in self.texts])
        self.tolerance = 1.5 * float((rounded - self.expected).abs().max())
        """The logit error allowed: 1.5 times that of stock transformers in 16 bits."""

    def run(self, *spans: Span) -> Tensor:
        return forward_all(self.runner, spans)

    def reference(self, tokens: Sequence[int], rows: int) -> Tensor:
        """Return transformers' float32 logits for the last `rows` tokens."""
        with in_float32(self._stock):
            return stock_logits(self._stock, tokens, self.model.device, rows)


def position(session: str, text: list[int], keep: int) -> dict[str, Any]:
    """Return the fields of a request that keeps `keep` tokens of `text`, and adds the rest."""
    prefix = PrefixHash().of(text, keep)
    return {"session": session, "keep": keep, "prefix": prefix, "tokens": text[keep:]}


def execute(engine: Engine, *requests: Request) -> list[Any]:
    """Run the requests, and raise on a miss or a refusal, which must not pass as a result."""
    replies = engine.execute(requests)
    for reply in replies:
        if isinstance(reply, Miss | Refusal):
            raise ModelError(f"the engine replied with {reply}")
    return replies


def random_model(config: Any, dtype: torch.dtype, device: torch.device) -> Any:
    """Build a model whose random weights make every layer matter, and logits span several units."""
    with device:
        model = AutoModelForCausalLM.from_config(  # type: ignore[no-untyped-call]
            config, dtype=dtype, attn_implementation="eager"
        )
    generator = torch.Generator(device).manual_seed(0)
    for name, parameter in model.requires_grad_(False).named_parameters():
        if parameter.ndim == 1:
            parameter.normal_(1, 0.1, generator=generator)
        else:
            gain = 1 if "layers" in name else 3
            parameter.normal_(0, gain / parameter.shape[1] ** 0.5, generator=generator)
    return model.eval()


def save_checkpoint(model: Any, folder: str) -> None:
    model.save_pretrained(folder)
    tokenizer = Tokenizer(WordLevel({str(i): i for i in range(model.config.vocab_size)}, "0"))
    tokenizer.save(str(Path(folder, "tokenizer.json")))
