"""The audit, which checks that a commit log is one unbroken history."""

from collections.abc import Iterator, Sequence

from sdcp.protocol.rules.session import Session
from sdcp.protocol.stored.records import Fence, Opening, Record, Round, epoch_of
from sdcp.protocol.wire.digests import extend_digest


def find_faults(
    session_id: bytes, fence: Fence, opening: Opening, records: Sequence[Record]
) -> Iterator[str]:
    session = Session(session_id, fence.epoch, opening)
    epoch = 1
    for number, record in enumerate(records, start=1):
        faults = {
            "follows the end of the session": session.closed,
            "has an epoch that was already fenced": epoch_of(record) < epoch,
            "has an epoch that never began": epoch_of(record) > fence.epoch,
        }
        if isinstance(record, Round):
            verdict, emitted = record.verdict, record.verdict.emitted
            faults |= {
                "belongs to another session": verdict.session != session_id,
                "skips or repeats a round": verdict.round != session.round + 1,
                "has the wrong length": verdict.committed != len(session.output) + len(emitted),
                "breaks the digest chain": verdict.digest != extend_digest(session.digest, emitted),
                "passes max_new": len(emitted) > session.remaining,
            }
        yield from (f"record {number} {fault}" for fault, found in faults.items() if found)
        epoch = epoch_of(record)
        session.apply(record)
