"""A model's files on this machine, from a folder or the Hugging Face hub."""

from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

from huggingface_hub import snapshot_download

from sdcp.errors import UserError

_TEXT_FILES = ["*.json", "*.jinja"]
_WEIGHT_FILES = ["model*.safetensors"]


@dataclass(frozen=True, slots=True)
class Checkpoint:
    name: str
    folder: Path

    @property
    def weight_bytes(self) -> int:
        return sum(file.stat().st_size for file in self.folder.glob("*.safetensors"))

    @property
    def tokenizer_digest(self) -> bytes:
        return sha256((self.folder / "tokenizer.json").read_bytes()).digest()


def fetch(name: str, weights: bool) -> Checkpoint:
    """Download what is missing, with progress bars."""
    folder = Path(name).expanduser()
    if not folder.is_dir():
        patterns = _TEXT_FILES + _WEIGHT_FILES if weights else _TEXT_FILES
        try:
            folder = Path(snapshot_download(name, allow_patterns=patterns))
        except (OSError, ValueError) as error:
            reason = str(error).strip().splitlines()[0]
            raise UserError(
                f"{name!r} is neither a folder nor a model that could be downloaded ({reason}). "
                "Check the name; a gated model also needs HF_TOKEN."
            ) from error
    checkpoint = Checkpoint(name, folder.resolve())
    for file in ("config.json", "tokenizer.json"):
        if not (folder / file).is_file():
            raise UserError(f"{name} has no {file}. Use a model saved by transformers.")
    if weights and not checkpoint.weight_bytes:
        raise UserError(f"{name} has no .safetensors weights. Use a model that has them.")
    return checkpoint
