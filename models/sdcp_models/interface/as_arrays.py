"""The array encoding: each field of a batch's messages travels as one array.

The body is a header and then a safetensors file. Its array `kinds` gives each message's type. For
each type, `<type>.<field>` holds that field of all its messages, end to end, and
`<type>.<field>.lengths` says how many items each has, or -1 for None. A field that no message sets
is left out. An engine refuses a field that it does not know, since ignoring it could change the
output.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields
from itertools import accumulate, chain
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load, save

from sdcp_models.interface import messages
from sdcp_models.interface.messages import Refusal, Reply, Request, SparseRows
from sdcp_models.interface.tensors import BadBatch, Tensors, checked_request

VERSION = 1
_HEADER = b"SDCP-ARRAYS-1\0\0\0"

_Arrays = dict[str, NDArray[Any]]

# A message's kind is its place in this list, so new types go at the end.
_KINDS: list[tuple[str, Any]] = [
    ("release", messages.ReleaseRequest),
    ("extend", messages.ExtendRequest),
    ("verify", messages.VerifyRequest),
    ("draft", messages.DraftRequest),
    ("miss", messages.Miss),
    ("refusal", messages.Refusal),
    ("done", messages.Done),
    ("verified", messages.VerifyReply),
    ("drafted", messages.DraftReply),
    ("unprepared", messages.Unprepared),
    ("decode", messages.DecodeRequest),
    ("decoded", messages.DecodeReply),
]
_KIND_OF = {kind: number for number, (_, kind) in enumerate(_KINDS)}
_FIELDS = [[field.name for field in fields(kind)] for _, kind in _KINDS]


class _Integers:
    """A field that is one integer."""

    def write(self, arrays: _Arrays, name: str, values: list[Any]) -> None:
        arrays[name] = np.array(values, "<u8")

    def read(self, arrays: _Arrays, name: str) -> list[Any]:
        return list(arrays.pop(name).tolist())


@dataclass(frozen=True)
class _Lists:
    """A field that is None, or that `to_items` turns into a list of numbers."""

    dtype: str
    to_items: Callable[[Any], Sequence[Any]] | None = None
    from_items: Callable[[Any], Any] | None = None

    def write(self, arrays: _Arrays, name: str, values: list[Any]) -> None:
        if convert := self.to_items:
            values = [None if value is None else convert(value) for value in values]
        lengths = [-1 if items is None else len(items) for items in values]
        arrays[f"{name}.lengths"] = np.array(lengths, "<i4")
        arrays[name] = self._join([items for items in values if items is not None])

    def read(self, arrays: _Arrays, name: str) -> list[Any]:
        lengths, items = arrays.pop(f"{name}.lengths").tolist(), self._items(arrays.pop(name))
        ends = list(accumulate(length if length > 0 else 0 for length in lengths))
        if ends[-1] != len(items):
            raise ValueError(f"{name} is not as long as its lengths announce")
        values = [
            None if n < 0 else items[end - n : end] for n, end in zip(lengths, ends, strict=True)
        ]
        if convert := self.from_items:
            return [None if value is None else convert(value) for value in values]
        return values

    def _join(self, values: list[Any]) -> NDArray[Any]:
        return np.array(list(chain.from_iterable(values)), self.dtype)

    def _items(self, array: NDArray[Any]) -> Any:
        return array.tolist()


class _Bytes(_Lists):
    def _join(self, values: list[Any]) -> NDArray[Any]:
        return np.frombuffer(b"".join(values), self.dtype)

    def _items(self, array: NDArray[Any]) -> Any:
        return array.tobytes()


class _Slices(_Lists):
    """A field that is an array on both sides, so that no item becomes a Python object."""

    def _join(self, values: list[Any]) -> NDArray[Any]:
        return np.concatenate(values, dtype=self.dtype)

    def _items(self, array: NDArray[Any]) -> Any:
        return array.astype(self.dtype, casting="no", copy=False)


class _Sparse:
    """The field `q`, in three parts: its rows' lengths, their ids, and their probabilities."""

    _PARTS = (
        ("", "lengths", _Lists("<u4")),
        (".ids", "ids", _Slices("<i4")),
        (".probs", "probs", _Slices("<f4")),
    )

    def write(self, arrays: _Arrays, name: str, values: list[Any]) -> None:
        for suffix, part, column in self._PARTS:
            column.write(arrays, name + suffix, [q and getattr(q, part) for q in values])

    def read(self, arrays: _Arrays, name: str) -> list[Any]:
        parts = [column.read(arrays, name + suffix) for suffix, _, column in self._PARTS]
        rows = [SparseRows(*part) if part[0] else None for part in zip(*parts, strict=True)]
        for q in filter(None, rows):
            counts = all(type(length) is int and length >= 0 for length in q.lengths)
            if not (counts and sum(q.lengths) == len(q.ids) == len(q.probs)):
                raise ValueError(f"{name} does not have the entries that its lengths announce")
        return rows


