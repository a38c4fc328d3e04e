"""Loads settings from a TOML file, SDCP_* variables and flags, in rising order of precedence."""

import logging
import os
import re
from collections.abc import Mapping
from difflib import get_close_matches
from functools import cache, partial, reduce
from pathlib import Path
from typing import Any, TypeVar

from pydantic_settings import BaseSettings, EnvSettingsSource, SettingsConfigDict, SettingsError

from sdcp.cluster.settings.config import Config
from sdcp.cluster.settings.layers import Layer, Place, build, check_part, setting_places
from sdcp.cluster.settings.settings_file import SettingsFile
from sdcp.errors import UserError
from sdcp.protocol.wire.identifiers import Role
from sdcp.runtime.tuning import Section

# The flags that are not named after their setting's last key.
_FLAGS = {
    "routers": "router",
    "caches": "cache",
    "triton.address": "triton",
    "api.name": "served-model-name",
    "api.keys_file": "api-keys",
    "api.model_digest": "digest",
    "api.draft_digests": "draft-digest",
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
    """Merge the file, the variables and `flags`, whose keys are settings such as "api.port".

    If the file describes a cluster, `role` and `instance` pick one of its tables.
    """
    layers, overrides = [], [_variables(), Layer(_nested(flags or {}), flag_for)]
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
    """Build one table of settings from flags alone, reading "api.port" as its key `port`."""
    places = {setting.rpartition(".")[2]: tuple(setting.split(".")) for setting in flags}
    values = dict(zip(places, flags.values(), strict=True))
    return build(kind, [Layer(values, lambda place: flag_for(places[str(place[0])]))])


def flag_for(place: Place) -> str:
    keys = [key for key in place if isinstance(key, str)]
    return "--" + _FLAGS.get(".".join(keys), keys[-1].replace("_", "-"))


def instance_configs(file: SettingsFile) -> dict[str, Config]:
    """Return each instance's settings from the file alone, ignoring this process's variables."""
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
    """Only warn of unknown SDCP_* variables, since Kubernetes sets some for each service."""
    known = ["__".join(place).upper() for place in setting_places(Config)] + ["HOME", "API_KEY"]
    for variable in os.environ:
        name = variable.removeprefix("SDCP_")
        ignored = name != variable and name.upper().partition("__")[0] not in known
        if ignored and (nearest := get_close_matches(name, known, n=1, cutoff=0.85)):
            log.warning("%s is not a setting. Did you mean SDCP_%s?", variable, nearest[0])


def _variable(place: Place) -> str:
    return "SDCP_" + "__".join(key for key in place if isinstance(key, str)).upper()


def _nested(flags: Mapping[str, Any]) -> dict[str, Any]:
    tables: dict[str, Any] = {}
    for setting, value in flags.items():
        *parents, key = setting.split(".")
        reduce(lambda table, name: table.setdefault(name, {}), parents, tables)[key] = value
    return tables
