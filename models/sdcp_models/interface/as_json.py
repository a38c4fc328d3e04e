"""The JSON encoding: a list with an object for each message.

The q rows and KV pages of all the messages lie end to end in tensors of their own, and each object
says with `q_lengths` or `kv_bytes` how much of those is its own.
"""

import json
from collections.abc import Sequence
from dataclasses import asdict, fields
from typing import Any

import numpy as np

from sdcp_models.interface.messages import (
    AdoptReply,
    DecodeReply,
    Done,
    DraftReply,
    InfoReply,
    Miss,
    PageBytes,
    Refusal,
    Reply,
    Request,
    SaveReply,
    SparseRows,
    Unprepared,
    VerifyReply,
)
from sdcp_models.interface.tensors import BadBatch, Tensors, checked_request

_Object = dict[str, Any]

_REPLY_TYPES = {
    "save": SaveReply,
    "adopt": AdoptReply,
    "verify": VerifyReply,
    "decode": DecodeReply,
    "draft": DraftReply,
}
# A reply leaves out each of these members while it has this value.
_UNSET: _Object = {"reused": 0, "code": None, "branch": None}
_UNSET |= {"forced": [], "runners_up": [], "runner_up_confidences": []}


class OutdatedEngine(ValueError):
    """An `info` reply lacks fields. A built repository runs the engine of its own release."""


def encode_requests(requests: Sequence[Request]) -> Tensors:
    return _encode([{"op": request.op} | _members(request) for request in requests])


def encode_replies(replies: Sequence[Reply]) -> Tensors:
    return _encode(list(map(_reply_members, replies)))


def decode_requests(tensors: Tensors) -> list[Request | Refusal]:
    try:
        items = json.loads(tensors.body)
    except ValueError as error:
        raise BadBatch(f"The calls are not JSON: {error}.") from error
    if not isinstance(items, list):
        raise BadBatch("The calls are not a list.")
    items = [item if isinstance(item, dict) else {} for item in items]
    sizes = [item.get("kv_bytes", 0) if item.get("op") == "adopt" else 0 for item in items]
    # If the sizes do not add up, nothing says whose pages are whose.
    kv_adds_up = sum(filter(_is_count, sizes)) == len(tensors.kv)
    reader = _Reader(tensors)
    requests: list[Request | Refusal] = []
    for item, size in zip(items, sizes, strict=True):
        # The shares of the tensors are taken first, because a refused request still owns its own.
        kv = reader.kv(size if kv_adds_up and _is_count(size) else 0)
        try:
            q = reader.q(item.get("q_lengths", []))
        except BadBatch as error:
            requests.append(Refusal(str(error)))
            continue
        if size != len(kv):
            requests.append(Refusal("The request's kv is not as long as kv_bytes announces."))
        else:
            requests.append(checked_request(item.get("op"), item | {"q": q, "kv": kv}))
    return requests


def decode_replies(tensors: Tensors, requests: Sequence[Request]) -> list[Reply]:
    reader, items = _Reader(tensors), json.loads(tensors.body)
    return [_reply(item, request, reader) for item, request in zip(items, requests, strict=True)]


def _members(message: Request | Reply) -> _Object:
    return {field.name: getattr(message, field.name) for field in fields(message)}


def _reply_members(reply: Reply) -> _Object:
    members = {k: v for k, v in _members(reply).items() if k not in _UNSET or v != _UNSET[k]}
    match reply:
        case Miss():
            members["miss"] = True
        case Unprepared():
            members["unprepared"] = True
        case AdoptReply():
            members["reused"] = reply.reused
        case InfoReply():
            members |= {"model": reply.model.hex(), "tokenizer": reply.tokenizer.hex()}
        case VerifyReply() | DecodeReply():
            del members["logprob_ids"], members["logprob_values"]
            if rows := reply.logprobs():
                members["logprobs"] = [{"ids": ids, "values": values} for ids, values in rows]
    return members


def _encode(items: list[_Object]) -> Tensors:
    rows: list[SparseRows] = []
    pages: list[PageBytes] = []
    for item in items:
        if "q" in item:
            q = item.pop("q")
            item["q_lengths"] = q.lengths if q else []
            rows += [q] if q else []
        if "kv" in item:
            pages.append(item.pop("kv"))
            item["kv_bytes"] = len(pages[-1])
    body = json.dumps(items, separators=(",", ":"), default=asdict).encode()
    if not rows:
        return Tensors(body, kv=b"".join(pages))
    ids, probs = np.concatenate([q.ids for q in rows]), np.concatenate([q.probs for q in rows])
    return Tensors(body, ids, probs, b"".join(pages))


def _reply(item: _Object, request: Request, reader: "_Reader") -> Reply:
    if "error" in item:
        return Refusal(**item)
    if item.get("miss"):
        return Miss()
    if item.get("unprepared"):
        return Unprepared()
    if request.op == "info":
        return _info(item)
    if "kv_bytes" in item:
        item["kv"] = reader.kv(item.pop("kv_bytes"))
    if "q_lengths" in item:
        item["q"] = reader.q(item.pop("q_lengths"))
    if rows := item.pop("logprobs", None):
        item["logprob_ids"] = [token for row in rows for token in row["ids"]]
        item["logprob_values"] = [value for row in rows for value in row["values"]]
    reply: Reply = _REPLY_TYPES.get(request.op, Done)(**item)
    return reply


def _info(item: _Object) -> InfoReply:
    if any(field.name not in item for field in fields(InfoReply)):
        raise OutdatedEngine(
            "the model repository was built by an older release of sdcp; build it again with "
            "`sdcp repo build`, and restart Triton on it"
        )
    known = {field.name: item[field.name] for field in fields(InfoReply)}
    known |= {name: bytes.fromhex(item[name]) for name in ("model", "tokenizer")}
    known |= {name: tuple(value) for name, value in known.items() if type(value) is list}
    return InfoReply(**known)


def _is_count(value: object) -> bool:
    return type(value) is int and value >= 0


class _Reader:
    """Hands each message, in order, its share of the q rows and KV pages."""

    def __init__(self, tensors: Tensors) -> None:
        self._ids, self._probs, self._kv = tensors.q_ids, tensors.q_probs, memoryview(tensors.kv)

    def kv(self, size: int) -> PageBytes:
        share, self._kv = self._kv[:size], self._kv[size:]
        return share

    def q(self, lengths: Any) -> SparseRows | None:
        if not (isinstance(lengths, list) and all(map(_is_count, lengths))):
            # Nothing says where the next request's rows start, and wrong rows would bias it.
            self._ids = self._ids[:0]
            raise BadBatch("q_lengths is not a list of lengths.")
        count = sum(lengths)
        ids, self._ids = self._ids[:count], self._ids[count:]
        probs, self._probs = self._probs[:count], self._probs[count:]
        if not len(ids) == len(probs) == count:
            raise BadBatch("The request lacks the q rows that q_lengths announces.")
        return SparseRows(lengths, ids, probs) if lengths else None
