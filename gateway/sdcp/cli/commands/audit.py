"""`sdcp audit`."""

import json
from contextlib import suppress
from functools import partial
from typing import Annotated, Any

import typer
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from sdcp.cli.commands.sessions import (
    IDS_MAY_START_WITH_A_DASH,
    SessionId,
    read_history,
    session_id,
)
from sdcp.cli.common import AsJson, ConfigFile, out, print_table
from sdcp.cli.running_cluster import with_admin
from sdcp.cluster.admin.catalogue import check_tokenizer
from sdcp.cluster.admin.client import AdminClient
from sdcp.cluster.models.download import fetch
from sdcp.errors import UserError
from sdcp.protocol.rules.audit import find_faults
from sdcp.protocol.stored.records import Failure, PolicyChange, Record, Round
from sdcp.protocol.wire.messages import Action
from sdcp.protocol.wire.problems import Problem
from sdcp.roles.commit_log import History
from sdcp_models.checkpoints.checkpoint import Checkpoint

CONTEXT_SETTINGS = IDS_MAY_START_WITH_A_DASH
_COLUMNS = ["round", "epoch", "drafter", "proposed", "accepted", "committed", "action", "detail"]


def audit(
    session: SessionId,
    config: ConfigFile = None,
    as_json: AsJson = False,
    text: Annotated[bool, typer.Option("--text", help="Show each round's text too.")] = False,
) -> None:
    """Replay a session's commit log, check its digest chain, and show every round."""
    key = session_id(session)
    history = with_admin(config, lambda admin: read_history(admin, key))
    faults = list(find_faults(key, history.fence, history.opening, history.records))
    rows = [_row(record) for record in history.records]
    if text:
        _add_text(rows, history, with_admin(config, partial(_vocabulary_of, history)))
    if as_json:
        print(json.dumps({"records": rows, "faults": faults}, indent=2))
    else:
        # A model's text is quoted, so that it can neither break a line nor steer the terminal.
        shown = [row | {"text": repr(row["text"])} if "text" in row else row for row in rows]
        columns = [*_COLUMNS, "text"] if text else _COLUMNS
        print_table(columns, [[row.get(column) for column in columns] for row in shown])
    if faults:
        raise UserError("The log is damaged: " + "; ".join(faults[:10]))
    if not as_json:
        out.print(f"\nThe digest chain holds over {len(rows)} records.")


async def _vocabulary_of(history: History, admin: AdminClient) -> Checkpoint:
    tokenizer = history.opening.contract.tokenizer
    with suppress(Problem):  # The routers may be down.
        for version in (await admin.routers.catalogue()).versions_with(tokenizer):
            with suppress(UserError):  # Its folder may have been changed or deleted.
                check_tokenizer(checkpoint := fetch(version.source, False), version)
                return checkpoint
    models = [model.model for model in admin.config.api.all_models()]
    for model in models:
        if (checkpoint := fetch(model, weights=False)).tokenizer_digest() == tokenizer.hex():
            return checkpoint
    raise UserError(f"The session has another tokenizer than {', '.join(models)}.")


def _add_text(rows: list[dict[str, Any]], history: History, checkpoint: Checkpoint) -> None:
    """A character whose bytes span several rounds is shown in the last of them."""
    tokenizer, stream = Tokenizer.from_file(str(checkpoint.tokenizer_file())), DecodeStream()
    for row, record in zip(rows, history.records, strict=True):
        if isinstance(record, Round):
            row["text"] = "".join(stream.step(tokenizer, t) or "" for t in record.verdict.emitted)


def _row(record: Record) -> dict[str, Any]:
    match record:
        case Round(verdict=verdict):
            return {
                **verdict.model_dump(include={"round", "epoch", "accepted", "committed"}),
                "drafter": record.drafter or "self",
                "proposed": record.m,
                "action": Action(verdict.action).name.lower(),
                "detail": verdict.emitted,
            }
        case PolicyChange():
            detail = {
                "from_round": record.from_round,
                **record.sampling.model_dump(exclude_none=True),
            }
            return {"epoch": record.epoch, "action": "policy", "detail": detail}
        case Failure():
            return {"epoch": record.epoch, "action": "fail", "detail": record.reason}
