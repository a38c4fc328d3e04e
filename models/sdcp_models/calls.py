"""The calls that gateways send, and their encoding in Triton tensors."""

import json
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError, model_validator

from sdcp_models.errors import CallError
from sdcp_models.sampling import Profile

Count = Annotated[int, Field(ge=0, strict=True)]
Draw = Annotated[float, Field(ge=0, lt=1)]
NoiseKey = Annotated[int, Field(ge=0, lt=2**64, strict=True)]
Bytes = NDArray[np.uint8]
SparseRow = tuple[NDArray[np.int32], NDArray[np.float32]]


class _Call(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Info(_Call):
    op: Literal["info"]


class Release(_Call):
    op: Literal["release"]
    session: str


class ReleaseAll(_Call):
    op: Literal["release_all"]
    starting_with: str


class Positional(_Call):
    """Keep the session's first `keep` tokens, whose digest is `prefix`, and add `tokens`."""

    session: str
    keep: Count
    prefix: str
    tokens: Annotated[list[Count], Field(min_length=1)]
    scope: str | None = None


class Adopt(Positional):
    """Add as many of the tokens as need no pass: those on the pages that come with the call,
    and then those on pages that the pool has.
    """

    op: Literal["adopt"]
    kv_bytes: Count = 0


class Save(_Call):
    op: Literal["save"]
    page: Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]


class Extend(Positional):
    op: Literal["extend"]


class Verify(Positional):
    op: Literal["verify"]
    draft: list[Count]
    rule: Literal[1, 2, 65280]
    sampling: Profile | None = None
    accept_draws: list[Draw] = []
    token_draws: list[Draw] = []
    q_lengths: list[Count] = []
    noise_keys: list[NoiseKey] = []
    logprobs: Count | None = None

    @model_validator(mode="after")
    def _has_what_its_rule_needs(self) -> Self:
        m = len(self.draft)
        lengths = len(self.accept_draws), len(self.token_draws), len(self.q_lengths)
        if self.rule == 2 and lengths != (m, m + 1, m):
            raise ValueError("rule 2 needs M accept_draws, M + 1 token_draws and M q_lengths")
        if self.rule == 65280 and len(self.noise_keys) != m + 1:
            raise ValueError("rule 65280 needs M + 1 noise_keys")
        return self


class Draft(Positional):
    op: Literal["draft"]
    m: Annotated[int, Field(ge=1, strict=True)]
    sampling: Profile | None = None
    draws: list[Draw] = []
    noise_keys: list[NoiseKey] = []
    stop: list[int] = []
    confidence_floors: list[float] = []
    hint: list[Count] = []

    @model_validator(mode="after")
    def _has_a_draw_for_each_token(self) -> Self:
        if self.sampling is not None and len(self.noise_keys or self.draws) < self.m:
            raise ValueError("sampling needs m draws or m noise_keys")
        return self


Call = Info | Release | ReleaseAll | Save | Adopt | Extend | Verify | Draft
_CALL: TypeAdapter[Call] = TypeAdapter(Annotated[Call, Field(discriminator="op")])


def _no_bytes() -> Bytes:
    return np.zeros(0, np.uint8)


@dataclass(slots=True)
class Exchange:
    """One call with its tensors, and the place for its answer. A malformed call is None."""

    call: Call | None = None
    q_in: list[SparseRow] = field(default_factory=list)
    result: dict[str, Any] = field(default_factory=dict)
    q_out: list[SparseRow] = field(default_factory=list)
    kv_in: Bytes = field(default_factory=_no_bytes)
    kv_out: Bytes = field(default_factory=_no_bytes)

    def fail(self, error: CallError) -> None:
        self.result = {"error": str(error)}
        self.q_out = []


@dataclass(frozen=True, slots=True)
class Message:
    """A request or a response: a JSON list, and the tensors of all its items, end to end."""

    body: bytes
    q_ids: NDArray[np.int32] = field(default_factory=lambda: np.zeros(0, np.int32))
    q_probs: NDArray[np.float32] = field(default_factory=lambda: np.zeros(0, np.float32))
    kv: Bytes = field(default_factory=_no_bytes)


def decode(request: Message) -> list[Exchange]:
    """Split a request into exchanges. Raises CallError if its body is not a JSON list."""
    try:
        items = json.loads(request.body)
    except ValueError as error:
        raise CallError(f"The calls are not JSON: {error}.") from error
    if not isinstance(items, list):
        raise CallError("The calls are not a list.")
    exchanges = [Exchange() for _ in items]
    rows = _RowReader(request)
    for item, exchange in zip(items, exchanges, strict=True):
        try:
            # Rows come first: a call that is refused still owns its share of them.
            exchange.q_in = rows.take(item.get("q_lengths", []) if isinstance(item, dict) else [])
            exchange.call = _parse(item)
        except CallError as error:
            exchange.fail(error)
    _share_out_kv(request.kv, exchanges)
    return exchanges


def _share_out_kv(kv: Bytes, exchanges: list[Exchange]) -> None:
    takers = [(e, e.call.kv_bytes) for e in exchanges if isinstance(e.call, Adopt)]
    # If they do not add up, nothing says whose pages are whose.
    adds_up = sum(size for _, size in takers) == len(kv)
    for exchange, size in takers:
        if adds_up:
            exchange.kv_in, kv = kv[:size], kv[size:]
        elif size:
            exchange.call = None
            exchange.fail(CallError("The request's kv is not as long as kv_bytes announces."))


def encode(exchanges: list[Exchange]) -> Message:
    body = json.dumps([exchange.result for exchange in exchanges]).encode()
    rows = [row for exchange in exchanges for row in exchange.q_out]
    kv = np.concatenate([_no_bytes(), *(exchange.kv_out for exchange in exchanges)])
    if not rows:
        return Message(body, kv=kv)
    ids, probs = zip(*rows, strict=True)
    return Message(body, np.concatenate(ids), np.concatenate(probs), kv)


def _parse(item: object) -> Call:
    try:
        return _CALL.validate_python(item)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])) or "op"
        raise CallError(f"The call is malformed at {place}: {first['msg']}.") from error


class _RowReader:
    def __init__(self, request: Message) -> None:
        self._request = request
        self._offset = 0
        self._end = min(len(request.q_ids), len(request.q_probs))

    def take(self, lengths: object) -> list[SparseRow]:
        if not isinstance(lengths, list) or not all(type(n) is int and n >= 0 for n in lengths):
            # Nothing says where the next call's rows start, and wrong rows would bias its output.
            self._offset = self._end
            raise CallError("q_lengths is not a list of lengths.")
        rows = []
        for length in lengths:
            span = slice(self._offset, self._offset + length)
            rows.append((self._request.q_ids[span], self._request.q_probs[span]))
            self._offset += length
        if rows and self._offset > self._end:
            raise CallError("The request lacks the q rows that q_lengths announces.")
        return rows
