"""A model's files: where they are, and the digests that name them in a session contract."""

import hashlib
import json
import re
import shutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import safe_open
from tokenizers import Tokenizer

CONFIG = "config.json"
TOKENIZER = "tokenizer.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
GENERATION_CONFIG = "generation_config.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
# These words mark a draft head, and give vLLM's name for its speculative method.
_HEAD_METHODS = {
    "eagle3": "eagle3",
    "eagle": "eagle",
    "dspark": "dspark",
    "dflash": "dflash",
    "dspine": "dflash",
}


class CheckpointError(Exception):
    """A model's files cannot be used. The message is a clause to follow the model's name."""


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_json(file: Path) -> dict[str, Any]:
    try:
        return {**json.loads(file.read_bytes())}
    except (ValueError, TypeError) as error:
        raise CheckpointError(f"its {file.name} is damaged ({error})") from error


def text_config(config: dict[str, Any]) -> dict[str, Any]:
    """Return the language model's settings, which a multimodal model keeps in `text_config`."""
    return config | (config.get("text_config") or {})


def is_gguf_name(name: str) -> bool:
    return name.lower().endswith(".gguf")


def gguf_part_names(name: str) -> list[str]:
    """List all parts of a GGUF file, whose names end in -00001-of-00003.gguf and so on if split."""
    if not (found := re.fullmatch(r"(.*)-\d{5}-of-(\d{5})\.gguf", name)):
        return [name]
    return [f"{found[1]}-{n:05}-of-{found[2]}.gguf" for n in range(1, int(found[2]) + 1)]


