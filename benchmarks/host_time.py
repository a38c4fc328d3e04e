"""What a batch costs the model server apart from its forward pass.

The batch is one round of 64 sessions with four drafted tokens each, after prompts of 500 tokens.
The runner computes nothing, and returns fixed logits. The figure is the CPU time from the request's
bytes to the reply's bytes. To compare two checkouts, run this in each by turns.
"""

import json
import time
from statistics import median

import numpy as np
import torch

from sdcp_models.backends.runner import LoadedModel
from sdcp_models.engine.engine import Engine
from sdcp_models.interface import as_arrays, wire
from sdcp_models.interface.hashes import PrefixHash
from sdcp_models.interface.messages import SamplingParams, SparseRows, VerifyReply, VerifyRequest

SESSIONS, DRAFT, PROMPT_TOKENS, ROUNDS, RUNS = 64, [7, 7, 7, 3], 500, 20, 3
# The default models have the larger vocabulary. With the smaller, reading logits costs nothing.
WORKLOADS = [(1, 49152), (1, 64), (2, 64), (65280, 64)]


class EmptyRunner:
    max_rows = 1 << 16

    def __init__(self, vocab):
        self._logits = torch.randn(SESSIONS * (len(DRAFT) + 1), vocab)
        self._logits[:, 7] = 30

    def forward(self, spans, drawn=None):
        return self._logits[: sum(span.logit_rows for span in spans)]


def verify_request(session, text, keep, rule):
    fields = {"sampling": SamplingParams(temperature=0.8) if rule != 1 else None}
    if rule == 2:
        ids = np.tile(np.arange(32, dtype=np.int32), len(DRAFT))
        q = SparseRows([32] * len(DRAFT), ids, np.full(len(ids), 1 / 32, np.float32))
        fields |= {"accept_draws": [0.5] * 4, "token_draws": [0.5] * 5, "q": q}
    if rule == 65280:
        fields["noise_keys"] = [2**63 + session] * 5
    name, prefix = str(session), PrefixHash().of(text, keep)
    return VerifyRequest(name, keep, prefix, text[keep:], name, draft=DRAFT, rule=rule, **fields)


def batch_ms(rule, vocab):
    sizes = {
        "vocab": vocab,
        "context": 4096,
        "pages_total": 8192,
        "weight_bytes": 0,
        "page_bytes": 1,
    }
    model = LoadedModel(EmptyRunner(vocab), None, **sizes, kv_format="")
    engine = Engine(model)
    text, keep, times = [1] * PROMPT_TOKENS, 0, []
    for _ in range(1 + ROUNDS):
        sent = as_arrays.encode([verify_request(i, text, keep, rule) for i in range(SESSIONS)])
        started = time.process_time()
        reply = wire.encode_replies(engine.execute(wire.decode_requests(sent)), sent)
        times.append(1000 * (time.process_time() - started))
        assert as_arrays.decode_replies(reply) == [VerifyReply(accepted=3, token=7)] * SESSIONS
        text += [7] * 4
        keep = len(text) - 1
    return median(times[1:])  # The first batch is the prefill.


def main():
    torch.set_num_threads(1)
    report = {}
    for rule, vocab in WORKLOADS:
        times = [batch_ms(rule, vocab) for _ in range(RUNS)]
        report[f"rule {rule}, vocabulary {vocab}"] = {
            "median, ms a batch": round(median(times), 1),
            "each run, ms": " ".join(f"{ms:.1f}" for ms in times),
        }
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
