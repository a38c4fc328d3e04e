"""The statistics of a verifier's committed rounds, for the live page and for the metrics.

A proposal of four tokens touches eleven counters, and each update takes a lock. So proposals with
the same outcome are first counted together, and reach those counters when the metrics are read.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from sdcp.protocol.extensions.activity import MAX_ROUNDS, Alone, RoundSummary
from sdcp.protocol.stored.records import Record, Round
from sdcp.protocol.wire.messages import LADDER, Action
from sdcp.runtime import metrics
from sdcp.runtime.node import now

_unreported: Counter[tuple[str, int, int]] = Counter()
"""Counts of proposals that the metrics lack, keyed by drafter, length and tokens accepted."""


@dataclass(frozen=True, slots=True)
class Counts:
    """The sums over all of a verifier's sessions since it started."""

    totals: Counter[str] = field(default_factory=Counter)
    """Counts of tokens, rounds and time, keyed by the fields of the `Totals` message."""
    alone: Counter[str] = field(default_factory=Counter)
    """Counts of self-decoded tokens, keyed by the reason for having no drafter."""


class Journal:
    def __init__(self, counts: Counts, earlier: Iterable[Record]) -> None:
        self._counts = counts
        self._entries = [record.summary() for record in earlier if isinstance(record, Round)]
        self._last_drafter: str | None = None
        self._last_at = now()

    def add(self, record: Round, alone: Alone, plain_step_s: float, guessed: bool) -> None:
        """Note a committed round, beside the estimated time of a pass without drafts.

        `alone` says why a self-decoded round had no drafter, and `guessed` that the estimate comes
        from far larger passes. Only a round that follows another of the same drafter is timed,
        because any other may have waited for an assignment.
        """
        count_round(record)
        verdict, totals = record.verdict, self._counts.totals
        tokens, committed_at = len(verdict.emitted), now()
        us, drafter = round(1e6 * (committed_at - self._last_at)), _drafter_of(record)
        self._entries.append(record.summary(us, None if drafter else alone.value))
        totals["tokens"] += tokens
        totals["proposed"] += record.m
        totals["accepted"] += verdict.accepted
        if drafter is None:
            self._counts.alone[alone.value] += tokens
        if drafter and drafter == self._last_drafter:
            plain_us = round(1e6 * plain_step_s * tokens)
            totals["timed_rounds"] += 1
            totals["timed_tokens"] += tokens
            totals["timed_us"] += us
            totals["plain_us"] += plain_us
            totals["guessed_rounds"] += guessed
            metrics.timed_round_seconds.inc(us / 1e6)
            metrics.timed_plain_seconds.inc(plain_us / 1e6)
        self._last_drafter, self._last_at = drafter, committed_at

    def rounds_from(self, start: int) -> list[RoundSummary]:
        return list(map(RoundSummary.of, self._entries[start - 1 : start - 1 + MAX_ROUNDS]))


def _drafter_of(record: Round) -> str | None:
    return record.drafter or ("head" if record.m else None)


def count_round(record: Round) -> None:
    verdict = record.verdict
    metrics.generation_tokens.inc(len(verdict.emitted))
    if (drafter := _drafter_of(record)) is None:
        metrics.self_decoded_tokens.inc(len(verdict.emitted))
        return
    _unreported[drafter, record.m, verdict.accepted] += 1
    metrics.draft_length.observe(record.m)
    if record.drafter and verdict.action in LADDER:
        metrics.escalations.labels(Action(verdict.action).name.lower()).inc()


def report_proposals() -> None:
    for (drafter, m, accepted), proposals in _unreported.items():
        metrics.drafts.labels(drafter).inc(proposals)
        metrics.draft_tokens.labels(drafter).inc(proposals * m)
        metrics.accepted_tokens.labels(drafter).inc(proposals * accepted)
        for position in range(m):
            metrics.draft_tokens_at.labels(position).inc(proposals)
            metrics.accepted_tokens_at.labels(position).inc(proposals * (position < accepted))
    _unreported.clear()
