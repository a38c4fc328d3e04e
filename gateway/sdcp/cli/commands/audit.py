from typing import Annotated, Any

import typer
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from sdcp.app.sessions import read_history
from sdcp.cli.commands.sessions import IDS_MAY_START_WITH_A_DASH, SessionId, session_id
from sdcp.cli.common import AsJson, ConfigFile, out, print_json, print_table
from sdcp.cli.running_cluster import with_admin
from sdcp.cluster.admin.catalogue import find_tokenizer
from sdcp.errors import UserError
from sdcp.protocol.rules.audit import find_faults
from sdcp.protocol.stored.records import Failure, PolicyChange, Record, Round
from sdcp.protocol.wire.messages import Action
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
        digest = history.opening.contract.tokenizer
        files = with_admin(config, lambda a: find_tokenizer(a.routers, a.config.api, digest))
        _add_text(rows, history, files)
    if as_json:
        print_json({"records": rows, "faults": faults})
    else:
        # A model's text is quoted, so that it can neither break a line nor steer the terminal.
        shown = [row | {"text": repr(row["text"])} if "text" in row else row for row in rows]
        columns = [*_COLUMNS, "text"] if text else _COLUMNS
        print_table(columns, [[row.get(column) for column in columns] for row in shown])
    if faults:
        raise UserError("The log is damaged: " + "; ".join(faults[:10]))
    if not as_json:
        out.print(f"\nThe digest chain holds over {len(rows)} records.")


def _add_text(rows: list[dict[str, Any]], history: History, checkpoint: Checkpoint) -> None:
    """Add each round's text to its row. A character that spans rounds goes in the last of them."""
    tokenizer, stream = Tokenizer.from_file(str(checkpoint.tokenizer_file())), DecodeStream()
    for row, record in zip(rows, history.records, strict=True):
        if isinstance(record, Round):
            row["text"] = "".join(stream.step(tokenizer, t) or "" for t in record.verdict.emitted)


def _row(record: Record) -> dict[str, Any]:
    match record:
        case Round(verdict=verdict):
            return {
                **verdict.model_dump(include={"round", "epoch", "accepted", "committed"}),
                "drafter": record.drafter or ("head" if record.m else "self"),
                "proposed": record.m,
                "action": Action(verdict.action).name.lower(),
                "detail": verdict.emitted,
            }
        case PolicyChange():
            sampling = record.sampling.model_dump(exclude_none=True)
            detail = {"from_round": record.from_round, **sampling}
            return {"epoch": record.epoch, "action": "policy", "detail": detail}
        case Failure():
            return {"epoch": record.epoch, "action": "fail", "detail": record.reason}
