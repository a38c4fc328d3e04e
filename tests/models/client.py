"""Calls an engine the way a gateway does, without Triton in between."""

import hashlib
import json
import struct

import numpy as np

from sdcp_models.calls import Message, decode, encode
from sdcp_models.engine import Engine


def positional(op, session, held, tokens, **fields):
    """A call that keeps `held` and extends with `tokens`."""
    prefix = hashlib.sha256(struct.pack(f"<{len(held)}i", *held)).hexdigest()
    place = {"session": session, "keep": len(held), "prefix": prefix, "tokens": list(tokens)}
    return {"op": op} | place | fields


def verify(session, held, tokens, draft=(), **fields):
    return positional("verify", session, held, tokens, **{"draft": list(draft), "rule": 1} | fields)


class Client:
    def __init__(self, model, **options):
        self.engine = Engine(model, **options)
        self.response = None

    def send(self, *calls, q_ids=(), q_probs=(), kv=()):
        body = json.dumps(calls).encode()
        rows = np.array(q_ids, np.int32), np.array(q_probs, np.float32)
        exchanges = decode(Message(body, *rows, np.array(kv, np.uint8)))
        self.engine.execute(exchanges)
        self.response = encode(exchanges)
        return json.loads(self.response.body)

    def call(self, call, **rows):
        [result] = self.send(call, **rows)
        return result

    def info(self):
        return self.call({"op": "info"})


def speculate(target, drafter, prompt, count, m=4):
    """At least `count` greedy tokens by drafting and verifying, and each round's `accepted`."""
    text, accepted = list(prompt), []
    target_keep = drafter_keep = 0
    while len(text) < len(prompt) + count:
        call = positional("draft", "s", text[:drafter_keep], text[drafter_keep:], m=m)
        draft = drafter.call(call)["tokens"]
        verdict = target.call(verify("s", text[:target_keep], text[target_keep:], draft))
        drafter_keep = len(text) + min(verdict["accepted"], len(draft) - 1)
        text += [*draft[: verdict["accepted"]], verdict["token"]]
        target_keep = len(text) - 1
        accepted.append(verdict["accepted"])
    return text[len(prompt) :], accepted
