"""Fetches a model's files from the Hugging Face hub.

Like transformers, we ask the hub for each file by name and do not rely on its listing, which
some mirrors do not serve. Files that the hub's cache already holds are not fetched again, so a
download that was interrupted is completed by the next.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar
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

from sdcp_models.checkpoints.adapter import BESIDE_FULL_WEIGHTS
from sdcp_models.checkpoints.checkpoint import (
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
from sdcp_models.errors import first_line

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
_IN_SNAPSHOT = re.compile(r"/models--([^/]+)/snapshots/([^/]+)/?(.*)")
# A context variable also reaches the models that no setting names, such as an adapter's base.
_keeping: ContextVar[tuple[Mapping[str, str], dict[str, str]]] = ContextVar("keeping")


@contextmanager
def keeping(revisions: Mapping[str, str]) -> Iterator[dict[str, str]]:
    """Pin hub names to the commits in `revisions` within the block. Other names get the latest.

    The dictionary that is yielded receives the commit of each name that the block uses.
    """
    used: dict[str, str] = {}
    token = _keeping.set((revisions, used))
    try:
        yield used
    finally:
        _keeping.reset(token)


def cached_revisions() -> dict[str, str]:
    """Map each hub repository whose weights are cached as its `main` to that commit."""
    found = {}
    for reference in Path(constants.HF_HUB_CACHE).glob("models--*/refs/main"):
        snapshot = reference.parents[1] / "snapshots" / reference.read_text("ascii")
        has_weights = any(file.suffix in (".safetensors", ".gguf") for file in snapshot.rglob("*"))
        if has_weights and (place := _IN_SNAPSHOT.search(str(snapshot))):
            found[place[1].replace("--", "/")] = place[2]
    return found


def download(name: str, weights: bool) -> Path:
    """Return the model's folder in the hub's cache, or its file for OWNER/REPOSITORY/FILE.gguf."""
    revisions, used = _keeping.get(({}, {}))
    revision = revisions.get(name) or revisions.get("/".join(name.split("/")[:2]))
    try:
        path = _fetch(name, revision, weights)
    except Exception as error:  # The hub's client lets the errors of each of its transports out.
        kept = f" (at the kept revision {revision})" if revision else ""
        raise CheckpointError(_reason(error) + kept) from error
    if place := _IN_SNAPSHOT.search(str(path)):
        used[name] = place[2]
    return path


def _reason(error: Exception) -> str:
    if isinstance(error, CheckpointError):
        return str(error)
    if isinstance(error, HFValidationError | RepositoryNotFoundError):
        return (
            "it is neither a folder nor a hub name open to us. Check the name; a gated model "
            "also needs HF_TOKEN"
        )
    return f"its download failed: {first_line(error.__cause__ or error)}"


def published_digest(file: Path) -> str:
    """Ask the hub for the SHA-256 of a file that a cached snapshot lacks, downloading nothing."""
    place = _IN_SNAPSHOT.search(str(file))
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


def _hub_answers(name: str, revision: str | None, file: str = CONFIG) -> bool:
    """Ask the hub for a file once. Offline, a download would retry each file for half a minute."""
    with suppress(Exception):
        url = hf_hub_url(name, file, revision=revision)
        get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        return True
    return False


def _fetch_gguf(name: str, revision: str | None) -> Path:
    if not (found := re.fullmatch(r"(\w[\w.-]*/[\w.-]+)/(.+)", name)):
        raise CheckpointError("there is no such file. On the hub, name it OWNER/REPOSITORY/FILE")
    parts = gguf_part_names(found[2])
    files = [Path(hf_hub_download(found[1], part, revision=revision)) for part in parts]
    return files[0]


def _refuse_gguf_repository(name: str) -> None:
    """Raise if the repository holds GGUF files, since only the user can choose a quantisation."""
    files = []
    with suppress(Exception):  # Some mirrors serve no listing.
        files = sorted({gguf_part_names(f)[0] for f in list_repo_files(name) if is_gguf_name(f)})
    if files:
        choices = ", ".join(files[:20])
        raise CheckpointError(f"name one of its files, as in {name}/{files[0]}. It has {choices}")


def _fetch(name: str, revision: str | None, weights: bool) -> Path:
    if is_gguf_name(name):
        return _fetch_gguf(name, revision)
    if isinstance(config := try_to_load_from_cache(name, CONFIG, revision=revision), str):
        cached = Checkpoint(name, Path(config).parent)
        if not cached.missing_files(weights) and (revision or not _hub_answers(name, None)):
            return cached.folder
    try:
        return _fetch_by_name(name, revision, weights)
    except OSError:
        if folder := _fetch_adapter(name, revision):
            return folder
        _refuse_gguf_repository(name)
        raise


def _fetch_adapter(name: str, revision: str | None) -> Path | None:
    """Download a repository that has a LoRA adapter and no config.json, if this is one."""
    try:
        with disable_progress_bars():
            folder = Path(hf_hub_download(name, ADAPTER_CONFIG, revision=revision)).parent
    except OSError:
        return None
    if _hub_answers(name, revision, ADAPTER_CONFIG):
        _fetch_optional(name, revision, folder, [*_OPTIONAL_FILES, TOKENIZER])
        hf_hub_download(name, ADAPTER_WEIGHTS, revision=revision)
    return folder


def _fetch_by_name(name: str, revision: str | None, weights: bool) -> Path:
    with disable_progress_bars():
        folder = Path(hf_hub_download(name, CONFIG, revision=revision)).parent
        # The optional files go first, so that the cache never looks complete without them.
        _fetch_optional(name, revision, folder, _OPTIONAL_FILES)
        if (folder / ADAPTER_CONFIG).exists():
            # Whether full weights lie beside the adapter decides what it means.
            if _hub_answers(name, revision, WEIGHTS):
                raise CheckpointError(BESIDE_FULL_WEIGHTS)
            _fetch_optional(name, revision, folder, [TOKENIZER, ADAPTER_WEIGHTS])
            return folder
        if TOKENIZER in Checkpoint(name, folder).missing_files(weights=False):
            hf_hub_download(name, TOKENIZER, revision=revision)
    for file in Checkpoint(name, folder).missing_files(weights):
        if Path(hf_hub_download(name, file, revision=revision)) != folder / file:
            raise CheckpointError("its download failed: the model changed on the hub meanwhile")
    return folder


def _fetch_optional(name: str, revision: str | None, folder: Path, files: Sequence[str]) -> None:
    absent = [file for file in files if not (folder / file).exists()]
    with disable_progress_bars(), ThreadPoolExecutor(len(files)) as threads:
        list(threads.map(partial(_download_if_present, name, revision), absent))


def _download_if_present(name: str, revision: str | None, file: str) -> None:
    try:
        hf_hub_download(name, file, revision=revision)
    except OSError as error:
        # A mirror's refusal lacks the hub's error code, and the client wraps it in another error.
        refusal = error if isinstance(error, HfHubHTTPError) else error.__cause__
        status = refusal.response.status_code if isinstance(refusal, HfHubHTTPError) else None
        if status not in (403, 404):
            raise
