"""What etcd holds about sessions beyond their locations, for `sdcp sessions`."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime

from sdcp.frontend.tenants.access import callers_of, owns
from sdcp.protocol.wire import codec
from sdcp.protocol.wire.messages import Bytes16, Hash32, Message, Uint
from sdcp.protocol.wire.problems import Malformed
from sdcp.roles.commit_log import CommitLogs
from sdcp.roles.router.placements import Placements
from sdcp.tenancy.tenants import Tenant

_READS_AT_ONCE = 32


class _Memo(Message):
    """A part of the front end's `AnswerMetadata`, whose module takes seconds to import."""

    first_session: Bytes16
    owner: Hash32
    created: Uint
    model: str


@dataclass(slots=True)
class Facts:
    tokens: int
    started: str | None = None
    key: str | None = None
    model: str | None = None


async def read_facts(
    logs: CommitLogs, sessions: Sequence[bytes], keys: Mapping[str, Tenant]
) -> dict[bytes, Facts]:
    stored, turns = Placements(logs), asyncio.Semaphore(_READS_AT_ONCE)
    for entry in (await logs.store.scan(stored.prefix))[0]:
        stored.observe(entry)
    placements = {session: tracked.placement for session, tracked in stored.all.items()}
    named = [caller for caller in callers_of(keys) if caller.tenant.name]

    async def read(session: bytes) -> Facts:
        async with turns:
            facts = Facts(await logs.committed(session))
        own = placements.get(session)
        first = own and placements.get(own.group or session)
        with suppress(Malformed):  # Another caller than our front end has a memo of its own kind.
            memo = codec.decode(_Memo, (first and first.memo) or b"")
            facts.started = datetime.fromtimestamp(memo.created, UTC).isoformat()
            facts.model = memo.model
            # No key's name is stored, so the owner can be found only by trying each key.
            owners = (caller for caller in named if owns(caller, memo.first_session, memo.owner))
            facts.key = next((caller.tenant.name for caller in owners), None)
        return facts

    return dict(zip(sessions, await asyncio.gather(*map(read, sessions)), strict=True))
