"""The checks of the GPU's results. Each returns what it found and the most that it allows."""

import warnings
from collections.abc import Callable
from itertools import cycle, product
from operator import ne
from typing import get_args

import numpy as np
import torch
from torch import Tensor

from sdcp_models.backends.runner import Span
from sdcp_models.engine.engine import Engine
from sdcp_models.gpu_check.subject import TAIL, Subject, execute, position
from sdcp_models.interface.messages import (
    ACCEPT_ALL,
    GREEDY,
    SAMPLING,
    SHARED_NOISE,
    AcceptanceRule,
    DraftRequest,
    SamplingParams,
    SparseRows,
    VerifyRequest,
)
from sdcp_models.kv.pages import pages_for
from sdcp_models.sampling.rows import DraftRows, VerifyRows
from sdcp_models.sampling.sampler import fetch, sample

Finding = tuple[float, float]


def _pages(subject: Subject, number: int) -> list[int]:
    """Return the pages of one of four test texts, interleaved with the others' and descending."""
    count = pages_for(max(subject.shape.text_lengths))
    return [4 * page + number for page in reversed(range(count))]


def _head(subject: Subject, number: int) -> Span:
    return Span(subject.texts[number][:-TAIL], 0, _pages(subject, number), 0)


def _tail(subject: Subject, number: int, pages: list[int] | None = None) -> Span:
    text = subject.texts[number]
    return Span(text[-TAIL:], len(text) - TAIL, pages or _pages(subject, number), TAIL)


def _distance(first: Tensor, second: Tensor) -> float:
    return float((first - second).abs().max())


def reference(subject: Subject) -> Finding:
    logits = [subject.run(span(subject, number)) for number in range(3) for span in (_head, _tail)]
    return _distance(torch.cat(logits), subject.expected), subject.tolerance


def batching(subject: Subject) -> Finding:
    subject.run(_head(subject, 0), _head(subject, 2))
    whole = Span(subject.texts[1], 0, _pages(subject, 3), TAIL)
    logits = subject.run(_tail(subject, 0), whole, _tail(subject, 2))
    return _distance(logits, subject.expected), subject.tolerance


def rollback(subject: Subject) -> Finding:
    tail = _tail(subject, 1)
    subject.run(_head(subject, 1))
    straight = subject.run(tail)
    subject.run(Span([1] * (TAIL + 3), tail.start, tail.pages, 0))
    return _distance(subject.run(tail), straight), 0


