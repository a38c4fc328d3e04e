"""`sdcp audit`."""

import json
from typing import Any

from sdcp.cli.common import AsJson, ConfigFile, out, print_table
from sdcp.cli.running_cluster import with_console
from sdcp.cli.sessions import IDS_MAY_START_WITH_A_DASH, SessionId, read_history, session_id
from sdcp.errors import UserError
from sdcp.protocol.audit import find_faults
from sdcp.protocol.messages import Action
from sdcp.protocol.records import Failure, PolicyChange, Record, Round

CONTEXT_SETTINGS = IDS_MAY_START_WITH_A_DASH
_COLUMNS = ["round", "epoch", "drafter", "proposed", "accepted", "committed", "action", "detail"]


def audit(session: SessionId, config: ConfigFile = None, as_json: AsJson = False) -> None:
    """Replay a session's commit log, check its digest chain, and show every round."""
    key = session_id(session)
    history = with_console(config, lambda console: read_history(console, key))
    faults = list(find_faults(key, history.fence, history.opening, history.records))
    rows = [_row(record) for record in history.records]
    if as_json:
        print(json.dumps({"records": rows, "faults": faults}, indent=2))
    else:
        print_table(_COLUMNS, [[row.get(column) for column in _COLUMNS] for row in rows])
    if faults:
        raise UserError("The log is damaged: " + "; ".join(faults[:10]))
    if not as_json:
        out.print(f"\nThe digest chain holds over {len(rows)} records.")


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
