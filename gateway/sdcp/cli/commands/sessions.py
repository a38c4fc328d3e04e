import re
from functools import partial
from typing import Annotated

import typer

from sdcp.app.sessions import describe_session, list_sessions, read_history
from sdcp.cli.common import AsJson, ConfigFile, out, print_json, print_rows
from sdcp.cli.running_cluster import with_admin
from sdcp.errors import UserError
from sdcp.protocol.wire.identifiers import parse_session_id, to_base64url

app = typer.Typer(help="List, show and cancel sessions.")

IDS_MAY_START_WITH_A_DASH = {"ignore_unknown_options": True}
SessionId = Annotated[str, typer.Argument(metavar="SESSION", help="A session or completion id.")]

_COLUMNS = ["session", "state", "epoch", "verifier", "drafter", "started", "key", "tokens", "model"]


def session_id(text: str) -> bytes:
    try:
        return parse_session_id(re.sub("^[a-z]+[-_](?=.{22}$)", "", text.strip()))
    except ValueError:
        raise UserError(f"{text!r} is not a session id. `sdcp sessions` lists them.") from None


@app.callback(invoke_without_command=True)
def list_by_default(
    context: typer.Context, config: ConfigFile = None, as_json: AsJson = False
) -> None:
    if context.invoked_subcommand is None:
        show_all(config, as_json)
    elif config or as_json:
        raise UserError(f"Put the options after `{context.invoked_subcommand}`.")


@app.command("list")
def show_all(config: ConfigFile = None, as_json: AsJson = False) -> None:
    """List the running sessions, and the ended ones that are still in etcd."""
    print_rows({name: name for name in _COLUMNS}, with_admin(config, list_sessions), as_json)


@app.command(context_settings=IDS_MAY_START_WITH_A_DASH)
def show(session: SessionId, config: ConfigFile = None, as_json: AsJson = False) -> None:
    """Show a session as its commit log has it."""
    key = session_id(session)
    facts = describe_session(key, with_admin(config, partial(read_history, session=key)))
    if as_json:
        print_json(facts)
        return
    for name, value in facts.items():
        if value is not None:
            out.print(f"{name:14}{value}")


@app.command(context_settings=IDS_MAY_START_WITH_A_DASH)
def cancel(session: SessionId, config: ConfigFile = None) -> None:
    """End a session. Its client gets an error after the tokens committed so far."""
    key = session_id(session)
    with_admin(config, lambda admin: admin.routers.cancel(key))
    out.print(f"Session {to_base64url(key)} will commit no more.")
