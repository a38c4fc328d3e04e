"""The host's time for a pass on vLLM's real scheduler, with a model that computes nothing.

It needs the environment that `make test-engines` installs.
"""

import os
import random
import subprocess
import time
from contextlib import closing
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
import torch
from transformers import LlamaConfig

from sdcp.cluster.local.triton_server import VLLM_ON_LOOPBACK
from sdcp_models.backends.runner import CPU
from sdcp_models.engine.engine import Engine
from sdcp_models.gpu_check.subject import random_model, save_checkpoint
from sdcp_models.interface.hashes import PrefixHash
from sdcp_models.interface.messages import (
    SAMPLING,
    ReleaseAllRequest,
    SamplingParams,
    SparseRows,
    VerifyRequest,
)
from sdcp_models.loading.load import load
from tests.engines.models import VLLM_PYTHON, vllm

VOCAB, SESSIONS, DRAFTS, Q_ENTRIES, STEPS = 128_000, 64, 4, 32, 200
FLAGS = "--worker-cls benchmarks.empty_vllm.EmptyWorker --max-num-batched-tokens 8192"
SHAPE = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
SHAPE |= {"num_attention_heads": 1, "vocab_size": VOCAB, "max_position_embeddings": 70_000}


class Session:
    def __init__(self, name, length):
        self.name, self.keep, self.hash = name, 0, PrefixHash()
        self.text = random.choices(range(VOCAB), k=length)

    def request(self):
        ids = np.tile(np.arange(Q_ENTRIES, dtype=np.int32), DRAFTS)
        self.draft = random.choices(range(Q_ENTRIES), k=DRAFTS)
        return VerifyRequest(
            *(
                self.name,
                self.keep,
                self.hash.of(self.text, self.keep),
                self.text[self.keep :],
                "s",
            ),
            draft=self.draft,
            rule=SAMPLING,
            sampling=SamplingParams(0.8),
            accept_draws=[random.random() * 0.7 for _ in range(DRAFTS)],
            token_draws=[random.random() for _ in range(DRAFTS + 1)],
            q=SparseRows([Q_ENTRIES] * DRAFTS, ids, np.full(len(ids), 1 / Q_ENTRIES, np.float32)),
        )

    def commit(self, reply):
        self.text += [*self.draft[: reply.accepted], reply.token]
        self.keep = len(self.text) - 1


def pass_s(engine, *batches):
    """Return the median time of each batch's pass. The batches take turns."""
    seconds = [[] for _ in batches]
    for _ in range(STEPS):
        for sessions, own in zip(batches, seconds, strict=True):
            requests, began = [session.request() for session in sessions], time.perf_counter()
            replies = engine.execute(requests)
            own.append(time.perf_counter() - began)
            for session, reply in zip(sessions, replies, strict=True):
                session.commit(reply)
    return list(map(median, seconds))


def bytes_moved(engine, process, sessions):
    call, sizes = process.call, []

    def counting(*message):
        result = call(*message)
        sizes.append(len(ForkingPickler.dumps((message, result))))
        return result

    process.call = counting
    engine.execute([session.request() for session in sessions])
    process.call = call
    return sum(sizes)


def own_step_s(folder):
    command = [VLLM_PYTHON, "-m", "benchmarks.empty_vllm", folder, SESSIONS, DRAFTS, STEPS]
    output = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True)
    return float(output.stdout.partition("STEP_S")[2].split()[0])


def main():
    os.environ.update(VLLM_ON_LOOPBACK, PYTHONPATH=str(Path(__file__).parents[1]))
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_LOGGING_LEVEL="ERROR")
    os.environ.update(
        VLLM_CPU_OMP_THREADS_BIND="nobind", VLLM_NO_USAGE_STATS="1", OMP_NUM_THREADS="1"
    )
    with TemporaryDirectory() as folder:
        save_checkpoint(random_model(LlamaConfig(**SHAPE), torch.float32, CPU), folder)
        theirs_s = own_step_s(folder)
        model = load(folder, kv_mb=64, threads=1, **vllm(flags=FLAGS))
    with closing(model.runner.process) as process:
        engine, sessions = Engine(model), [Session(str(n), 100) for n in range(SESSIONS)]
        (ours_s,), moved = pass_s(engine, sessions), bytes_moved(engine, process, sessions)
        engine.execute([ReleaseAllRequest("")])
        short_s, long_s = pass_s(engine, [Session("short", 2000)], [Session("long", 64_000)])
    print(f"{SESSIONS} sessions with {DRAFTS} drafts, sampled without top_k:")
    print(f"  ours {1e3 * ours_s:.2f} ms and {moved / 1000:.0f} KB, vLLM's {1e3 * theirs_s:.2f} ms")
    print(
        f"One session's round: {1e3 * short_s:.2f} ms at 2,000 tokens, {1e3 * long_s:.2f} at 64,000"
    )


if __name__ == "__main__":
    main()
