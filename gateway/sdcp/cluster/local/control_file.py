"""The file in which `sdcp scale` and `sdcp model` give the supervisor an order and get a reply."""

import fcntl
import time
from collections.abc import Sequence
from typing import Literal

from pydantic import BaseModel, TypeAdapter

from sdcp.cluster.home import NO_SUPERVISOR, Home, replace_file
from sdcp.cluster.settings.config import LocalModel
from sdcp.errors import UserError
from sdcp.protocol.wire.identifiers import Role

_POLL_S = 0.1


class _Order(BaseModel):
    version: Literal[1] = 1
    done: bool = False
    failure: str = ""
    notes: list[str] = []


class Scale(_Order):
    role: Role
    count: int
    model: str | None = None


class AddModel(_Order):
    add: LocalModel


class RemoveModel(_Order):
    remove: str


Order = Scale | AddModel | RemoveModel
_ORDERS = TypeAdapter[Order](Order)


def check_supervised(home: Home) -> None:
    if not home.running_state().supervisor.find():
        raise UserError(NO_SUPERVISOR)


def place_order(home: Home, order: Order) -> list[str]:
    """Give the supervisor an order, wait until it is done, and return its notes for the user."""
    check_supervised(home)
    with (home.run / "scale.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        _await_outcome(home)  # An interrupted command may have left an order.
        # What a model leaves unset, it inherits from the cluster.
        replace_file(home.control_file, order.model_dump_json(exclude_unset=True))
        outcome = _await_outcome(home) or order
    if outcome.failure:
        raise UserError(outcome.failure)
    return outcome.notes


def open_order(home: Home) -> Order | None:
    order = _read(home)
    return order if order and not order.done else None


def close_order(home: Home, order: Order, failure: str = "", notes: Sequence[str] = ()) -> None:
    outcome = order.model_copy(update={"done": True, "failure": failure, "notes": list(notes)})
    replace_file(home.control_file, outcome.model_dump_json())


def _await_outcome(home: Home) -> Order | None:
    while (order := _read(home)) and not order.done:
        check_supervised(home)
        time.sleep(_POLL_S)
    return order


def _read(home: Home) -> Order | None:
    file = home.control_file
    return _ORDERS.validate_json(file.read_bytes()) if file.exists() else None
