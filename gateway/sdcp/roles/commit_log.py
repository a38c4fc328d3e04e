"""The commit log (section 6.8) as keys in the store. docs/storage.md gives the layout.

A session's log is a fence and a series of numbered records. The fence names the current epoch and
the verifier that owns it. Record 0 holds the contract and the prompt, and each later record is a
round, a policy change or a failure. Replaying the records rebuilds the session.

An append is one transaction with two guards: the fence still names the writer, and the record's key
does not exist yet. The first guard stops a verifier that has been replaced, however late it learns
of that. The second means that no record is ever overwritten, so an append is safe to send twice.

That matters when the store does not answer, because the append may or may not have been applied.
The writer sends the same bytes until it gets an answer, and counts finding them there as success.

`sdcp.protocol.stored.packing` makes logs smaller in two ways. Self-decoded rounds that follow each
other closely share one key. And an ended log is folded: one transaction replaces all its keys with
a single one. A delayed copy of an append may still land after that, so readers prefer the folded
key, which sorts last.
"""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

from sdcp.protocol.rules.session import Session
from sdcp.protocol.stored.packing import Packed, Packer, decode_value, ends_the_session, unpack
from sdcp.protocol.stored.records import Fence, Opening, Record, Round
from sdcp.protocol.wire import codec
from sdcp.protocol.wire.digests import prompt_digest
from sdcp.protocol.wire.identifiers import parse_session_id, to_base64url
from sdcp.protocol.wire.limits import MAX_RECORD_BYTES
from sdcp.protocol.wire.problems import Malformed, StaleEpoch, TooLarge
from sdcp.runtime import metrics
from sdcp.runtime.node import backoff, now
from sdcp.runtime.ports import Delete, Holds, NoAnswer, Put, Store

ALL_CLUSTERS = "/sdcp/"
_FOLDED_AT_ONCE = 256  # Packing yields to the event loop after this many values.


@dataclass(frozen=True, slots=True)
class History:
    """A whole commit log, as it was read from etcd."""

    fence: Fence
    opening: Opening
    records: list[Record]
    keys: int
    """The number of etcd keys that the opening and the records take."""

    def replay(self, session: bytes) -> Session:
        return Session(session, self.fence.epoch, self.opening, self.records)


def root_of(cluster: str) -> str:
    return f"{ALL_CLUSTERS}{cluster}/"


def template_of(cluster: str) -> str:
    return f"etcd://{cluster}/sessions/{{id}}"


class CommitLogs:
    def __init__(self, store: Store, cluster: str) -> None:
        self.store = store
        self.root = root_of(cluster)
        self.routing = f"{self.root}routing/"
        """The prefix of all that routers keep in the store, and watch."""
        self.template = template_of(cluster)

    def reference(self, session: bytes) -> str:
        return self.template.format(id=to_base64url(session))

    def fence_key(self, session: bytes) -> str:
        return f"{self.root}fences/{to_base64url(session)}"

    def record_key(self, session: bytes, number: int) -> str:
        return f"{self.records_prefix(session)}{number:010}"

    def folded_key(self, session: bytes) -> str:
        return f"{self.records_prefix(session)}folded"

    def attachment_key(self, session: bytes) -> str:
        return f"{self.root}attachments/{to_base64url(session)}"

    def records_prefix(self, session: bytes) -> str:
        return f"{self.root}records/{to_base64url(session)}/"

    # The next methods return guards and writes, which a router adds to its own transactions.

    def absent(self, session: bytes) -> Holds:
        return Holds(self.fence_key(session), None)

    def held_by(self, session: bytes, fence: Fence) -> Holds:
        return Holds(self.fence_key(session), codec.encode(fence))

    def fencing(self, session: bytes, fence: Fence) -> Put:
        return Put(self.fence_key(session), codec.encode(fence))

    def creation(self, session: bytes, fence: Fence, opening: Opening) -> list[Put]:
        first = Put(self.record_key(session, 0), codec.encode(opening))
        if len(first.value) > MAX_RECORD_BYTES:
            raise TooLarge(f"the contract and the prompt take over {MAX_RECORD_BYTES} bytes")
        return [self.fencing(session, fence), first]

    def deletion(self, session: bytes) -> list[Delete]:
        return [
            Delete(self.fence_key(session)),
            Delete(self.records_prefix(session), prefix=True),
            Delete(self.attachment_key(session)),
        ]

    # Reads

    async def _get(self, kind: type[codec.M], key: str) -> codec.M | None:
        entry = await self.store.get(key)
        return codec.decode(kind, entry.value) if entry and entry.value else None

    async def scan(self, session: bytes) -> tuple[Opening, Packed | list[bytes]] | None:
        """Return a log's opening, and either its folded value or its other numbered values."""
        entries, _ = await self.store.scan(self.records_prefix(session))
        if not (values := [entry.value for entry in entries if entry.value]):
            return None
        if entries[-1].key != self.folded_key(session):
            return codec.decode(Opening, values[0]), values[1:]
        if (folded := codec.decode(Packed, values[-1])).opening is None:
            raise Malformed("a folded log has no opening")
        return folded.opening, folded.model_copy(update={"opening": None})

    async def fence(self, session: bytes) -> Fence | None:
        return await self._get(Fence, self.fence_key(session))

    async def opening(self, session: bytes) -> Opening | None:
        if opening := await self._get(Opening, self.record_key(session, 0)):
            return opening
        folded = await self._get(Packed, self.folded_key(session))
        return folded.opening if folded else None

    async def read(self, session: bytes) -> History | None:
        # The fence is read first. Earlier epochs cannot append once it is there, so the records
        # that are read after it include all of theirs.
        if not (fence := await self.fence(session)) or not (log := await self.scan(session)):
            return None
        opening, rest = log
        if isinstance(rest, Packed):
            return History(fence, opening, unpack(session, opening, [rest]), 1)
        records = unpack(session, opening, map(decode_value, rest))
        return History(fence, opening, records, 1 + len(rest))

    async def attachment(self, session: bytes) -> bytes | None:
        entry = await self.store.get(self.attachment_key(session))
        return entry.value if entry else None

    async def whole(self, session: bytes) -> tuple[Opening, Packed] | None:
        """Return a log's opening, and all its other records packed into one value."""
        if (log := await self.scan(session)) is None:
            return None
        opening, rest = log
        return opening, rest if isinstance(rest, Packed) else await _pack(opening, rest)

    async def is_packed(self, session: bytes) -> bool:
        """Return whether any value of a log holds packed records."""
        _, rest = await self.scan(session) or (None, [])
        return isinstance(rest, Packed) or any(isinstance(decode_value(v), Packed) for v in rest)

    async def _last(self, session: bytes) -> Record | Packed | None:
        entry = await self.store.last(self.records_prefix(session))
        if not (entry and entry.value) or entry.key == self.record_key(session, 0):
            return None
        return decode_value(entry.value)

    async def has_ended(self, session: bytes) -> bool:
        last = await self._last(session)
        return last is not None and ends_the_session(last)

    async def committed(self, session: bytes) -> int:
        """Return the number of output tokens that a session has committed."""
        match await self._last(session):
            case None:
                return 0
            case Round(verdict=last) | (Packed() as last):
                return last.committed
        records = history.records if (history := await self.read(session)) else []
        return sum(len(record.verdict.emitted) for record in records if isinstance(record, Round))

    async def last_revision(self, session: bytes) -> int:
        entry = await self.store.last(self.records_prefix(session))
        return entry.revision if entry else 0

    async def sessions(self) -> list[bytes]:
        prefix = f"{self.root}fences/"
        entries, _ = await self.store.scan(prefix)
        return [parse_session_id(entry.key.removeprefix(prefix)) for entry in entries]


