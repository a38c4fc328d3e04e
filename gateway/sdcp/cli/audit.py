"""`sdcp audit`."""

import json
from typing import Annotated, Any

import typer
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from sdcp.cli.common import AsJson, ConfigFile, out, print_table
from sdcp.cli.running_cluster import operator_config, with_console
from sdcp.cli.sessions import IDS_MAY_START_WITH_A_DASH, SessionId, read_history, session_id
from sdcp.cluster.models import fetch
from sdcp.errors import UserError
from sdcp.protocol.audit import find_faults
from sdcp.protocol.messages import Action
from sdcp.protocol.records import Failure, PolicyChange, Record, Round
from sdcp.roles.commit_log import History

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
    history = with_console(config, lambda console: read_history(console, key))
    faults = list(find_faults(key, history.fence, history.opening, history.records))
    rows = [_row(record) for record in history.records]
    if text:
        _add_text(rows, history, operator_config(config).api.model)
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


def _add_text(rows: list[dict[str, Any]], history: History, model: str) -> None:
    """A character whose bytes span several rounds is shown in the last of them."""
    checkpoint = fetch(model, weights=False)
    if checkpoint.tokenizer_digest() != history.opening.contract.tokenizer.hex():
        raise UserError(f"The session has another tokenizer than api.model, which is {model}.")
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
