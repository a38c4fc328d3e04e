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
    AdoptRequest,
    Done,
    DraftReply,
    DraftRequest,
    InfoReply,
    InfoRequest,
    Miss,
    PageBytes,
    Refusal,
    Reply,
    Request,
    SaveReply,
    SaveRequest,
    SparseRows,
    Unprepared,
    VerifyReply,
    VerifyRequest,
)
from sdcp_models.interface.tensors import BadBatch, Tensors, checked_request

_Object = dict[str, Any]

_OPTIONAL_LISTS = ("forced", "runners_up", "runner_up_confidences")


class OutdatedEngine(ValueError):
    """An `info` reply lacks fields. A built repository runs the engine of its own release."""

    def __str__(self) -> str:
        return (
            "the model repository was built by an older release of sdcp; build it again with "
            "`sdcp repo build`, and restart Triton on it"
        )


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
    members = _members(reply)
    if not isinstance(reply, AdoptReply) and members.get("reused") == 0:
        del members["reused"]
    match reply:
        case Miss():
            members["miss"] = True
        case Unprepared():
            members["unprepared"] = True
        case Refusal(code=None):
            del members["code"]
        case DraftReply():
            members = {k: v for k, v in members.items() if v or k not in _OPTIONAL_LISTS}
        case InfoReply():
            members |= {"model": reply.model.hex(), "tokenizer": reply.tokenizer.hex()}
        case VerifyReply():
            del members["logprob_ids"], members["logprob_values"]
            if reply.branch is None:
                del members["branch"]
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
        return Refusal(item["error"], item.get("code"))
    if item.get("miss"):
        return Miss()
    if item.get("unprepared"):
        return Unprepared()
    reused = item.get("reused", 0)
    match request:
        case InfoRequest():
            return _info(item)
        case SaveRequest():
            return SaveReply(reader.kv(item["kv_bytes"]))
        case AdoptRequest():
            return AdoptReply(item["held"], reused)
        case VerifyRequest():
            ids = [token for row in item.get("logprobs", ()) for token in row["ids"]]
            values = [value for row in item.get("logprobs", ()) for value in row["values"]]
            branch = item.get("branch")
            return VerifyReply(item["accepted"], item["token"], ids, values, reused, branch)
        case DraftRequest():
            q = reader.q(item["q_lengths"])
            lists = (item.get(name, []) for name in _OPTIONAL_LISTS)
            return DraftReply(item["tokens"], item["confidences"], q, reused, *lists)
    return Done(reused)


def _info(item: _Object) -> InfoReply:
    if any(field.name not in item for field in fields(InfoReply)):
        raise OutdatedEngine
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
