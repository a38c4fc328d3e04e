"""Checks the vLLM that is installed, through the engine that a verifier would use."""

import random
import statistics
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from transformers import LlamaConfig

from sdcp_models.backends.trial import in_float32, stock_logits
from sdcp_models.backends.vllm.runner import VllmRunner
from sdcp_models.engine.engine import Engine
from sdcp_models.gpu_check.subject import Shape, execute, position, random_model, save_checkpoint
from sdcp_models.interface.messages import SAMPLING, SamplingParams, SparseRows, VerifyRequest
from sdcp_models.loading.load import load

_DRAFTS = 4
_PROMPT_TOKENS = 120
_ROUNDS = 15
"""Enough rounds to cross a block of any usual size."""
_BEST = 20
_FLAT = SamplingParams(temperature=1000)
"""At this temperature, rule 2 accepts any token with a draw of 0, and none with a draw near 1."""


def findings(
    shape: Shape, device: torch.device, python: Path, flags: str
) -> Iterator[tuple[bool, str]]:
    """Load a random model on vLLM, and check rounds that accept each number of their drafts."""
    stock = random_model(LlamaConfig(**shape.settings), shape.dtype, device)
    with TemporaryDirectory() as folder:
        save_checkpoint(stock, folder)
        options = {"engine": "vllm", "engine_args": flags, "vllm_python": str(python)}
        model = load(folder, kv_mb=shape.kv_mb, device=str(device), **options)
    runner, engine, rng = model.runner, Engine(model), random.Random(0)
    assert isinstance(runner, VllmRunner)
    text, keep = rng.choices(range(model.vocab), k=_PROMPT_TOKENS), 0
    rows, seconds, computed = [], [], []
    with closing(runner.process):
        for number in range(_ROUNDS):
            draft, accepted = rng.choices(range(model.vocab), k=_DRAFTS), number % (_DRAFTS + 1)
            request = VerifyRequest(
                **position("check", text, keep),
                draft=draft,
                rule=SAMPLING,
                sampling=_FLAT,
                accept_draws=[0.0] * accepted + [0.999] * (_DRAFTS - accepted),
                token_draws=[rng.random()] * (_DRAFTS + 1),
                q=SparseRows.one_hot(draft),
                logprobs=_BEST,
            )
            before, began = runner.tokens_computed, time.perf_counter()
            (reply,) = execute(engine, request)
            seconds.append(time.perf_counter() - began)
            computed.append(runner.tokens_computed - before)
            rows += reply.logprobs()
            text += [*draft[: reply.accepted], reply.token]
            keep = len(text) - 1

    ids, found = (torch.tensor(column) for column in zip(*rows, strict=True))

    def reference() -> torch.Tensor:
        return stock_logits(stock, text[:-1], device, len(rows)).cpu().log_softmax(1).gather(1, ids)

    rounded = reference()
    with in_float32(stock):
        expected = reference()
    error, tolerance = (
        float((found - expected).abs().max()),
        2 * float((rounded - expected).abs().max()),
    )
    yield (
        error <= tolerance,
        f"The largest error in a logprob is {error:.3g}, of {tolerance:.3g} allowed",
    )
    most = max(computed[1:])
    yield most == _DRAFTS + 1, f"A round of {_DRAFTS} drafts computes up to {most} tokens"
    yield True, f"With logprobs, it takes {1e3 * statistics.median(seconds):.2f} ms"
