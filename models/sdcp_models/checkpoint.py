"""A model's files: where they are, and the digests that name them in a session contract."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from huggingface_hub import snapshot_download
from huggingface_hub.errors import HFValidationError, RepositoryNotFoundError
from safetensors import safe_open
from tokenizers import Tokenizer

from sdcp_models.errors import ModelError

_HUB_FILES = ["config.json", "tokenizer.json", "model*.safetensors", "model.safetensors.index.json"]


@dataclass(frozen=True, slots=True)
class Checkpoint:
    folder: Path

    @classmethod
    def locate(cls, model: str) -> Self:
        """Find a folder, or a hub name in the Hugging Face cache, downloading what it lacks."""
        folder = Path(model)
        if not folder.is_dir():
            try:
                folder = Path(snapshot_download(model, allow_patterns=_HUB_FILES))
            except (HFValidationError, RepositoryNotFoundError) as error:
                raise ModelError("it is neither a folder nor a hub name open to us") from error
        checkpoint = cls(folder)
        for file in (folder / "config.json", folder / "tokenizer.json", *checkpoint.weight_files()):
            if not file.is_file():
                raise ModelError(f"it has no {file.name}")
        return checkpoint

    def weight_files(self) -> list[Path]:
        """The files that transformers loads, in name order."""
        single = self.folder / "model.safetensors"
        index = self.folder / "model.safetensors.index.json"
        if single.is_file() or not index.is_file():
            return [single]
        names = set(json.loads(index.read_bytes())["weight_map"].values())
        return [self.folder / name for name in sorted(names)]

    def weights_digest(self) -> str:
        """The SHA-256 of the weights file or, for several, of their binary digests in order."""
        digests = [_sha256(file) for file in self.weight_files()]
        digest = digests[0] if len(digests) == 1 else hashlib.sha256(b"".join(digests)).digest()
        return digest.hex()

    def tokenizer_digest(self) -> str:
        return _sha256(self.folder / "tokenizer.json").hex()

    def config_digest(self) -> str:
        """The same weights give other KV under, say, another rotary base."""
        return _sha256(self.folder / "config.json").hex()

    def tokenizer_size(self) -> int:
        tokenizer = Tokenizer.from_file(str(self.folder / "tokenizer.json"))
        return int(tokenizer.get_vocab_size(with_added_tokens=True))

    def exact_dtype(self) -> str:
        """The narrowest torch type that holds every weight. config.json can be wrong about it."""
        stored = set()
        for file in self.weight_files():
            with safe_open(file, "numpy") as tensors:
                names = tensors.keys()
                stored |= {tensors.get_slice(name).get_dtype() for name in names}
        floats = {dtype for dtype in stored if "F" in dtype}
        if floats == {"BF16"}:
            return "bfloat16"
        return "float16" if floats == {"F16"} else "float32"


def _sha256(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
