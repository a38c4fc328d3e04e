"""What both encodings of a batch share: Triton's tensors, and the check of a request."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray
from pydantic import TypeAdapter, ValidationError

from sdcp_models.interface.messages import PageBytes, Refusal, Request

_REQUEST_TYPES: dict[str, type[Request]] = {kind.op: kind for kind in get_args(Request)}
_validator: Callable[[type], TypeAdapter[Request]] = cache(TypeAdapter)


class BadBatch(ValueError):
    """No request of the batch can be read."""


@dataclass(frozen=True, slots=True)
class Tensors:
    """The tensors of one Triton call or response. `body` is `calls` or `results`, and only the JSON
    encoding uses the others.
    """

    body: bytes
    q_ids: NDArray[np.int32] = field(default_factory=lambda: np.zeros(0, np.int32))
    q_probs: NDArray[np.float32] = field(default_factory=lambda: np.zeros(0, np.float32))
    kv: PageBytes = b""


def checked_request(op: object, fields: dict[str, Any]) -> Request | Refusal:
    if not isinstance(op, str) or op not in _REQUEST_TYPES:
        return Refusal(f"The call is malformed at op: it is none of {', '.join(_REQUEST_TYPES)}.")
    try:
        return _validator(_REQUEST_TYPES[op]).validate_python(fields)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join([op, *map(str, first["loc"])])
        return Refusal(f"The call is malformed at {place}: {first['msg']}.")
