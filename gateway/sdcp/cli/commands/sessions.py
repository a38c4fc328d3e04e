"""`sdcp sessions`."""

import json
import re
import sys
from contextlib import suppress
from typing import Annotated, Any

import typer

from sdcp.app.sessions import Facts, read_facts
from sdcp.cli.common import AsJson, ConfigFile, out, print_table
from sdcp.cli.running_cluster import with_admin
from sdcp.cluster.admin.client import AdminClient
from sdcp.cluster.admin.instances import is_readable
from sdcp.cluster.settings.api_security import read_keys
from sdcp.errors import UserError
from sdcp.protocol.extensions.resources import Location
from sdcp.protocol.rules.session import Session
from sdcp.protocol.wire.identity import parse_session_id, to_base64url
from sdcp.protocol.wire.messages import Action
from sdcp.protocol.wire.problems import NotFound, Problem
from sdcp.roles.commit_log import History
from sdcp.tenancy.tenants import Tenant

app = typer.Typer(help="List, show and cancel sessions.")

IDS_MAY_START_WITH_A_DASH = {"ignore_unknown_options": True}
SessionId = Annotated[str, typer.Argument(metavar="SESSION", help="A session or completion id.")]

_ENDINGS: dict[int | None, str] = {Action.FINISH: "finished", Action.FAIL: "failed"}
_COLUMNS = ["session", "state", "epoch", "verifier", "drafter", "started", "key", "tokens", "model"]


def session_id(text: str) -> bytes:
    try:
        return parse_session_id(re.sub("^(chatcmpl-|cmpl-|resp_)(?=.{22}$)", "", text.strip()))
    except ValueError:
        raise UserError(f"{text!r} is not a session id. `sdcp sessions` lists them.") from None


async def read_history(admin: AdminClient, session: bytes) -> History:
    if history := await admin.logs.read(session):
        return history
    try:
        stored = await admin.routers.stored(session)
    except NotFound:
        raise UserError(
            f"Session {to_base64url(session)} has no commit log. Unless it is a stored answer's, "
            f"an ended session is deleted after {admin.config.timing.retention_s:g} seconds."
        ) from None
    return History(stored.fence, stored.opening, stored.records(), keys=0)


@app.callback(invoke_without_command=True)
def list_by_default(
    context: typer.Context, config: ConfigFile = None, as_json: AsJson = False
) -> None:
    if context.invoked_subcommand is None:
        list_sessions(config, as_json)
    elif config or as_json:
        raise UserError(f"Put the options after `{context.invoked_subcommand}`.")


@app.command("list")
def list_sessions(config: ConfigFile = None, as_json: AsJson = False) -> None:
    """List the running sessions, and the ended ones that are still in etcd."""
    rows = with_admin(config, _list)
    if as_json:
        print(json.dumps(rows, indent=2))
    else:
        print_table(_COLUMNS, [[row[column] for column in _COLUMNS] for row in rows])


@app.command(context_settings=IDS_MAY_START_WITH_A_DASH)
def show(session: SessionId, config: ConfigFile = None, as_json: AsJson = False) -> None:
    """Show a session as its commit log has it."""
    key = session_id(session)
    history = with_admin(config, lambda admin: read_history(admin, key))
    replayed = Session(key, history.fence.epoch, history.opening, history.records)
    tally = replayed.tally()
    facts = {
        "session": to_base64url(key),
        "state": _ENDINGS.get(replayed.phase, "running"),
        "reason": replayed.failure_reason,
        "epoch": replayed.epoch,
        "verifier": history.fence.owner,
        "target": replayed.contract.target.hex(),
        "rule": replayed.contract.rule,
        "sampling": replayed.sampling(replayed.round + 1).model_dump(exclude_none=True),
        "prompt_tokens": len(history.opening.prompt),
        "committed": len(replayed.output),
        "max_new": replayed.contract.max_new,
        **tally.model_dump(),
        "digest": replayed.digest.hex(),
        "tokens": replayed.output,
    }
    if as_json:
        print(json.dumps(facts, indent=2))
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


async def _list(admin: AdminClient) -> list[dict[str, Any]]:
    locations, config = await admin.routers.sessions(), admin.config
    facts: dict[bytes, Facts] = {}
    # The settings of a cluster may name files that an operator's machine does not have.
    if config.etcd and is_readable(config.etcd.tls.key):
        keys: dict[str, Tenant] = {}
        with suppress(UserError):
            keys = read_keys(config.api)
        try:
            facts = await read_facts(admin.logs, [own.session for own in locations], keys)
        except (UserError, Problem, OSError) as error:
            print(f"sdcp: no start times, keys or tokens: {error}", file=sys.stderr)
    return [_summary(location, facts.get(location.session)) for location in locations]


def _summary(location: Location, facts: Facts | None) -> dict[str, Any]:
    return {
        "session": to_base64url(location.session),
        "state": _ENDINGS.get(location.finish, "suspended" if location.at_rest else "running"),
        **location.model_dump(include={"epoch", "verifier", "drafter"}),
        **{name: getattr(facts, name, None) for name in ("started", "key", "tokens", "model")},
    }
