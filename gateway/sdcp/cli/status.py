"""`sdcp status`."""

import json
from typing import Any

from sdcp.cli.common import AsJson, out, print_table, with_console
from sdcp.cluster.home import Home

_COLUMNS = ["name", "uri", "pid", "state", "device", "load", "sessions", "restarts"]
_CACHE_COLUMNS = ["cache level", "at", "MiB used", "of", "hit rate", "faults", "Mbit/s"]


def status(as_json: AsJson = False) -> None:
    """Show the local cluster's instances and their load."""
    members = Home.from_environment().running_state().members
    cluster = with_console(None, lambda console: console.describe(members))
    if as_json:
        print(json.dumps(cluster, indent=2))
        return
    out.print(f"API: {cluster['api']}/v1\n")
    instances = [i | {"state": "up" if i["up"] else "down"} for i in cluster["instances"]]
    print_table(_COLUMNS, [[instance[column] for column in _COLUMNS] for instance in instances])
    out.print()
    levels = [_level_row(instance, level) for instance in instances for level in instance["levels"]]
    print_table(_CACHE_COLUMNS, sorted(levels, key=lambda row: str(row[0])))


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
