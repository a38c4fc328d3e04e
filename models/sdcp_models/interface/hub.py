"""Fetches a model's files from the Hugging Face hub.

Like transformers, we ask the hub for each file by name and do not rely on its listing, which
some mirrors do not serve. Files that the hub's cache already holds are not fetched again, so a
download that was interrupted is completed by the next.
"""

import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

from huggingface_hub import (
    constants,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    list_repo_files,
    try_to_load_from_cache,
)
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, RepositoryNotFoundError
from huggingface_hub.utils.tqdm import disable_progress_bars

from sdcp_models.errors import first_line
from sdcp_models.interface.adapter import BESIDE_FULL_WEIGHTS
from sdcp_models.interface.checkpoint import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CONFIG,
    INDEX,
    TOKENIZER,
    WEIGHTS,
    Checkpoint,
    CheckpointError,
    gguf_part_names,
    is_gguf_name,
)

_OPTIONAL_FILES = (
    ADAPTER_CONFIG,
    "added_tokens.json",
    "additional_chat_templates/tool_use.jinja",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
    "hf_quant_config.json",
    "preprocessor_config.json",
    "quantize_config.json",
    "special_tokens_map.json",
    "tokenizer_config.json",
    INDEX,
)


def download(name: str, weights: bool) -> Path:
    """The model's folder in the hub's cache, or its file for OWNER/REPOSITORY/FILE.gguf."""
    try:
        if is_gguf_name(name):
            return _fetch_gguf(name)
        if isinstance(config := try_to_load_from_cache(name, CONFIG), str):
            cached = Checkpoint(name, Path(config).parent)
            if not cached.missing_files(weights) and not _hub_answers(name):
                return cached.folder
        return _fetch_files(name, weights)
    except CheckpointError:
        raise
    except (HFValidationError, RepositoryNotFoundError) as error:
        raise CheckpointError(
            "it is neither a folder nor a hub name open to us. Check the name; a gated model "
            "also needs HF_TOKEN"
        ) from error
    except Exception as error:  # The hub's client lets the errors of each of its transports out.
        reason = first_line(error.__cause__ or error)
        raise CheckpointError(f"its download failed: {reason}") from error


def published_digest(file: Path) -> str:
    """The SHA-256 of a file that a snapshot in the hub's cache lacks, without downloading it."""
    place = re.search(r"/models--([^/]+)/snapshots/([^/]+)/(.+)", str(file))
    if not place:
        raise CheckpointError(f"it has no {file.name}")
    url = hf_hub_url(place[1].replace("--", "/"), place[3], revision=place[2])
    try:
        etag = get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT).etag
    except Exception as error:  # The hub's client lets the errors of each of its transports out.
        raise CheckpointError(f"the hub does not answer ({first_line(error)})") from error
    # The ETag of a large file is its SHA-256, and that of a small one is git's SHA-1.
    if not (etag and re.fullmatch(r"[0-9a-f]{64}", etag)):
        raise CheckpointError(f"the hub gives no SHA-256 of its {file.name}")
    return etag


def _hub_answers(name: str, file: str = CONFIG) -> bool:
    """Ask once. Without a network, a download would retry each optional file for half a minute."""
    with suppress(Exception):
        get_hf_file_metadata(hf_hub_url(name, file), timeout=constants.HF_HUB_ETAG_TIMEOUT)
        return True
    return False


def _fetch_gguf(name: str) -> Path:
    if not (found := re.fullmatch(r"(\w[\w.-]*/[\w.-]+)/(.+)", name)):
        raise CheckpointError("there is no such file. On the hub, name it OWNER/REPOSITORY/FILE")
    files = [Path(hf_hub_download(found[1], part)) for part in gguf_part_names(found[2])]
    return files[0]


def _refuse_gguf_repository(name: str) -> None:
    """Such a repository has a file for each quantisation, and only the user can choose."""
    files = []
    with suppress(Exception):  # Some mirrors serve no listing.
        files = sorted({gguf_part_names(f)[0] for f in list_repo_files(name) if is_gguf_name(f)})
    if files:
        choices = ", ".join(files[:20])
        raise CheckpointError(f"name one of its files, as in {name}/{files[0]}. It has {choices}")


def _fetch_files(name: str, weights: bool) -> Path:
    try:
        return _fetch_by_name(name, weights)
    except OSError:
        if folder := _fetch_adapter(name):
            return folder
        _refuse_gguf_repository(name)
        raise


def _fetch_adapter(name: str) -> Path | None:
    """A LoRA adapter's repository has no weights of the base, and often no config.json."""
    try:
        with disable_progress_bars():
            folder = Path(hf_hub_download(name, ADAPTER_CONFIG)).parent
    except OSError:
        return None
    if _hub_answers(name, ADAPTER_CONFIG):
        _fetch_optional(name, folder, [*_OPTIONAL_FILES, TOKENIZER])
        hf_hub_download(name, ADAPTER_WEIGHTS)
    return folder


def _fetch_by_name(name: str, weights: bool) -> Path:
    with disable_progress_bars():
        folder = Path(hf_hub_download(name, CONFIG)).parent
        # These go before the tokenizer, so that the cache does not look complete without them.
        _fetch_optional(name, folder, _OPTIONAL_FILES)
        if (folder / ADAPTER_CONFIG).exists():
            # Whether full weights lie beside the adapter decides what it means.
            if _hub_answers(name, WEIGHTS):
                raise CheckpointError(BESIDE_FULL_WEIGHTS)
            _fetch_optional(name, folder, [TOKENIZER, ADAPTER_WEIGHTS])
            return folder
        if not (folder / TOKENIZER).exists():
            hf_hub_download(name, TOKENIZER)
    for file in Checkpoint(name, folder).missing_files(weights):
        if Path(hf_hub_download(name, file)) != folder / file:
            raise CheckpointError("its download failed: the model changed on the hub meanwhile")
    return folder


def _fetch_optional(name: str, folder: Path, files: Sequence[str]) -> None:
    absent = [file for file in files if not (folder / file).exists()]
    with disable_progress_bars(), ThreadPoolExecutor(len(files)) as threads:
        list(threads.map(partial(_download_if_present, name), absent))


def _download_if_present(name: str, file: str) -> None:
    try:
        hf_hub_download(name, file)
    except OSError as error:
        # A mirror's refusal lacks the hub's error code, and the client wraps it in another error.
        refusal = error if isinstance(error, HfHubHTTPError) else error.__cause__
        status = refusal.response.status_code if isinstance(refusal, HfHubHTTPError) else None
        if status not in (403, 404):
            raise
