"""What a batch costs the model server apart from its forward pass, here and in the earlier release.

The batch is one round of 64 sessions with four drafted tokens each, after prompts of 500 tokens.
The runner computes nothing, and returns fixed logits. The figure is the CPU time from the request's
bytes to the reply's bytes. The releases take turns, each in a process of its own.
"""

import hashlib
import json
import struct
import subprocess
import sys
import time
from statistics import median

import numpy as np
import torch

from sdcp_models.backends.runner import LoadedModel
from sdcp_models.engine.engine import Engine

SESSIONS, DRAFT, PROMPT_TOKENS, ROUNDS, TURNS = 64, [7, 7, 7, 3], 500, 20, 3
# The default models have the larger vocabulary. With the smaller, reading logits costs nothing.
WORKLOADS = [(1, 49152), (1, 64), (2, 64), (65280, 64)]


class EmptyRunner:
    max_rows = 1 << 16

    def __init__(self, vocab):
        self._logits = torch.randn(SESSIONS * (len(DRAFT) + 1), vocab)
        self._logits[:, 7] = 30

    def forward(self, spans, drawn=None):
        return self._logits[: sum(span.logit_rows for span in spans)]


def server(engine):
    """Returns functions that encode JSON calls as this release's gateway would, answer the encoded
    batch, and read the answer.
    """
    try:
        from sdcp_models.interface import as_arrays, as_json, tensors, wire
    except ImportError:
        from sdcp_models.calls import Message, decode, encode

        def answer(message):
            engine.execute(exchanges := decode(message))
            return encode(exchanges)

        return Message, answer, lambda reply: json.loads(reply.body)

    return (
        lambda *parts: as_arrays.encode(wire.decode_requests(tensors.Tensors(*parts))),
        lambda sent: wire.encode_replies(engine.execute(wire.decode_requests(sent)), sent),
        lambda reply: json.loads(as_json.encode_replies(as_arrays.decode_replies(reply)).body),
    )


def verify_call(session, text, keep, rule):
    prefix = hashlib.sha256(struct.pack(f"<{keep}i", *text[:keep])).hexdigest()
    call = {"op": "verify", "session": str(session), "scope": str(session), "keep": keep}
    call |= {"prefix": prefix, "tokens": text[keep:], "draft": DRAFT, "rule": rule}
    if rule == 2:
        call |= {"accept_draws": [0.5] * 4, "token_draws": [0.5] * 5, "q_lengths": [32] * 4}
    if rule == 65280:
        call["noise_keys"] = [2**63 + session] * 5
    return call | {"sampling": {"temperature": 0.8} if rule != 1 else None}


def batch_ms(rule, vocab):
    sizes = {
        "vocab": vocab,
        "context": 4096,
        "pages_total": 8192,
        "weight_bytes": 0,
        "page_bytes": 1,
    }
    model = LoadedModel(EmptyRunner(vocab), None, torch.device("cpu"), False, **sizes, kv_format="")
    encode, answer, read = server(Engine(model))
    ids = np.tile(np.arange(32, dtype=np.int32), SESSIONS * len(DRAFT) * (rule == 2))
    text, keep, times = [1] * PROMPT_TOKENS, 0, []
    for _ in range(1 + ROUNDS):
        calls = [verify_call(session, text, keep, rule) for session in range(SESSIONS)]
        sent = encode(json.dumps(calls).encode(), ids, np.full(len(ids), 1 / 32, np.float32))
        started = time.process_time()
        reply = answer(sent)
        times.append(1000 * (time.process_time() - started))
        assert read(reply) == [{"accepted": 3, "token": 7}] * SESSIONS
        text += [7] * 4
        keep = len(text) - 1
    return median(times[1:])  # the first batch is the prefill


def main():
    from tests.compatibility.release import COMMIT, release_python

    pythons = {"this checkout": sys.executable, COMMIT: release_python()}
    runs = {name: [] for name in pythons}
    for _ in range(TURNS):
        for name, python in pythons.items():
            runs[name].append(json.loads(subprocess.check_output([python, __file__, "--measure"])))
    report = {
        f"rule {rule}, vocabulary {vocab}, ms a batch": {
            name: round(median(run[index] for run in own), 1) for name, own in runs.items()
        }
        for index, (rule, vocab) in enumerate(WORKLOADS)
    }
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    if "--measure" in sys.argv:
        torch.set_num_threads(1)
        print(json.dumps([batch_ms(*workload) for workload in WORKLOADS]))
    else:
        main()
