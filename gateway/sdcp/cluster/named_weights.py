"""Works out which weights a front end's settings name."""

from contextlib import suppress

from sdcp.cluster.config import ApiModel
from sdcp.cluster.repository import MANIFEST, TOKENIZER, Manifest
from sdcp_models.interface.checkpoint import Checkpoint, CheckpointError


def named_digest(api: ApiModel, checkpoint: Checkpoint, is_alone: bool = True) -> bytes | None:
    """The model digest, or None if `api.model` gives a tokenizer and says nothing of weights.

    Beside other models, one cannot learn its weights from the verifiers. The weights in its folder
    are then taken to be its own, even if it has a name.
    """
    if api.model_digest:
        return bytes.fromhex(api.model_digest)
    folder = checkpoint.folder
    if folder.match(TOKENIZER) and (folder.parents[2] / MANIFEST).is_file():
        return bytes.fromhex(Manifest.read(folder.parents[2]).models["target"].model)
    if api.name and is_alone:
        # Clients never see `api.model` then, so it may be a base model that lends its tokenizer.
        return None
    with suppress(CheckpointError):  # A damaged index names no weights.
        if not checkpoint.missing_files(weights=True):
            return bytes.fromhex(checkpoint.weights_digest())
    return None