def graphs(subject: Subject) -> Finding:
    runner, text, pages = subject.runner, subject.texts[0], _pages(subject, 0)
    recorded, distances = runner.graphs, []
    sizes = {size - spare for size in recorded for spare in (0, 1)} - {0}
    subject.run(_head(subject, 0))
    for rows in sorted(size for size in sizes if size <= subject.shape.largest_graph):
        span = Span(text[:rows], min(len(text) // 2, len(text) - rows), pages, rows)
        replayed = subject.run(span)
        runner.graphs = {}
        distances.append((replayed - subject.run(span)).abs().max())
        runner.graphs = recorded
    return float(torch.stack(distances).max()), subject.tolerance


def moved_pages(subject: Subject) -> Finding:
    pool, head, elsewhere = subject.model.pool, _head(subject, 1), _pages(subject, 3)[::-1]
    assert pool is not None
    subject.run(head)
    count = pages_for(len(head.tokens))
    pool.write(elsewhere[:count], np.concatenate(pool.read(head.pages[:count])))
    moved = subject.run(_tail(subject, 1, elsewhere))
    return _distance(moved, subject.run(_tail(subject, 1))), 0


def sampling(subject: Subject) -> Finding:
    rng = np.random.default_rng(0)
    profiles = [
        SamplingParams(),
        SamplingParams(temperature=0.7, top_k=50),
        SamplingParams(top_p=0.9),
    ]
    differing = 0
    # Which filters a batch holds decides the code that runs, so each goes alone and then all mix.
    for rule, mix in product(
        get_args(AcceptanceRule), [*([profile] for profile in profiles), profiles]
    ):
        logits = subject.expected[rng.permutation(len(subject.expected))[:12]]
        # In a flat row, a GPU's float32 would often move a draw to the neighbouring token.
        logits = logits * (6 / logits.std())
        ours, cpus = (_sampled_tokens(own, rule, mix) for own in (logits, logits.cpu()))
        differing += sum(map(ne, ours, cpus))
    return differing, 0


def _sampled_tokens(
    logits: Tensor, rule: AcceptanceRule, profiles: list[SamplingParams]
) -> list[object]:
    """Return the tokens that verifying and drafting pick from these logits with a fixed seed."""
    rng = np.random.default_rng(0)
    verified, drafted = [], []
    for best, profile in zip(logits.argmax(1).tolist(), cycle(profiles)):
        draws, keys = rng.random(3).tolist(), rng.integers(2**64, size=2, dtype=np.uint64).tolist()
        q = SparseRows([2], np.array([best, best ^ 1], np.int32), np.array([0.9, 0.1], np.float32))
        verified.append(
            VerifyRows(rule, [best], profile, draws[:2], keys, accept_draws=draws[2:], q=q)
        )
        drafted.append(
            DraftRows(GREEDY if rule == ACCEPT_ALL else rule, [], profile, draws[:1], keys[:1])
        )
    queued = [sample(logits.repeat_interleave(2, 0), verified), sample(logits, drafted)]
    fetch(queued, logits.device)
    return [*(rows.verdict for rows in verified), *(rows.tokens[0].token for rows in drafted)]


def speculation(subject: Subject) -> Finding:
    engine, text, keep = Engine(subject.model), list(subject.texts[2]), 0
    for _ in range(3):
        [drafted] = execute(
            engine, DraftRequest(**position("drafter", text, max(0, keep - 1)), m=3)
        )
        verify = VerifyRequest(**position("target", text, keep), draft=drafted.tokens, rule=GREEDY)
        [verdict] = execute(engine, verify)
        text += [*drafted.tokens[: verdict.accepted], verdict.token]
        keep = len(text) - 1
    output = text[len(subject.texts[2]) :]
    rows = subject.reference(text[:-1], len(output))
    shortfalls = rows.amax(1) - rows[range(len(output)), output]
    return float(shortfalls.max()), 2 * subject.tolerance


def synchronisations(subject: Subject) -> Finding:
    a, b, c, d = (position(session, subject.texts[2], 0) for session in "abcd")
    profile = SamplingParams(top_k=50, top_p=0.9)
    requests = (
        DraftRequest(**a, m=3, sampling=profile, draws=[0.5] * 3),
        VerifyRequest(
            **b, draft=[], rule=SAMPLING, sampling=profile, token_draws=[0.5], logprobs=2
        ),
        DraftRequest(**c, m=2),
        VerifyRequest(**d, draft=[1], rule=SHARED_NOISE, noise_keys=[1, 2]),
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            execute(Engine(subject.model), *requests)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(warning.message) for warning in caught), 1


Check = Callable[[Subject], Finding]
CHECKS: dict[Check, str] = {
    reference: "Each text alone, against float32 transformers: logits differ by",
    batching: "A prefill between two verifications in one pass: logits differ by",
    rollback: "After a wrong turn that is rolled back: logits differ by",
    graphs: "Every bucket, full and with a row of padding, against eager mode: logits differ by",
    moved_pages: "On pages that have been to the host and back: logits differ by",
    speculation: (
        "Greedy rounds of drafting and verifying: a token falls short of the reference's best by"
    ),
}
"""Each check, and the words that the report prints before its finding."""
GPU_CHECKS: dict[Check, str] = {
    sampling: "Every rule and profile, against the CPU on the same logits: tokens that differ,",
    synchronisations: "A call that drafts, samples and verifies waits for the device this often:",
}
