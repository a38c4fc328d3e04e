"""Writes a GGUF file's tokenizer, chat template and generation settings as transformers would.

Run as `python -m sdcp_models.backends.llamacpp.describe FILE FOLDER`. If it fails, it prints why.

A GGUF file has the vocabulary, but only a name for the way in which text is split. transformers
knows fewer of those names than llama.cpp, and guesses at the rest. So the two are compared here.
"""

import ctypes
import json
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from sdcp_models.backends.llamacpp.library import library, load_model, metadata
from sdcp_models.checkpoints.checkpoint import CONFIG, GENERATION_CONFIG, TOKENIZER
from sdcp_models.checkpoints.derived import module_main
from sdcp_models.errors import ModelError

_CONFIG_KEYS = {
    "max_position_embeddings": "context_length",
    "num_hidden_layers": "block_count",
    "hidden_size": "embedding_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
}
_SAMPLING = "general.sampling."
_SAMPLING_KEYS = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}
_USUAL_LAST_N = 64
_SAMPLE = (
    "It's 12345.67 degrees, and THEY'RE gone!\n\ndef f(x):\n    return  10 * x  # 20%\n"
    "na\u00efve caf\u00e9, C\u1eeda Vi\u1ec7t, "
    "\u4f60\u597d\u4e16\u754c, \u043c\u0438\u0440 \U0001f600\t(end)"
)


def describe(file: Path, folder: Path) -> None:
    llama = library()
    parameters = llama.llama_model_default_params()
    parameters.vocab_only = True
    model = load_model(file, parameters)
    vocab = llama.llama_model_get_vocab(model)
    size = llama.llama_vocab_n_tokens(vocab)
    # Converters pad the vocabulary to the embeddings' length, which differs within a family.
    while llama.llama_vocab_get_attr(vocab, size - 1) & llama.LLAMA_TOKEN_ATTR_UNUSED:
        size -= 1
    _save_tokenizer(file, folder, vocab, size)
    stop = [token for token in range(size) if llama.llama_vocab_is_eog(vocab, token)]
    generation = {"eos_token_id": stop, "suppress_tokens": _suppressed_tokens(vocab)}
    generation |= sampling_config(partial(metadata, model))
    (folder / GENERATION_CONFIG).write_text(json.dumps(generation))
    config: dict[str, Any] = {"model_type": metadata(model, "general.architecture")}
    for name, key in _CONFIG_KEYS.items():
        config[name] = int(metadata(model, f"{config['model_type']}.{key}") or 0)
    config["vocab_size"] = size
    (folder / CONFIG).write_text(json.dumps(config))


def sampling_config(header: Callable[[str], str]) -> dict[str, Any]:
    """Translate a GGUF header's sampling defaults into those of generation_config.json.

    A setting that transformers lacks keeps its GGUF name, by which a front end refuses it.
    """
    # To llama.cpp, a negative temperature or top-k is the same as 0.
    config: dict[str, Any] = {
        name: max(0, float(text))
        for name, key in _SAMPLING_KEYS.items()
        if (text := header(_SAMPLING + key))
    }
    if config.get("repetition_penalty", 1) != 1:
        config["repeat_last_n"] = int(header(_SAMPLING + "penalty_last_n") or _USUAL_LAST_N)
    others = ["mirostat", "xtc_probability"]
    config |= {_SAMPLING + key: float(text) for key in others if (text := header(_SAMPLING + key))}
    if sequence := header(_SAMPLING + "sequence"):
        config[_SAMPLING + "sequence"] = sequence
    return config


def _suppressed_tokens(vocab: Any) -> list[int]:
    count = ctypes.c_int32()
    tokens = library().llama_vocab_get_suppress_tokens(vocab, ctypes.byref(count))
    return [tokens[index] for index in range(count.value)]


def _save_tokenizer(file: Path, folder: Path, vocab: Any, size: int) -> None:
    from transformers import PreTrainedTokenizerFast

    converted = PreTrainedTokenizerFast.from_pretrained(file.parent, gguf_file=file.name)
    # Where the file does not say, llama.cpp knows which families start a text with a token.
    converted.add_bos_token = bool(library().llama_vocab_get_add_bos(vocab))
    converted.save_pretrained(folder)
    saved = json.loads((folder / TOKENIZER).read_bytes())
    saved["added_tokens"] = [added for added in saved["added_tokens"] if added["id"] < size]
    if isinstance(pieces := saved["model"]["vocab"], dict):
        saved["model"]["vocab"] = {piece: token for piece, token in pieces.items() if token < size}
    expected = _tokenize(vocab, _SAMPLE)
    for tokenizer in _variants(saved):
        found = tokenizer.encode(_SAMPLE, add_special_tokens=False).ids
        if (tokenizer.get_vocab_size(), found) == (size, expected):
            tokenizer.save(str(folder / TOKENIZER))
            return
    raise ModelError(
        "transformers and llama.cpp read its tokenizer differently. Put it in a folder with the "
        "JSON files and chat template of the original model, and name that"
    )


def _variants(saved: dict[str, Any]) -> Iterator[Tokenizer]:
    """Yield the tokenizer as converted, and then with each step that transformers leaves out."""
    yield Tokenizer.from_str(json.dumps(saved))
    # Llama 3 takes a word that is in the vocabulary whole, though no merges lead to it.
    whole_words = saved["model"] | {"ignore_merges": True}
    yield Tokenizer.from_str(json.dumps(saved | {"model": whole_words}))
    # SmolLM and StarCoder first split off each digit.
    steps = filter(None, [{"type": "Digits", "individual_digits": True}, saved["pre_tokenizer"]])
    splitting = {"type": "Sequence", "pretokenizers": list(steps)}
    yield Tokenizer.from_str(json.dumps(saved | {"pre_tokenizer": splitting}))


def _tokenize(vocab: Any, text: str) -> list[int]:
    llama, raw = library(), text.encode()
    tokens = (llama.llama_token * (2 * len(raw)))()
    count = llama.llama_tokenize(vocab, raw, len(raw), tokens, len(tokens), False, False)
    return list(tokens[:count])


if __name__ == "__main__":
    module_main(describe)
