"""Times whole calls to the engine. A gateway sees these times plus the Triton server's own."""

import gc
import timeit
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import median
from typing import Any

import numpy as np
import torch

from sdcp_models.backends.runner import LoadedModel
from sdcp_models.engine.engine import Engine
from sdcp_models.gpu_check.subject import execute, position
from sdcp_models.interface.messages import (
    GREEDY,
    SHARED_NOISE,
    DraftRequest,
    ExtendRequest,
    Request,
    SamplingParams,
    VerifyRequest,
)

_PROBE_BYTES = 2 << 30  # The probe is far larger than any cache.
_DRAFTS = 4
_SAMPLING = {
    "greedy": None,
    "sampled": SamplingParams(temperature=0.8),
    "top-p": SamplingParams(temperature=0.8, top_p=0.9),
}


@dataclass(frozen=True, slots=True)
class Workload:
    context_tokens: int = 512
    batch_sizes: tuple[int, ...] = (1, 8, 64)
    prompt_tokens: int = 4096
    chunk_sizes: tuple[int, ...] = (128, 1024)
    repeats: int = 30


def bytes_per_s(device: torch.device) -> float:
    """Measure memory bandwidth as the better of a read and a copy, whose bytes count both ways."""
    memory = torch.rand(_PROBE_BYTES // 4, device=device)
    first, second = memory.chunk(2)

    def often(action: Callable[[], object]) -> None:
        for _ in range(20):
            action()
        torch.cuda.synchronize(device)

    actions = memory.sum, partial(first.copy_, second)
    return 20 * _PROBE_BYTES / min(_median_s(partial(often, action), 5) for action in actions)


def decode_times(model: LoadedModel, workload: Workload) -> Iterator[tuple[str, float]]:
    """Yield the name and seconds of each kind of decoding call. No sessions share pages."""
    engine, rng = Engine(model), np.random.default_rng(0)
    shape = max(workload.batch_sizes), workload.context_tokens
    texts = rng.integers(model.vocab, size=shape).tolist()
    execute(engine, *(ExtendRequest(**position(str(i), text, 0)) for i, text in enumerate(texts)))
    positions = [position(str(i), text, len(text) - 1) for i, text in enumerate(texts)]

    def noise_keys(count: int) -> list[int]:
        return list(rng.integers(2**63, size=count).tolist())

    def verify(where: dict[str, Any], sampling: SamplingParams | None, m: int) -> Request:
        draft = rng.integers(model.vocab, size=m).tolist()
        if sampling is None:
            return VerifyRequest(**where, draft=draft, rule=GREEDY)
        keys = noise_keys(m + 1)
        return VerifyRequest(
            **where, draft=draft, rule=SHARED_NOISE, sampling=sampling, noise_keys=keys
        )

    def draft(where: dict[str, Any], sampling: SamplingParams | None) -> Request:
        return DraftRequest(**where, m=_DRAFTS, sampling=sampling, noise_keys=noise_keys(_DRAFTS))

    def timed(requests: Sequence[Request]) -> float:
        return _median_s(partial(execute, engine, *requests), workload.repeats)

    for size in workload.batch_sizes:
        batch = positions[:size]
        yield f"decode, greedy, batch {size}", timed([verify(p, None, 0) for p in batch])
        for name, sampling in _SAMPLING.items():
            requests = [verify(where, sampling, _DRAFTS) for where in batch]
            yield f"verify {_DRAFTS} drafts, {name}, batch {size}", timed(requests)
        for name, sampling in _SAMPLING.items():
            requests = [draft(where, sampling) for where in batch]
            yield f"draft step, {name}, batch {size}", timed(requests) / _DRAFTS


def prefill_times(model: LoadedModel, workload: Workload) -> Iterator[tuple[int, float]]:
    """Yield each chunk size, and the seconds that the whole prompt takes at one call a chunk."""
    engine = Engine(model)
    prompt = np.random.default_rng(0).integers(model.vocab, size=workload.prompt_tokens).tolist()

    def prefill(chunks: Sequence[Request]) -> None:
        for chunk in chunks:
            execute(engine, chunk)

    for size in workload.chunk_sizes:
        starts = range(0, len(prompt), size)
        chunks = [ExtendRequest(**position("s", prompt[: at + size], at)) for at in starts]
        yield size, _median_s(partial(prefill, chunks), max(1, workload.repeats // 6))


def _median_s(action: Callable[[], object], repeats: int) -> float:
    # timeit would turn off the garbage collector, which a server pays for too.
    return median(timeit.repeat(action, gc.enable, repeat=repeats, number=1))
