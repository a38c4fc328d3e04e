"""How `sdcp scale` asks the supervisor: by a file, to which the supervisor adds the outcome."""

import fcntl
import time
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from sdcp.cluster.home import NO_SUPERVISOR, Home, RunState, replace_file
from sdcp.errors import UserError
from sdcp.protocol.identity import Role

_POLL_S = 0.1


class Order(BaseModel):
    version: Literal[1] = 1
    role: Role
    count: int
    done: bool = False
    failure: str = ""


def place_order(home: Home, order: Order) -> None:
    """Return once it has been carried out."""
    if not any(member.metrics for member in _supervised_state(home).members):
        raise UserError("sdcp 0.1 started this cluster, and takes no orders. Start it again first.")
    with (home.run / "scale.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        _await_outcome(home)  # An interrupted command may have left an order.
        replace_file(_file(home), order.model_dump_json())
        if failure := _await_outcome(home):
            raise UserError(failure)


def open_order(home: Home) -> Order | None:
    order = _read(home)
    return order if order and not order.done else None


def close_order(home: Home, order: Order, failure: str) -> None:
    outcome = order.model_copy(update={"done": True, "failure": failure})
    replace_file(_file(home), outcome.model_dump_json())


def _await_outcome(home: Home) -> str:
    while (order := _read(home)) and not order.done:
        _supervised_state(home)
        time.sleep(_POLL_S)
    return order.failure if order else ""


def _supervised_state(home: Home) -> RunState:
    if not (state := home.running_state()).supervisor.find():
        raise UserError(NO_SUPERVISOR)
    return state


def _read(home: Home) -> Order | None:
    file = _file(home)
    return Order.model_validate_json(file.read_bytes()) if file.exists() else None


def _file(home: Home) -> Path:
    return home.run / "scale.json"