@dataclass(frozen=True, slots=True)
class Checkpoint:
    name: str
    folder: Path

    def missing_files(self, weights: bool) -> list[str]:
        needed = [CONFIG, TOKENIZER, *(self._weight_names() if weights else [])]
        present = {file.name for file in self.folder.iterdir() if file.is_file()}
        if CONFIG in present and TOKENIZER not in present and self.head_method():
            needed.remove(TOKENIZER)  # A head uses its target's.
        return [name for name in needed if name not in present]

    def head_method(self) -> str | None:
        """Return vLLM's speculative method if this is a draft head, or None if it is a model."""
        config = self.config()
        names = [config.get("speculators_model_type"), *(config.get("architectures") or [])]
        names += ["dflash"] * ("dflash_config" in config) + ["eagle3"] * (
            "draft_vocab_size" in config
        )
        words = " ".join(map(str, names)).lower()
        return next((method for mark, method in _HEAD_METHODS.items() if mark in words), None)

    def text_files(self) -> list[Path]:
        """List the configuration, tokenizer, chat template and any code that vLLM may run."""
        kinds = ("*.json", "*.jinja", "additional_chat_templates/*.jinja", "*.py")
        return sorted(file for kind in kinds for file in self.folder.glob(kind))

    def copy(self, files: Iterable[Path], folder: Path) -> None:
        """Copy only the files' contents: the hub's cache has links that only its owner may read."""
        for file in files:
            copy = folder / file.relative_to(self.folder)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)

    def is_gguf(self) -> bool:
        """Whether the weights are GGUF. A folder with both formats counts as safetensors."""
        return any(self.folder.glob("*.gguf")) and not any(self.folder.glob("*.safetensors"))

    def weight_files(self) -> list[Path]:
        """List the files of weights that an engine loads, in name order."""
        return [self.folder / name for name in self._weight_names()]

    def _weight_names(self) -> list[str]:
        if self.is_gguf():
            present = sorted(file.name for file in self.folder.glob("*.gguf"))
            if others := set(present) - set(parts := gguf_part_names(present[0])):
                raise CheckpointError(f"it has both {present[0]} and {min(others)}. Name one")
            return parts
        index = self.folder / INDEX
        if (self.folder / WEIGHTS).is_file() or not index.is_file():
            return [WEIGHTS]
        try:
            return sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise CheckpointError(f"its {INDEX} is damaged ({error!r})") from error

    def weight_bytes(self) -> int:
        """Return the size of the weights on this machine, which is 0 before their download."""
        pattern = "*.gguf" if self.is_gguf() else "*.safetensors"
        return sum(file.stat().st_size for file in self.folder.glob(pattern))

    def weights_digest(self, digest_of: Callable[[Path], str] = file_digest) -> str:
        return combine_digests([digest_of(file) for file in self.weight_files()])

    def tokenizer_digest(self) -> str:
        return file_digest(self.tokenizer_file())

    def tokenizer_file(self) -> Path:
        return self.folder / TOKENIZER

    def config_digest(self) -> str:
        """Hash config.json, since the same weights give other KV under, say, another RoPE base."""
        return file_digest(self.folder / CONFIG)

    def config(self) -> dict[str, Any]:
        return read_json(self.folder / CONFIG)

    def generation_file(self) -> Path:
        """Return generation_config.json or, as transformers does if it is missing, config.json."""
        file = self.folder / GENERATION_CONFIG
        return file if file.exists() else self.folder / CONFIG

    def generation_config(self) -> dict[str, Any]:
        config = self.config() if (self.folder / CONFIG).exists() else {}
        # For these settings, transformers puts the outer table before `text_config`.
        config = text_config(config) | {k: v for k, v in config.items() if v is not None}
        if (file := self.generation_file()).name == CONFIG:
            return config
        own = {key: value for key, value in read_json(file).items() if value is not None}
        return {"eos_token_id": config.get("eos_token_id")} | own

    def context(self) -> int | None:
        """Return the model's context length, if config.json has it under a usual name."""
        config = text_config(self.config())
        return config.get("max_position_embeddings") or config.get("n_positions")

    def tokenizer_size(self) -> int:
        return int(self._tokenizer().get_vocab_size(with_added_tokens=True))

    def vocab(self) -> int:
        """Count the token ids that have both a token and an embedding."""
        size = self.tokenizer_size()
        return min(size, int(text_config(self.config()).get("vocab_size") or size))

    def vocabulary_digest(self) -> str:
        """Hash the map of tokens to ids, which stays the same when the file is saved again."""
        tokens = json.dumps(self._tokenizer().get_vocab(), sort_keys=True)
        return hashlib.sha256(tokens.encode()).hexdigest()

    def shares_vocabulary(self, other: "Checkpoint") -> bool:
        """Whether each id is the same token in both tokenizers, apart from added tokens."""
        if self.tokenizer_digest() == other.tokenizer_digest():
            return True
        both = self._tokenizer(), other._tokenizer()
        added = {token for one in both for token in one.get_added_tokens_decoder()}
        ours, theirs = (
            {token: piece for piece, token in one.get_vocab().items() if token not in added}
            for one in both
        )
        return ours == theirs

    def _tokenizer(self) -> Tokenizer:
        try:
            return Tokenizer.from_file(str(self.tokenizer_file()))
        except Exception as error:  # The tokenizers library raises no narrower kind.
            raise CheckpointError(f"its {TOKENIZER} is damaged ({error})") from error

    def exact_dtype(self) -> str:
        """Name the narrowest dtype that holds every weight. config.json can be wrong about it."""
        floats = self._float_types()
        if floats == {"BF16"}:
            return "bfloat16"
        return "float16" if floats == {"F16"} else "float32"

    def gpu_dtype(self) -> str:
        """Name the dtype to use on a GPU. As in transformers, config.json settles mixed dtypes."""
        config = text_config(self.config())
        named = config.get("dtype") or config.get("torch_dtype")
        is_mixed = len(self._float_types()) > 1
        return named if is_mixed and named in ("bfloat16", "float16") else self.exact_dtype()

    def _float_types(self) -> set[str]:
        stored = set()
        for file in self.weight_files():
            with safe_open(file, "numpy") as tensors:
                names = tensors.keys()
                stored |= {tensors.get_slice(name).get_dtype() for name in names}
        return {dtype for dtype in stored if "F" in dtype}


def combine_digests(digests: list[str]) -> str:
    """Return a model's digest: that of its one weights file, or the SHA-256 of all of theirs."""
    if len(digests) == 1:
        return digests[0]
    return hashlib.sha256(bytes.fromhex("".join(digests))).hexdigest()
