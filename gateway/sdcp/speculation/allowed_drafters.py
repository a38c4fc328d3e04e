"""The rule for which draft models may draft for each of a cluster's models.

A drafter reads the prompts that it drafts for, and its drafts show what it was trained on. So a
model uses only the draft models that it names, even while it is the only one: another model's
drafter may start before that model has a name. One that says nothing of drafters uses those that no
other names.
"""

from collections.abc import Iterable, Mapping
from hashlib import sha256

from sdcp.protocol.stored.catalogue import Catalogue

LOOKUP_DIGEST = sha256(b"sdcp prompt lookup").digest()
"""The digest under which prompt lookup, which has no weights, is named as a draft model."""


def allowed_drafters(
    of_settings: Mapping[str, list[bytes] | None], catalogue: Catalogue, seen: Iterable[bytes]
) -> dict[str, frozenset[bytes]]:
    """Map each model's name to its allowed drafters' digests, or return {} for no limits."""
    if list(of_settings.values()) in ([], [None]) and not catalogue.models:
        return {}
    named = {own.name: own.drafters for own in catalogue.models if own.drafters is not None}
    lists = {**dict.fromkeys(own.name for own in catalogue.models), **of_settings, **named}
    # Prompt lookup has no weights that could be one model's own.
    taken = {digest for digests in lists.values() for digest in digests or ()} - {LOOKUP_DIGEST}
    free = {*seen} - taken
    return {name: frozenset(free if own is None else own) for name, own in lists.items()}
