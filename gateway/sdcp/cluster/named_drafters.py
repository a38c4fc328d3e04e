"""Works out which draft models a model of a deployment names."""

from collections.abc import Sequence
from pathlib import Path

from sdcp.cluster.repository import MANIFEST, TOKENIZER, Manifest
from sdcp.roles.drafter.lookup import LOOKUP_DIGEST


def named_drafters(source: str, of_settings: Sequence[str] = ()) -> list[bytes] | None:
    """Return the digests in its settings and its repository, or None if it has neither.

    Prompt lookup is always among them, since it has no weights that could be another model's.
    """
    digests, folder = list(of_settings), Path(source).expanduser().resolve()
    if folder.match(TOKENIZER) and (folder.parents[2] / MANIFEST).is_file():
        built = Manifest.read(folder.parents[2]).models
        digests += [built["draft"].model] if "draft" in built else []
    elif not digests:
        return None
    return sorted({LOOKUP_DIGEST, *map(bytes.fromhex, digests)})
