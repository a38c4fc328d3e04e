from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sdcp.cli.common import AsJson, ConfigFile, err, out, print_json, print_table
from sdcp.cli.running_cluster import with_admin
from sdcp.cluster.admin.instances import Instance, described_in
from sdcp.cluster.home import NO_SUPERVISOR, Home, Member
from sdcp.errors import UserError
from sdcp.protocol.wire.identifiers import Role

_COLUMNS = ["name", "uri", "pid", "state", "device", "load", "sessions", "restarts"]
_CACHE_COLUMNS = ["cache level", "at", "MiB used", "of", "hit rate", "faults", "Mbit/s"]


def status(config: ConfigFile = None, as_json: AsJson = False) -> None:
    """Show the instances of the local cluster, or of a cluster's file, and their load."""
    members: Sequence[Member | Instance]
    supervisor = None
    if config:
        members = _described(config)
    else:
        state = Home.from_environment().running_state()
        members, supervisor = state.members, state.supervisor.find()
        if not supervisor:
            err.print(NO_SUPERVISOR)
    cluster = with_admin(config, lambda admin: admin.describe(members))
    cluster["supervisor"] = supervisor.pid if supervisor else None
    if as_json:
        print_json(cluster)
        return
    if cluster["api"]:
        out.print(f"API: {cluster['api']}/v1\n")
    instances = [i | {"state": _state(i)} for i in cluster["instances"]]
    columns = [column for column in _COLUMNS if not (config and column in ("pid", "restarts"))]
    print_table(columns, [[instance[column] for column in columns] for instance in instances])
    out.print()
    levels = [_level_row(instance, level) for instance in instances for level in instance["levels"]]
    print_table(_CACHE_COLUMNS, sorted(levels, key=lambda row: str(row[0])))


def _described(file: Path) -> list[Instance]:
    if not (instances := described_in(file)):
        raise UserError(f"{file} has no [instances.NAME] tables. See docs/configuration.md.")
    return [instance for instance in instances if instance.role != Role.OPERATOR]


def _state(instance: dict[str, Any]) -> str:
    if not instance["up"]:
        return "down"
    return "no model" if instance["model_up"] is False else "up"


def _level_row(instance: dict[str, Any], level: dict[str, int]) -> list[object]:
    asked = level["hits"] + level["misses"]
    return [
        level["level"],
        instance["name"],
        level["used_bytes"] >> 20,
        level["budget_bytes"] >> 20,
        f"{level['hits'] / asked:.0%} of {asked} pages" if asked else None,
        None if level["level"] == 2 else instance["cache_faults"],
        instance["cache_mbps"],
    ]
