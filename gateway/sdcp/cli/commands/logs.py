import os
from typing import Annotated

import typer

from sdcp.cluster.home import Home
from sdcp.errors import UserError


def logs(
    name: Annotated[str, typer.Argument(help="Only instances whose name starts so.")] = "",
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing.")] = False,
    lines: Annotated[int, typer.Option(min=0, help="Lines from each log.")] = 20,
) -> None:
    """Print the end of the local cluster's logs."""
    folder = Home.from_environment().logs
    if not (files := [str(f) for f in sorted(folder.glob("*.log")) if f.name.startswith(name)]):
        raise UserError(f"No such log is in {folder}. `sdcp status` lists the instances.")
    os.execvp("tail", ["tail", "-v", "-n", str(lines), *(["-F"] if follow else []), *files])
