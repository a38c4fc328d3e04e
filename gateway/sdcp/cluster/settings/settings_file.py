"""A TOML file of settings: one gateway's, or with `[instances.NAME]` tables a whole cluster's."""

import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sdcp.cluster.settings.layers import Layer, dotted, suggest
from sdcp.errors import UserError
from sdcp.protocol.wire.identifiers import Role

# Only the listed roles inherit each table, so other machines need not hold its TLS keys.
_USERS = {
    "etcd": (Role.ROUTER, Role.VERIFIER, Role.OPERATOR),
    "triton": (Role.VERIFIER, Role.DRAFTER),
    "store": (Role.CACHE,),
}


class SettingsFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._shared = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        except (OSError, ValueError) as error:
            raise UserError(f"Cannot read {path} as UTF-8 TOML: {error}") from error
        self._tables: dict[str, dict[str, Any]] = self._shared.pop("instances", {})
        self.roles: dict[str, Role] = {}
        self._faults: list[str] = []
        if not isinstance(self._tables, dict):
            self._note("instances", "expected tables like [instances.router-1].")
            self.check()
        for name in self._tables:
            self._take_role(name)
        self._check_uris()

    def check(self) -> None:
        """Raise for faults in instances' roles and URIs. Call this before `layers` or `pick`."""
        if self._faults:
            raise UserError("\n".join(self._faults))

    @property
    def has_instances(self) -> bool:
        return bool(self._tables)

    @property
    def shared(self) -> Layer:
        return self._layer(self._shared)

    def own(self, name: str) -> Layer:
        return self._layer(self._tables[name], "instances", name)

    def layers(self, name: str) -> list[Layer]:
        role, own = self.roles[name], self._tables[name]
        inherited = {k: v for k, v in self._shared.items() if role in _USERS.get(k, Role)}
        if role == Role.DRAFTER and "lookup_tokenizer" in own:
            inherited.pop("triton", None)
        if location := inherited.get("store", {}).get("location"):
            # A cache deletes what it finds at its location to keep its budget.
            own_place = {"location": f"{location.rstrip('/')}/{name}"}
            shared = {} if "location" in own.get("store", {}) else {"answers": location}
            inherited["store"] = shared | inherited["store"] | own_place
        derived = {
            f"{kind}s": [self._tables[other]["uri"] for other in self._named(kind)]
            for kind in (Role.ROUTER, Role.CACHE)
        }
        # These empty tables make a missing key an error of the instance's own table.
        tables: dict[str, Any] = {k: {} for k, v in inherited.items() if isinstance(v, dict)}
        return [self._layer(derived | inherited), self._layer(tables | own, "instances", name)]

    def pick(self, role: Role, name: str | None) -> str:
        names = self._named(role)
        if not names:
            raise UserError(f'{self.path} has no [instances.NAME] table with role = "{role}".')
        if name is None and len(names) > 1 and role != Role.OPERATOR:
            raise UserError(f"Say which {role} this is with --instance: {', '.join(names)}.")
        if name is not None and name not in names:
            raise UserError(f"--instance: {self.path} has no {role} {name}. {suggest(name, names)}")
        return name or names[0]

    def _named(self, role: Role) -> list[str]:
        return [name for name, other in self.roles.items() if other == role]

    def _take_role(self, name: str) -> None:
        table, place = self._tables[name], f"instances.{name}"
        if not isinstance(table, dict) or not re.fullmatch(r"[A-Za-z0-9_-]+", name):
            self._note(place, "expected a table whose name has letters, digits, - and _.")
        elif (role := table.pop("role", None)) in tuple(Role):
            self.roles[name] = Role(role)
        else:
            wrong = "this is needed" if role is None else f"{role!r} is not a role"
            self._note(f"{place}.role", f"{wrong}. {suggest(role or '', Role)}")

    def _check_uris(self) -> None:
        holders: dict[str, str] = {}
        for name in self.roles:
            table, place = self._tables[name], f"instances.{name}.uri"
            if "uri" in table:
                if (first := holders.setdefault(str(table["uri"]).rstrip("/"), name)) != name:
                    self._note(place, f"{first} has the same one.")
            elif self.roles[name] not in (Role.FRONTEND, Role.OPERATOR):
                self._note(place, f"a {self.roles[name]} needs one of its own.")

    def _layer(self, values: Mapping[str, Any], *table: str) -> Layer:
        return Layer(values, lambda place: f"{self.path}, {dotted((*table, *place))}")

    def _note(self, place: str, reason: str) -> None:
        self._faults.append(f"{self.path}, {place}: {reason} See docs/configuration.md.")
