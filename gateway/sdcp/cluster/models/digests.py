"""Works out the digests of the target and the draft models that a model's name stands for."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from sdcp.cluster.models.download import using
from sdcp.cluster.models.repository import drafters_of_tokenizer, model_of_tokenizer
from sdcp.cluster.settings.config import ApiModel
from sdcp.errors import UserError
from sdcp.protocol.rules.model_matching import Wanted
from sdcp.speculation.allowed_drafters import LOOKUP_DIGEST
from sdcp_models.checkpoints.checkpoint import Checkpoint, CheckpointError
from sdcp_models.checkpoints.configuration import configuration_digest
from sdcp_models.checkpoints.hub import published_digest


def named_model(api: ApiModel, checkpoint: Checkpoint, setting: str = "api.model_digest") -> Wanted:
    """Work out which weights `api.model` stands for. An error tells the user to set `setting`."""
    built = model_of_tokenizer(checkpoint.folder)
    given = api.model_digest and api.model_digest.lower()
    if built and given in (None, built.model):
        wanted = with_configuration(bytes.fromhex(built.model), checkpoint)
        return replace(wanted, arithmetic=built.arithmetic)
    try:
        digest = given or _weights_digest(checkpoint)
    except CheckpointError as error:
        raise UserError(
            f"{api.model} does not show which weights it stands for, since {error}. Set {setting} "
            "to the digest that `sdcp repo build` printed, or to an identity in "
            "`sdcp model list --json`."
        ) from error
    return with_configuration(bytes.fromhex(digest), checkpoint)


def with_configuration(digest: bytes, checkpoint: Checkpoint) -> Wanted:
    """Pair a digest of weights, or of an identity, with the checkpoint's configuration."""
    with using(checkpoint.name):
        return Wanted(digest, [bytes.fromhex(configuration_digest(checkpoint))])


def _weights_digest(checkpoint: Checkpoint) -> str:
    if checkpoint.missing_files(weights=True):
        return checkpoint.weights_digest(published_digest)
    return checkpoint.weights_digest()


def named_drafters(source: str, of_settings: Sequence[str] = ()) -> list[bytes] | None:
    """Return the drafters' digests in a model's settings and repository, or None if it has neither.

    Prompt lookup is always among them, since it has no weights that could be another model's.
    """
    built = drafters_of_tokenizer(Path(source).expanduser().resolve())
    if built is None and not of_settings:
        return None
    digests = [*of_settings, *(built or ())]
    return sorted({LOOKUP_DIGEST, *map(bytes.fromhex, digests)})
