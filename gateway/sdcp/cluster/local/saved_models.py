"""Keeps the changes of `sdcp model add` and `sdcp model remove` from one run to the next.

The changes were made to the models that `sdcp up` was given, so those are saved with them. The
next `sdcp up` applies the changes again if it names the same models or none. If it names others,
it drops the changes. Either way, a hub name keeps the revision that it was first served at.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ValidationError

from sdcp.cluster.home import replace_file
from sdcp.cluster.models.download import absolute_source
from sdcp.cluster.settings.config import Config, Deployment, LocalModel, ModelOptions
from sdcp.errors import UserError


class SavedModels(BaseModel):
    version: Literal[1]
    given: list[LocalModel]
    """The models that the settings of `sdcp up` named."""
    changes: dict[str, LocalModel | None]
    """The model of each name that was added or moved, and None for each that was removed."""
    retiring: list[LocalModel]
    """The models that have lost their names, and may still have unfinished answers."""
    revisions: dict[str, str] = {}
    """The commit of each hub name that `sdcp up` has served."""
    pools_mb: dict[str, int] = {}
    """The size that each model's KV pool last had in the host's memory."""

    @classmethod
    def unchanged(cls, settings: Config) -> Self:
        given = [settings.local_models()[0], *settings.local.models]
        return cls(version=1, given=list(map(_for_any_folder, given)), changes={}, retiring=[])

    @classmethod
    def read(cls, file: Path) -> Self | None:
        try:
            return cls.model_validate_json(file.read_bytes())
        except FileNotFoundError:
            return None
        except ValidationError as error:
            raise UserError(
                f"{file} is damaged, or from a later release. Delete it to start without the "
                "changes that `sdcp model` made."
            ) from error

    def write(self, file: Path) -> None:
        # What a model leaves unset, it inherits from the cluster.
        replace_file(file, self.model_dump_json(indent=1, exclude_unset=True))

    @property
    def is_changed(self) -> bool:
        return bool(self.changes or self.retiring)

    @property
    def serving(self) -> list[LocalModel]:
        models = {model.served_name: model for model in self.given} | self.changes
        return [model for model in models.values() if model]

    def with_change(self, name: str, model: LocalModel | None) -> Self:
        return self.model_copy(update={"changes": self.changes | {name: model}})

    def with_given(self, given: Sequence[LocalModel]) -> Self:
        """Return the saved models under new settings of `sdcp up`, such as a new `--verifiers`.

        A setting that differs from the last run's overrides the changes of `sdcp model`.
        """
        saved = self.model_copy(update={"given": list(given)})
        before = {model.served_name: model for model in self.given}
        for new in given:
            old, serving = before[new.served_name], {own.served_name: own for own in saved.serving}
            differing = {name: value for name, value in new if value != getattr(old, name)}
            # Flags concern the first model, whose place another takes once it is removed.
            model = serving.get(new.served_name, saved.serving[0] if new is given[0] else None)
            if differing and model and model is not new:
                saved = saved.with_change(model.served_name, model.model_copy(update=differing))
        return saved


def recall(file: Path, settings: Config) -> tuple[SavedModels, str]:
    """Return the models that `sdcp up` should start, and a note if earlier changes affect them."""
    asked, saved = SavedModels.unchanged(settings), SavedModels.read(file)
    if saved:
        asked.revisions, asked.pools_mb = saved.revisions, saved.pools_mb
    if not (saved and saved.is_changed):
        return asked, ""
    given = asked.given
    if not ("target" in settings.local.model_fields_set or given[1:] or settings.api.name):
        spelt_out = settings.local.model_fields_set & {*Deployment.model_fields}
        spelt_out |= settings.api.model_fields_set & {*ModelOptions.model_fields}
        first, *others = saved.given
        given = [first.model_copy(update=given[0].model_dump(include=spelt_out)), *others]
    elif _targets(given) != _targets(saved.given):
        dropped = _describe(saved)
        return asked, dropped and f"The settings name other models, so this drops {dropped}."
    kept = _describe(saved)
    return saved.with_given(given), kept and f"From the last run, this keeps {kept}."


def settings_for(saved: SavedModels, settings: Config) -> Config:
    if not saved.is_changed:
        return settings
    machine = with_models(settings, saved.given).local
    return with_models(settings, list(map(machine.completed, saved.serving)))


def with_models(settings: Config, models: Sequence[LocalModel]) -> Config:
    first, *others = models
    own = first.model_dump(include={*Deployment.model_fields}) | {"models": others}
    local = settings.local.model_copy(update=own)
    api = settings.api.model_copy(update=first.options())
    return settings.model_copy(update={"local": local, "api": api})


def _for_any_folder(model: LocalModel) -> LocalModel:
    target, drafts = absolute_source(model.target), list(map(absolute_source, model.drafts))
    return model.model_copy(update={"name": model.served_name, "target": target, "drafts": drafts})


def _targets(models: Sequence[LocalModel]) -> dict[str, str]:
    return {model.served_name: model.target for model in models}


def _describe(saved: SavedModels) -> str:
    return " and ".join(
        f"the model {name} ({model.target})" if model else f"the removal of {name}"
        for name, model in saved.changes.items()
    )