async def _pack(opening: Opening, values: Sequence[bytes]) -> Packed:
    packer = Packer()
    for count, value in enumerate(values, start=1):
        packer.add(value)
        if count % _FOLDED_AT_ONCE == 0:
            await asyncio.sleep(0)
    ended = bool(values) and ends_the_session(decode_value(values[-1]))
    for value in reversed(values):
        match decode_value(value):
            case Round(verdict=last) | (Packed() as last):
                return packer.finish(last.committed, last.digest, ended)
    return packer.finish(0, prompt_digest(opening.contract, opening.prompt), ended)


class LogWriter:
    """A verifier's handle for appending to one log in one epoch. Appends must not overlap."""

    def __init__(self, logs: CommitLogs, session: bytes, history: History) -> None:
        self._logs = logs
        self._session = session
        self._guard = logs.held_by(session, history.fence)
        self._next = history.keys
        self.waiting_since: float | None = None

    async def append(self, *records: Record) -> None:
        """Return once the records are durable, or raise StaleEpoch. There is no third outcome.

        A call without an answer may have been applied, so the same bytes are sent until the
        store says which. Giving up and drawing again could commit two tokens at one index.
        """
        put = Put(self._logs.record_key(self._session, self._next), _one_value(records))
        guards = [self._guard, Holds(put.key, None)]
        self.waiting_since = started = now()
        for pause_s in backoff():
            try:
                outcome = await self._logs.store.transact(guards, [put])
                break
            except NoAnswer:
                await asyncio.sleep(pause_s)
        self.waiting_since = None
        metrics.append.observe(now() - started)
        if not outcome.succeeded:
            found = {key: entry.value for key, entry in outcome.found.items()}
            applied_earlier = found == {self._guard.key: self._guard.value, put.key: put.value}
            if not applied_earlier:
                raise StaleEpoch("the commit log has been fenced")
        self._next += 1

    async def fold(self) -> None:
        """Put an ended log in one key, unless it is there already or would be too large for one."""
        logs, session = self._logs, self._session
        opening, rest = await logs.scan(session) or (None, None)
        if opening is None or not isinstance(rest, list):
            return
        folded = (await _pack(opening, rest)).model_copy(update={"opening": opening, "ended": True})
        put = Put(logs.folded_key(session), codec.encode(folded))
        if len(put.value) <= MAX_RECORD_BYTES:
            # Every number starts with a zero. etcd refuses a put inside a range that is deleted.
            numbered = Delete(f"{logs.records_prefix(session)}0", prefix=True)
            await logs.store.transact([self._guard], [numbered, put])

    async def is_fenced(self) -> bool:
        entry = await self._logs.store.get(self._guard.key)
        return entry is None or entry.value != self._guard.value


def _one_value(records: Sequence[Record]) -> bytes:
    """Encode the records of one append as one value. If there are several, all are rounds."""
    last = records[-1]
    if len(records) == 1:
        return codec.encode(last)
    assert isinstance(last, Round)
    packer, verdict = Packer(), last.verdict
    for record in records:
        packer.add(codec.encode(record))
    return codec.encode(packer.finish(verdict.committed, verdict.digest, ends_the_session(last)))
