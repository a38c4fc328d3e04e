"""From a model's name to a runner."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from transformers import AttentionInterface, AutoModelForCausalLM

from sdcp_models.checkpoint import Checkpoint
from sdcp_models.errors import ModelError
from sdcp_models.runner import LoadedModel, Span
from sdcp_models.sampling import Logits
from sdcp_models.sessions import PAGE_TOKENS


def _attention(module: Any, query: Any, key: Any, value: Any, mask: Any, **options: Any) -> Any:
    pool, spans = options["paged"]
    outputs, first = [], 0
    for span in spans:
        rows = slice(first, first + len(span.tokens))
        first = rows.stop
        seen = torch.arange(span.start + len(span.tokens))
        slots = torch.tensor(span.pages)[seen // PAGE_TOKENS] * PAGE_TOKENS + seen % PAGE_TOKENS
        layer = pool[:, module.layer_idx]
        new = torch.stack([key[0, :, rows], value[0, :, rows]])
        layer[slots[span.start :]] = new.permute(2, 0, 1, 3)
        keys, values = layer[slots].permute(1, 2, 0, 3)
        distance = seen[span.start :, None] - seen
        visible = (distance >= 0) & (distance < (options.get("sliding_window") or len(seen)))
        outputs.append(
            torch.nn.functional.scaled_dot_product_attention(
                query[0, :, rows], keys, values, visible, scale=options["scaling"], enable_gqa=True
            )
        )
    return torch.cat(outputs, 1).transpose(0, 1)[None], None


class _TorchRunner:
    def __init__(self, model: Any, pool: torch.Tensor) -> None:
        self._model = model
        self._pool = pool

    @torch.inference_mode()
    def forward(self, spans: Sequence[Span]) -> Logits:
        ends = np.cumsum([len(span.tokens) for span in spans])
        rows = [r for s, e in zip(spans, ends, strict=True) for r in range(e - s.logit_rows, e)]
        output = self._model(
            torch.tensor([[token for span in spans for token in span.tokens]]),
            position_ids=torch.tensor([[s.start + i for s in spans for i in range(len(s.tokens))]]),
            use_cache=False,
            logits_to_keep=torch.tensor(rows, dtype=torch.long),
            paged=(self._pool, spans),
        )
        return np.asarray(output.logits[0])


def load(name: str, *, kv_mb: float, threads: int = 0, quantize: bool = False) -> LoadedModel:
    AttentionInterface.register("sdcp", _attention)
    torch.set_num_threads(threads or 1)
    try:
        checkpoint = Checkpoint.locate(name)
        model = AutoModelForCausalLM.from_pretrained(
            checkpoint.folder, dtype=torch.float32, attn_implementation="sdcp"
        )
    except Exception as error:
        raise ModelError(f"Cannot serve {name}: {str(error).splitlines()[0]}") from error
    config = model.config
    heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    width = getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
    shape = (config.num_hidden_layers, 2, heads, width)
    pages = int(kv_mb * 2**20 // (4 * PAGE_TOKENS * np.prod(shape)))
    return LoadedModel(
        _TorchRunner(model, torch.empty(pages * PAGE_TOKENS, *shape)),
        checkpoint.weights_digest(),
        checkpoint.tokenizer_digest(),
        min(checkpoint.tokenizer_size(), config.vocab_size),
        min(config.max_position_embeddings, pages * PAGE_TOKENS),
        pages,
    )
