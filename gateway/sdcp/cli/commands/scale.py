from typing import Annotated

import typer

from sdcp.cli.common import err, out
from sdcp.cluster.home import Home
from sdcp.cluster.local.control_file import Scale, place_order
from sdcp.errors import UserError
from sdcp.protocol.wire.identifiers import Role

_MOST = 1000  # The supervisor plans every instance before it can tell that they do not fit.


def scale(
    role: Annotated[str, typer.Argument(help="verifier or drafter.")],
    count: Annotated[int, typer.Argument(metavar="N", min=0, max=_MOST, help="How many to have.")],
    model: Annotated[str | None, typer.Option(help="Whose, if the cluster has several.")] = None,
) -> None:
    """Add or drain instances of the local cluster, each with its Triton. No answer is lost."""
    name = role.removesuffix("s")
    if name not in (Role.VERIFIER, Role.DRAFTER):
        raise UserError(
            "Only verifiers and drafters scale while running. Every gateway lists the routers and "
            "caches, so restart with `sdcp up --routers N` or `--caches N`. "
            "`sdcp serve frontend` adds a front end."
        )
    if name == Role.VERIFIER and not count:
        raise UserError("A cluster needs a verifier. `sdcp down` stops it.")
    with err.status("Waiting for models to load, or for sessions to move."):
        place_order(Home.from_environment(), Scale(role=Role(name), count=count, model=model))
    out.print(f"{model or 'The cluster'} has {count} {name}{'s' * (count != 1)}.")
