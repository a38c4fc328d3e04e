"""What the live page shows of a verifier: each session's rounds, and their running totals."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from sdcp import metrics
from sdcp.protocol.activity import MAX_ROUNDS, Alone, RoundSummary
from sdcp.protocol.messages import Action
from sdcp.protocol.records import Record, Round
from sdcp.roles.node import now


@dataclass(frozen=True, slots=True)
class Ledger:
    totals: Counter[str] = field(default_factory=Counter)
    alone: Counter[str] = field(default_factory=Counter)


class _Entry(NamedTuple):
    """Far smaller than the message that it becomes."""

    epoch: int
    drafter: str | None
    m: int
    accepted: int
    emitted: int
    action: int
    us: int | None
    alone: str | None


class Journal:
    def __init__(self, ledger: Ledger, earlier: Iterable[Record]) -> None:
        self.alone = Alone.UNKNOWN  # the reason for the current period
        self._ledger = ledger
        self._entries = [_entry(record) for record in earlier if isinstance(record, Round)]
        self._last_drafter: str | None = None
        self._last_at = now()

    def add(self, record: Round, plain_step_s: float, guessed: bool) -> None:
        verdict, totals = record.verdict, self._ledger.totals
        tokens, committed_at = len(verdict.emitted), now()
        us = round(1e6 * (committed_at - self._last_at))
        self._entries.append(_entry(record, us, None if record.drafter else self.alone.value))
        totals["tokens"] += tokens
        totals["proposed"] += record.m
        totals["accepted"] += verdict.accepted
        if record.drafter is None:
            self._ledger.alone[self.alone.value] += tokens
        elif verdict.action == Action.SELF_DECODE:
            self.alone = Alone.REJECTED
        if record.drafter and record.drafter == self._last_drafter:
            plain_us = round(1e6 * plain_step_s * tokens)
            totals["timed_rounds"] += 1
            totals["timed_tokens"] += tokens
            totals["timed_us"] += us
            totals["plain_us"] += plain_us
            totals["guessed_rounds"] += guessed
            metrics.timed_round_seconds.inc(us / 1e6)
            metrics.timed_plain_seconds.inc(plain_us / 1e6)
        self._last_drafter, self._last_at = record.drafter, committed_at

    def rounds_from(self, start: int) -> list[RoundSummary]:
        entries = self._entries[start - 1 : start - 1 + MAX_ROUNDS]
        return [RoundSummary(**entry._asdict()) for entry in entries]


def _entry(record: Round, us: int | None = None, alone: str | None = None) -> _Entry:
    verdict = record.verdict
    counts = record.m, verdict.accepted, len(verdict.emitted)
    return _Entry(verdict.epoch, record.drafter, *counts, verdict.action, us, alone)
