"""`sdcp status`."""

import json

from sdcp.cli.common import AsJson, out, print_table, with_console
from sdcp.cluster.home import Home

_COLUMNS = ["name", "uri", "pid", "state", "load", "sessions", "restarts"]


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
