"""Times whole engine calls, as a gateway would see them less Triton's own cost."""

import time
from collections.abc import Callable
from functools import partial
from statistics import median

import torch

from sdcp_models.engine import Engine
from sdcp_models.gpu.check.subject import Subject, exchange
from sdcp_models.sampling import Profile

_PROBE_BYTES = 2 << 30  # far more than any cache holds
_CONTEXT = 512
_DRAFT_STEPS = 8


def bytes_per_s(device: torch.device) -> float:
    """The better of a plain read and a copy, which counts its bytes both ways."""
    memory = torch.ones(_PROBE_BYTES // 4, device=device)
    first, second = memory.chunk(2)

    def often(action: Callable[[], object]) -> None:
        for _ in range(20):
            action()
        torch.cuda.synchronize(device)

    actions = memory.sum, partial(first.copy_, second)
    return 20 * _PROBE_BYTES / min(_median_s(partial(often, action), 5) for action in actions)


def call_times(subject: Subject, repeats: int = 30) -> dict[str, float]:
    """Seconds, for one session of _CONTEXT tokens."""
    engine, text = Engine(subject.model), subject.texts[0][:_CONTEXT]
    engine.execute([exchange("s", text, 0, draft=[], rule=1)])

    def timed(**fields: object) -> float:
        def call() -> None:
            engine.execute([exchange("s", text, len(text) - 1, **fields)])

        return _median_s(call, repeats)

    sampled = {"sampling": Profile(temperature=0.8), "draws": [0.5] * _DRAFT_STEPS}
    noisy = {"sampling": Profile(temperature=0.8), "rule": 65280, "noise_keys": [1] * 5}
    return {
        **{f"verify {n} rows": timed(draft=[1] * (n - 1), rule=1) for n in (1, 5, 16, 64)},
        "verify 5 rows, sampled": timed(draft=[1] * 4, **noisy),
        "draft step, greedy": timed(m=_DRAFT_STEPS) / _DRAFT_STEPS,
        "draft step, sampled": timed(m=_DRAFT_STEPS, **sampled) / _DRAFT_STEPS,
    }


def _median_s(action: Callable[[], None], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        action()
        times.append(time.perf_counter() - started)
    return median(times)
