"""Works out which draft models a model of a deployment names."""

from collections.abc import Sequence
from pathlib import Path

from sdcp.cluster.models.repository import drafters_of_tokenizer
from sdcp.speculation.allowed_drafters import LOOKUP_DIGEST


def named_drafters(source: str, of_settings: Sequence[str] = ()) -> list[bytes] | None:
    """Return the digests in its settings and its repository, or None if it has neither.

    Prompt lookup is always among them, since it has no weights that could be another model's.
    """
    built = drafters_of_tokenizer(Path(source).expanduser().resolve())
    if built is None and not of_settings:
        return None
    digests = [*of_settings, *(built or ())]
    return sorted({LOOKUP_DIGEST, *map(bytes.fromhex, digests)})
