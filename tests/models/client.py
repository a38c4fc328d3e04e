"""Calls an engine the way a gateway does, without Triton in between."""

import hashlib
import json
import struct
import time

import numpy as np

from sdcp_models.engine.engine import Engine
from sdcp_models.interface import as_arrays, as_json, wire
from sdcp_models.interface.tensors import Tensors


def positional(op, session, held, tokens, **fields):
    """A call that keeps `held` and extends with `tokens`."""
    prefix = hashlib.sha256(struct.pack(f"<{len(held)}i", *held)).hexdigest()
    place = {"session": session, "keep": len(held), "prefix": prefix, "tokens": list(tokens)}
    return {"op": op} | place | fields


def verify(session, held, tokens, draft=(), **fields):
    return positional("verify", session, held, tokens, **{"draft": list(draft), "rule": 1} | fields)


def prepare(name, **params):
    return {"op": "prepare", "name": name, "params": params}


class Recorder:
    """A runner that notes the span lengths of each pass."""

    def __init__(self, runner):
        self.runner, self.max_rows, self.passes = runner, runner.max_rows, []

    def forward(self, spans, drawn=None):
        self.passes.append([len(span.tokens) for span in spans])
        return self.runner.forward(spans, drawn)


class Client:
    """Calls and results are those of the JSON encoding. With `arrays`, a batch that a gateway
    would send as arrays also makes the trip through that encoding, there and back.
    """

    def __init__(self, model, arrays=False, **options):
        self._arrays = arrays
        self.engine = model if hasattr(model, "execute") else Engine(model, **options)
        self.response = None

    def send(self, *calls, q_ids=(), q_probs=(), kv=b""):
        body = json.dumps(calls).encode()
        rows = np.array(q_ids, np.int32), np.array(q_probs, np.float32)
        requests = wire.decode_requests(Tensors(body, *rows, kv))
        readable = all(hasattr(request, "op") for request in requests)
        # A number too large for an array is tested in JSON alone.
        if (
            self._arrays
            and readable
            and as_arrays.can_carry(requests)
            and b"%d" % 2**70 not in body
        ):
            sent = as_arrays.encode(requests)
            returned = wire.encode_replies(self.engine.execute(wire.decode_requests(sent)), sent)
            replies = wire.decode_replies(returned, requests)
        else:
            replies = self.engine.execute(requests)
        self.response = as_json.encode_replies(replies)
        return json.loads(self.response.body)

    def call(self, call, **rows):
        [result] = self.send(call, **rows)
        return result

    def info(self):
        return self.call({"op": "info"})

    def prepare(self, prompt, **params):
        """Wait for these processors, and return the fields with which a call uses them."""
        name = json.dumps(params)
        while (result := self.call(prepare(name, **params))).get("unprepared"):
            time.sleep(0.005)
        assert result == {}
        return {"processors": name, "prompt_tokens": len(prompt)}


def speculate(target, drafter, prompt, count, m=4, **fields):
    """At least `count` greedy tokens by drafting and verifying, and each round's `accepted`."""
    text, accepted = list(prompt), []
    target_keep = drafter_keep = 0
    while len(text) < len(prompt) + count:
        call = positional("draft", "s", text[:drafter_keep], text[drafter_keep:], m=m, **fields)
        draft = drafter.call(call)["tokens"]
        verdict = target.call(verify("s", text[:target_keep], text[target_keep:], draft, **fields))
        drafter_keep = len(text) + min(verdict["accepted"], len(draft) - 1)
        text += [*draft[: verdict["accepted"]], verdict["token"]]
        target_keep = len(text) - 1
        accepted.append(verdict["accepted"])
    return text[len(prompt) :], accepted