def _sampling_fields(items: list[float]) -> dict[str, float]:
    return dict(zip(("temperature", "top_k", "top_p"), items, strict=True))


def _pairs(items: list[int]) -> list[tuple[int, int]]:
    return list(zip(items[::2], items[1::2], strict=True))


_COLUMNS: dict[str, _Integers | _Lists | _Sparse] = {
    **dict.fromkeys(["keep", "rule", "m", "accepted", "token", "reused"], _Integers()),
    **dict.fromkeys(["rounds", "max_tokens"], _Integers()),
    **dict.fromkeys(
        ["session", "prefix", "scope", "error", "code", "processors"],
        _Bytes("u1", str.encode, bytes.decode),
    ),
    **dict.fromkeys(
        ["tokens", "draft", "hint", "stop", "noise_keys", "logprob_ids", "forced"], _Lists("<u8")
    ),
    **dict.fromkeys(["accept_draws", "token_draws", "draws", "confidence_floors"], _Lists("<f8")),
    **dict.fromkeys(["confidences", "runner_up_confidences", "logprob_values"], _Lists("<f8")),
    **dict.fromkeys(
        ["logprobs", "prompt_tokens", "branch"],
        _Lists("<u8", lambda count: [count], lambda items: items[0]),
    ),
    **dict.fromkeys(["runners_up", "drafted", "emitted"], _Lists("<u8")),
    "branches": _Lists("<u8", lambda pairs: list(chain.from_iterable(pairs)), _pairs),
    "sampling": _Lists("<f8", lambda s: (s.temperature, s.top_k, s.top_p), _sampling_fields),
    "q": _Sparse(),
}


def can_carry(requests: Sequence[Request]) -> bool:
    return all(type(request) in _KIND_OF for request in requests)


def matches(tensors: Tensors) -> bool:
    return tensors.body.startswith(_HEADER)


def encode(batch: Sequence[Request | Reply]) -> Tensors:
    kinds = [_KIND_OF[type(message)] for message in batch]
    by_kind = defaultdict(list)
    for kind, message in zip(kinds, batch, strict=True):
        by_kind[kind].append(message)
    arrays: _Arrays = {"kinds": np.array(kinds, "u1")}
    for kind, alike in by_kind.items():
        for name in _FIELDS[kind]:
            values = [getattr(message, name) for message in alike]
            # A verify request must always state its draft, even an empty one.
            if name == "draft" or len(values) not in (values.count(None), values.count([])):
                _COLUMNS[name].write(arrays, f"{_KINDS[kind][0]}.{name}", values)
    return Tensors(_HEADER + save(arrays))


def decode_requests(tensors: Tensors) -> list[Request | Refusal]:
    try:
        arrays = load(tensors.body[len(_HEADER) :])
        batch = list(_decode(arrays))
    except (SafetensorError, LookupError, TypeError, ValueError) as error:
        raise BadBatch(f"The arrays are malformed: {error!r}.") from error
    if arrays:
        raise BadBatch(f"This engine does not know the array {min(arrays)}.")
    return [checked_request(_KINDS[kind][0], members) for kind, members in batch]


def decode_replies(tensors: Tensors) -> list[Reply]:
    arrays = load(tensors.body[len(_HEADER) :])
    return [_KINDS[kind][1](**members) for kind, members in _decode(arrays)]


def _decode(arrays: _Arrays) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each message's kind and fields, in order, and remove the arrays that were read."""
    kinds = arrays.pop("kinds").tolist()
    rows = {}
    for kind in dict.fromkeys(kinds):
        prefix = f"{_KINDS[kind][0]}."
        names = [name for name in _FIELDS[kind] if prefix + name in arrays]
        columns = [_COLUMNS[name].read(arrays, prefix + name) for name in names]
        numbered = zip(range(kinds.count(kind)), *columns, strict=True)
        rows[kind] = iter([dict(zip(names, row[1:], strict=True)) for row in numbered])
    return ((kind, next(rows[kind])) for kind in kinds)
