"""What a committed round adds to the metrics.

A proposal of four tokens touches eleven counters, and each update takes a lock. So proposals with
the same outcome are first counted together, and reach those counters when the metrics are read.
"""

from collections import Counter

from sdcp.protocol.stored.records import Round
from sdcp.protocol.wire.messages import LADDER, Action
from sdcp.runtime import metrics

_unreported: Counter[tuple[str, int, int]] = Counter()
"""Counts of proposals that the metrics lack, keyed by drafter, length and tokens accepted."""


def count_round(record: Round) -> None:
    verdict = record.verdict
    metrics.generation_tokens.inc(len(verdict.emitted))
    if record.drafter is None:
        metrics.self_decoded_tokens.inc(len(verdict.emitted))
        return
    _unreported[record.drafter, record.m, verdict.accepted] += 1
    metrics.draft_length.observe(record.m)
    if verdict.action in LADDER:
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
