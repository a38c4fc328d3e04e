"""Seeded models small enough to build in a test, and the reference that outputs must match."""

import json
import shutil
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    GenerationConfig,
    PreTrainedModel,
    PreTrainedTokenizerFast,
)

SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
VOCAB = 256 + len(SPECIAL_TOKENS)
EOS = VOCAB - 1
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "<|im_start|>{{ message['role'] }}\n{{ message['content'] }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

DRAFT_NOISE = 0.1
"""With this much noise, a model picks its noiseless twin's token about 70% of the time."""

EPSILON = 2e-3
"""A greedy token's reference logit may fall this far short of the best one."""


def build(
    folder: Path | str,
    architecture: str = "llama",
    seed: int = 0,
    context: int = 256,
    noise: float = 0.0,
    padded_vocab: int | None = None,
    dtype: torch.dtype = torch.float32,
    ends: bool = False,
    **overrides: Any,
) -> Path:
    """Save a tiny model of a transformers `model_type`; `overrides` go to its configuration.

    Greedy decoding picks a special token, such as EOS, only if `ends` is set. Padding rows have
    the largest logits, so code that forgets to cut them off is caught at once.
    """
    settings = {
        "vocab_size": padded_vocab or VOCAB,
        "max_position_embeddings": context,
        "hidden_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "tie_word_embeddings": False,
        "bos_token_id": None,
        "pad_token_id": None,
        "eos_token_id": EOS,
    }
    if architecture != "gpt2":
        settings |= {"intermediate_size": 112, "num_key_value_heads": 2}
    config = AutoConfig.for_model(architecture, **settings | overrides)
    model = AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for index, (name, parameter) in enumerate(model.named_parameters()):
            values = _normal(parameter, 2 * (1000 * seed + index))
            values += noise * _normal(parameter, 2 * (1000 * seed + index) + 1)
            parameter.copy_(_scaled(name, values, config.hidden_size))
        head = model.get_output_embeddings().weight
        head[VOCAB:] *= 10
        if not ends:
            head[256:VOCAB] = 0
    model.generation_config = GenerationConfig(eos_token_id=EOS)
    model.to(dtype).save_pretrained(folder)
    _tokenizer().save_pretrained(folder)
    return Path(folder)


def reference_logits(model: Path | str, tokens: Sequence[int]) -> torch.Tensor:
    """Stock transformers' float32 logits after each token, over the tokenizer's ids."""
    reference, vocab = _reference(str(model))
    with torch.inference_mode():
        return reference(torch.tensor([list(tokens)]), use_cache=False).logits[0, :, :vocab]


def assert_greedy(model: Path | str, prompt_ids: Sequence[int], output_ids: Sequence[int]) -> None:
    """Check that each output token is the reference's best, or within EPSILON of it."""
    assert output_ids, "there is no output to check"
    rows = reference_logits(model, [*prompt_ids, *output_ids[:-1]])[len(prompt_ids) - 1 :]
    for index, (row, token) in enumerate(zip(rows, output_ids, strict=True)):
        shortfall = float(row.max() - row[token])
        assert shortfall <= EPSILON, (
            f"output {index} is {token}, {shortfall:.4f} below the best token, {int(row.argmax())}"
        )


@cache
def _reference(model: str) -> tuple[PreTrainedModel, int]:
    reference = AutoModelForCausalLM.from_pretrained(
        model, dtype=torch.float32, attn_implementation="eager"
    )
    return reference, len(PreTrainedTokenizerFast.from_pretrained(model))


def _normal(like: torch.Tensor, seed: int) -> torch.Tensor:
    """Row by row, so that padding or a longer context leaves a table's first rows as they were."""
    generator = torch.Generator().manual_seed(seed)
    rows = like.reshape(-1, like.shape[-1])
    return torch.stack([torch.randn(len(row), generator=generator) for row in rows]).view_as(like)


def _scaled(name: str, values: torch.Tensor, width: int) -> torch.Tensor:
    """Sized so that every layer matters to the output, and logits spread over several units."""
    if values.ndim == 1:
        return 0.1 * values + (0 if name.endswith("bias") else 1)
    if any(table in name for table in ("embed", "wte", "wpe")):
        return values
    return values * (3 if "lm_head" in name else 1) / width**0.5


def _tokenizer() -> PreTrainedTokenizerFast:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=SPECIAL_TOKENS[-1], chat_template=CHAT_TEMPLATE
    )


def reconfigured(model, folder, rope_theta=None, **settings):
    """A copy with the same weights and other settings in its config.json."""
    file = shutil.copytree(model, folder) / "config.json"
    config = json.loads(file.read_text()) | settings
    if rope_theta:
        config["rope_parameters"]["rope_theta"] = rope_theta
    file.write_text(json.dumps(config))
    return folder
