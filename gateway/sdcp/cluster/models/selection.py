"""Chooses and checks the target and the draft models of a deployment."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Generic, Self, TypeVar

from sdcp.cluster.models.auto_draft import NoSibling, small_sibling
from sdcp.cluster.models.download import fetch, using, with_weights
from sdcp.cluster.models.servers import heads_among, model_servers, target_device, target_engine
from sdcp.cluster.settings.config import AUTO, LOOKUP, Deployment, LocalModel
from sdcp.errors import UserError
from sdcp_models.checkpoints.checkpoint import Checkpoint, is_gguf_name
from sdcp_models.checkpoints.engines import EngineName, check_settings, engine_for_gguf
from sdcp_models.checkpoints.heads import MTP, has_mtp

D = TypeVar("D", bound=Deployment)


@dataclass(frozen=True, slots=True)
class Models(Generic[D]):
    local: D
    """The deployment's settings, with the chosen drafter in place of `auto`."""
    checkpoints: dict[str, Checkpoint]
    """The target's and the draft models' files, keyed by their names in the settings."""
    notes: list[str]
    """Notes for the user about the choice of drafters."""

    def with_weights(self) -> Self:
        whole = {name: with_weights(checkpoint) for name, checkpoint in self.checkpoints.items()}
        return replace(self, checkpoints=whole)

    def pinned(self) -> D:
        """Return the settings with hub names replaced by local folders, to avoid hub calls."""
        local = self.local
        folders = {name: str(checkpoint.folder) for name, checkpoint in self.checkpoints.items()}
        drafts = [folders.get(name, name) for name in local.drafts]
        name = {"name": local.served_name} if isinstance(local, LocalModel) else {}
        return local.model_copy(update={"target": folders[local.target], "drafts": drafts} | name)


def check_models(local: D) -> Models[D]:
    """Refuse what the models' small files show to be wrong, before any weights are downloaded.

    A GGUF file is downloaded whole, since its tokenizer is inside it.
    """
    if is_gguf_name(local.target):
        with using(local.target):
            check_settings(engine_for_gguf(local.engine), local.precision, local.engine_args)
    for device in local.devices:
        target_device(device, local.precision)
    # The target goes first, or the default drafter would be blamed for a bad one.
    target_engine(local, target := fetch(local.target, weights=False))
    models = Models(local, {target.name: target}, [])
    # A head needs no drafter, so on vLLM it counts even with --drafters 0.
    wanted = local.drafts if local.engine == EngineName.VLLM else local.drafter_models()
    names = [name for name in dict.fromkeys(wanted) if name not in (AUTO, LOOKUP, MTP)]
    UserError.raise_together(*(partial(_add_drafter, models, name, target) for name in names))
    if AUTO in local.drafter_models():
        models = _choose_drafter(models, target)
    model_servers(models.local, models.checkpoints)
    return models


def _choose_drafter(models: Models[D], target: Checkpoint) -> Models[D]:
    try:
        with using(target.name):
            uses_mtp = models.local.engine == EngineName.VLLM and has_mtp(target)
        # A head that the user has named takes the place of the target's own.
        uses_mtp = uses_mtp and not heads_among(models.local, models.checkpoints).keys() - {MTP}
        sibling = None if uses_mtp else small_sibling(target)
    except NoSibling as reason:
        chosen = LOOKUP
        note = (
            f"Drafting from the suffix index and the prompt, since {reason}. "
            "`sdcp draft try` measures any model as a drafter."
        )
    else:
        chosen, note = MTP, "Drafting with the target's own MTP head."
        if sibling:
            chosen, models.checkpoints[sibling.name] = sibling.name, sibling
            note = f"Drafting with {chosen}, a small model of the target's family."
    drafts = [chosen if name == AUTO else name for name in models.local.drafts]
    return Models(
        models.local.model_copy(update={"drafts": drafts}),
        models.checkpoints,
        [note, *models.notes],
    )


def _add_drafter(models: Models[D], name: str, target: Checkpoint) -> None:
    if name not in models.checkpoints:
        models.checkpoints[name] = fetch(name, weights=False)
    with using(name):
        draft = models.checkpoints[name]
        if not (draft.head_method() or draft.shares_vocabulary(target)):
            models.notes.append(f"{name} has another vocabulary, so it drafts through text.")
