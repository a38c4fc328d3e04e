"""Finds a small model of the target's family, for `--draft auto`.

A family is known by its architecture and the size of its vocabulary, so that fine-tunes of any
name are found too. The tokenizers then have to show that the guess was right.
"""

from sdcp.cluster.settings.config import DEFAULT_DRAFT
from sdcp_models.checkpoints.checkpoint import Checkpoint, CheckpointError, text_config
from sdcp_models.checkpoints.locating import find_checkpoint

_ADDED_TOKENS = 1024
"""The most padding rows and added tokens by which the vocabularies of one family differ."""
_LEAST_SIZE_RATIO = 2.5
_SIBLINGS = {
    ("llama", 49152): DEFAULT_DRAFT,
    ("llama", 128256): "meta-llama/Llama-3.2-1B-Instruct",
    ("qwen2", 151936): "Qwen/Qwen2.5-0.5B-Instruct",
    ("qwen3", 151936): "Qwen/Qwen3-0.6B",
    ("gemma3", 262144): "google/gemma-3-270m-it",
    ("gpt2", 50257): "distilbert/distilgpt2",
}


class NoSibling(Exception):
    """No small model of the target's family can draft. The message is a clause that says why."""


def small_sibling(target: Checkpoint) -> Checkpoint:
    """Find a small model of the same family, downloading no weights."""
    config = text_config(target.config())
    vocab = config.get("vocab_size") or target.tokenizer_size()
    names = [
        name
        for (architecture, size), name in _SIBLINGS.items()
        if str(config.get("model_type")).startswith(architecture)
        and abs(vocab - size) <= _ADDED_TOKENS
    ]
    if not names:
        raise NoSibling("no small model of the target's family is known")
    try:
        sibling = find_checkpoint(names[0], weights=False)
        if not sibling.shares_vocabulary(target):
            raise CheckpointError("it has another vocabulary")
        if 0 < _size(target) < _LEAST_SIZE_RATIO * _size(sibling):
            raise CheckpointError("it is not much smaller than the target")
    except CheckpointError as error:
        raise NoSibling(f"{names[0]} cannot draft: {error}") from error
    return sibling


def _size(checkpoint: Checkpoint) -> int:
    """Estimate a model's size as layers times width squared, or 0 if those are unknown."""
    config = text_config(checkpoint.config())
    layers = config.get("num_hidden_layers") or config.get("n_layer") or 0
    return int(layers * (config.get("hidden_size") or config.get("n_embd") or 0) ** 2)
