"""A model's files: where they are, and the digests that name them in a session contract.

A model is a folder, or a name on the Hugging Face hub. Like transformers, we ask the hub for each
file by name and never for its listing, which some mirrors do not serve. Files that the hub's cache
already holds are not fetched again, so a download that was interrupted is completed by the next.
"""

import hashlib
import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from huggingface_hub import (
    constants,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    try_to_load_from_cache,
)
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, RepositoryNotFoundError
from huggingface_hub.utils.tqdm import disable_progress_bars
from safetensors import safe_open
from tokenizers import Tokenizer

_CONFIG = "config.json"
_TOKENIZER = "tokenizer.json"
_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_OPTIONAL_FILES = (
    "added_tokens.json",
    "chat_template.jinja",
    "generation_config.json",
    "special_tokens_map.json",
    "tokenizer_config.json",
    _INDEX,
)


class CheckpointError(Exception):
    """Why a model's files cannot be used. The message is a clause to follow the model's name."""


@dataclass(frozen=True, slots=True)
class Checkpoint:
    name: str
    folder: Path

    @classmethod
    def locate(cls, name: str, weights: bool = True) -> Self:
        """Find a folder, or a hub name in the Hugging Face cache, downloading what it lacks."""
        folder = Path(name).expanduser()
        checkpoint = cls(name, (folder if folder.is_dir() else _from_hub(name, weights)).resolve())
        if missing := checkpoint.missing_files(weights):
            raise CheckpointError(f"it has no {missing[0]}")
        return checkpoint

    def missing_files(self, weights: bool) -> list[str]:
        needed = [_CONFIG, _TOKENIZER, *(self._weight_names() if weights else [])]
        present = {file.name for file in self.folder.iterdir() if file.is_file()}
        return [name for name in needed if name not in present]

    def text_files(self) -> list[Path]:
        """Its configuration, tokenizer and chat template."""
        return sorted([*self.folder.glob("*.json"), *self.folder.glob("*.jinja")])

    def weight_files(self) -> list[Path]:
        """The files that transformers loads, in name order."""
        return [self.folder / name for name in self._weight_names()]

    def _weight_names(self) -> list[str]:
        index = self.folder / _INDEX
        if (self.folder / _WEIGHTS).is_file() or not index.is_file():
            return [_WEIGHTS]
        try:
            return sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise CheckpointError(f"its {_INDEX} is damaged ({error!r})") from error

    def weight_bytes(self) -> int:
        """The size of the weights that are on this machine, which is 0 before their download."""
        return sum(file.stat().st_size for file in self.folder.glob("*.safetensors"))

    def weights_digest(self) -> str:
        return combine_digests([file_digest(file) for file in self.weight_files()])

    def tokenizer_digest(self) -> str:
        return file_digest(self.folder / _TOKENIZER)

    def config_digest(self) -> str:
        """The same weights give other KV under, say, another rotary base."""
        return file_digest(self.folder / _CONFIG)

    def tokenizer_size(self) -> int:
        tokenizer = Tokenizer.from_file(str(self.folder / _TOKENIZER))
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


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def combine_digests(digests: list[str]) -> str:
    """A model's digest is that of its one weights file, or the SHA-256 of its files' digests."""
    if len(digests) == 1:
        return digests[0]
    return hashlib.sha256(bytes.fromhex("".join(digests))).hexdigest()


def _from_hub(name: str, weights: bool) -> Path:
    try:
        if isinstance(config := try_to_load_from_cache(name, _CONFIG), str):
            cached = Checkpoint(name, Path(config).parent)
            if not cached.missing_files(weights) and not _hub_answers(name):
                return cached.folder
        return _download(name, weights)
    except CheckpointError:
        raise
    except (HFValidationError, RepositoryNotFoundError) as error:
        raise CheckpointError(
            "it is neither a folder nor a hub name open to us. Check the name; a gated model "
            "also needs HF_TOKEN"
        ) from error
    except Exception as error:  # The hub's client lets the errors of each of its transports out.
        cause = error.__cause__ or error
        reason = (str(cause).strip() or repr(cause)).splitlines()[0].rstrip(".")
        raise CheckpointError(f"its download failed: {reason}") from error


def _hub_answers(name: str) -> bool:
    """Ask once. Without a network, a download would retry each optional file for half a minute."""
    with suppress(Exception):
        get_hf_file_metadata(hf_hub_url(name, _CONFIG), timeout=constants.HF_HUB_ETAG_TIMEOUT)
        return True
    return False


def _download(name: str, weights: bool) -> Path:
    with disable_progress_bars():
        folder = Path(hf_hub_download(name, _CONFIG)).parent
        # These go before the tokenizer, so that the cache does not look complete without them.
        for file in _OPTIONAL_FILES:
            _download_if_present(name, file)
        hf_hub_download(name, _TOKENIZER)
    for file in Checkpoint(name, folder).missing_files(weights):
        if Path(hf_hub_download(name, file)) != folder / file:
            raise CheckpointError("its download failed: the model changed on the hub meanwhile")
    return folder


def _download_if_present(name: str, file: str) -> None:
    try:
        hf_hub_download(name, file)
    except OSError as error:
        # A mirror's refusal lacks the hub's error code, and the client wraps it in another error.
        refusal = error if isinstance(error, HfHubHTTPError) else error.__cause__
        status = refusal.response.status_code if isinstance(refusal, HfHubHTTPError) else None
        if status not in (403, 404):
            raise
