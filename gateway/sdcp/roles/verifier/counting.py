"""What a committed round adds to the metrics."""

from sdcp import metrics
from sdcp.protocol.messages import LADDER, Action
from sdcp.protocol.records import Round


def count_round(record: Round) -> None:
    verdict = record.verdict
    metrics.generation_tokens.inc(len(verdict.emitted))
    if record.drafter is None:
        metrics.self_decoded_tokens.inc(len(verdict.emitted))
        return
    metrics.drafts.labels(record.drafter).inc()
    metrics.draft_tokens.labels(record.drafter).inc(record.m)
    metrics.accepted_tokens.labels(record.drafter).inc(verdict.accepted)
    metrics.draft_length.observe(record.m)
    for position in range(record.m):
        metrics.draft_tokens_at.labels(position).inc()
        accepted = metrics.accepted_tokens_at.labels(position)  # this starts the series at zero
        if position < verdict.accepted:
            accepted.inc()
    if verdict.action in LADDER:
        metrics.escalations.labels(Action(verdict.action).name.lower()).inc()
