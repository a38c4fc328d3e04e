"""A model's files on this machine, from a folder or the Hugging Face hub."""

import json
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.utils.tqdm import disable_progress_bars

from sdcp.cluster.config import LOOKUP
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

    def text_files(self) -> list[Path]:
        """Its configuration, tokenizer and chat template."""
        return sorted(file for pattern in _TEXT_FILES for file in self.folder.glob(pattern))

    def weight_files(self) -> list[Path]:
        """Those that the model's digest covers, in its order."""
        names, index = ["model.safetensors"], self.folder / "model.safetensors.index.json"
        if index.is_file() and not (self.folder / names[0]).is_file():
            try:
                names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
            except (ValueError, LookupError, TypeError, AttributeError) as error:
                raise UserError(f"{index} is damaged ({error!r}). Save the model again.") from error
        present = {file.name for file in self.folder.iterdir() if file.is_file()}
        if missing := [name for name in names if name not in present]:
            raise UserError(f"{self.name} has no {missing[0]}. Use a model saved by transformers.")
        return [self.folder / name for name in names]


def check_tokenizers(target: str, drafts: Sequence[str]) -> dict[str, Checkpoint]:
    """The models by name. No weights are downloaded."""
    names = dict.fromkeys([target, *(name for name in drafts if name != LOOKUP)])
    checkpoints = {name: fetch(name, weights=False) for name in names}
    for name, checkpoint in checkpoints.items():
        if checkpoint.tokenizer_digest != checkpoints[target].tokenizer_digest:
            raise UserError(
                f"{name} and {target} have different tokenizers. Pass --draft with a "
                "smaller model of the target's family, or --draft lookup."
            )
    return checkpoints


def fetch(name: str, weights: bool) -> Checkpoint:
    """Download what is missing, with progress bars for the weights."""
    folder = Path(name).expanduser()
    if not folder.is_dir():
        patterns = _TEXT_FILES + _WEIGHT_FILES if weights else _TEXT_FILES
        try:
            with nullcontext() if weights else disable_progress_bars():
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
