"""Loads settings from a TOML file, SDCP_* variables and flags, in rising order of precedence."""

import logging
import os
import re
from collections.abc import Mapping
from difflib import get_close_matches
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

from pydantic_settings import BaseSettings, EnvSettingsSource, SettingsConfigDict, SettingsError

from sdcp.cluster.settings.config import Config
from sdcp.cluster.settings.layers import Layer, Place, build, check_part, setting_places
from sdcp.cluster.settings.settings_file import SettingsFile
from sdcp.errors import UserError
from sdcp.protocol.wire.identity import Role
from sdcp.runtime.tuning import Section

# The flags that are not named after their setting's last key.
_FLAGS = {
    "routers": "router",
    "caches": "cache",
    "triton.address": "triton",
    "api.name": "served-model-name",
    "api.keys_file": "api-keys",
    "api.tls.cert": "tls-cert",
    "api.tls.key": "tls-key",
    "local.drafts": "draft",
    "local.devices": "device",
    "local.draft_devices": "draft-device",
}
S = TypeVar("S", bound=Section)
log = logging.getLogger(__name__)


class _Variables(Config, BaseSettings):
    model_config = SettingsConfigDict(env_prefix="SDCP_", env_nested_delimiter="__")


def load_config(
    file: Path | None,
    flags: Mapping[str, Any] | None = None,
    role: Role = Role.OPERATOR,
    instance: str | None = None,
) -> Config:
    """`flags` is nested like the file, and one that is None was not given.

    `role` and `instance` pick a table, if the file describes a cluster.
    """
    layers, overrides = [], [_variables(), Layer(_given(flags or {}), _flag)]
    if file:
        settings = SettingsFile(file)
        layers = [settings.shared]
        if settings.has_instances or instance:
            _check_parts(settings, *overrides)
            layers = settings.layers(settings.pick(role, instance))
    elif instance:
        raise UserError("--instance names a table of the file in --config. Pass that too.")
    return build(Config, [*layers, *overrides])


def from_flags(kind: type[S], flags: Mapping[str, Any]) -> S:
    """For the flags of `sdcp model add`, which are one model's settings."""
    names = {"drafts": "draft", "devices": "device", "draft_devices": "draft-device"}
    names |= {"model_digest": "digest", "draft_digests": "draft-digest"}

    def spell(place: Place) -> str:
        return "--" + names.get(key := str(place[0]), key.replace("_", "-"))

    return build(kind, [Layer(_given(flags), spell)])


def instance_configs(file: SettingsFile) -> dict[str, Config]:
    """As the file has them: this process's variables say nothing of other machines."""
    _check_parts(file)
    return {name: build(Config, file.layers(name)) for name in file.roles}


def _check_parts(file: SettingsFile, *overrides: Layer) -> None:
    layers = file.shared, *map(file.own, file.roles), *overrides
    UserError.raise_together(file.check, *(partial(check_part, Config, one) for one in layers))


def _variables() -> Layer:
    _warn_of_misspelt_variables()
    try:
        return Layer(EnvSettingsSource(_Variables)(), _variable)
    except SettingsError as error:
        field = re.search(r'field "(\w+)"', str(error))
        name = _variable((field[1] if field else "*",))
        raise UserError(f'{name}: a list or a table must be JSON, such as ["a", "b"].') from error


@cache
def _warn_of_misspelt_variables() -> None:
    """No error, because Kubernetes sets variables with our prefix for each service."""
    known = ["__".join(place).upper() for place in setting_places(Config)] + ["HOME", "API_KEY"]
    for variable in os.environ:
        name = variable.removeprefix("SDCP_")
        ignored = name != variable and name.upper().partition("__")[0] not in known
        if ignored and (nearest := get_close_matches(name, known, n=1, cutoff=0.85)):
            log.warning("%s is not a setting. Did you mean SDCP_%s?", variable, nearest[0])


def _variable(place: Place) -> str:
    return "SDCP_" + "__".join(key for key in place if isinstance(key, str)).upper()


def _flag(place: Place) -> str:
    keys = [key for key in place if isinstance(key, str)]
    return "--" + _FLAGS.get(".".join(keys), keys[-1].replace("_", "-"))


def _given(flags: Mapping[str, Any]) -> dict[str, Any]:
    nested = {k: (_given(v) or None) if isinstance(v, Mapping) else v for k, v in flags.items()}
    return {name: value for name, value in nested.items() if value is not None}
