"""Reads what `sdcp sessions` and `sdcp audit` show, from the routers and the commit logs."""

import asyncio
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from sdcp.cluster.admin.client import AdminClient
from sdcp.cluster.admin.instances import is_readable
from sdcp.cluster.settings.api_security import read_keys
from sdcp.errors import UserError
from sdcp.frontend.tenants.access import callers_of, owns
from sdcp.protocol.rules.session import Session
from sdcp.protocol.wire import codec
from sdcp.protocol.wire.identifiers import to_base64url
from sdcp.protocol.wire.messages import Action, Bytes16, Hash32, Message, Uint
from sdcp.protocol.wire.problems import Malformed, NotFound, Problem
from sdcp.roles.commit_log import CommitLogs, History
from sdcp.roles.router.placements import Placements
from sdcp.tenancy.tenants import Tenant

_READS_AT_ONCE = 32
_ENDINGS: dict[int | None, str] = {Action.FINISH: "finished", Action.FAIL: "failed"}


class _Memo(Message):
    """The part of the front end's memo that we show. The front end's class is slow to import."""

    first_session: Bytes16
    owner: Hash32
    created: Uint
    model: str


async def _read_facts(
    logs: CommitLogs, sessions: Sequence[bytes], keys: Mapping[str, Tenant]
) -> dict[bytes, dict[str, Any]]:
    """Read each session's count of tokens, and its start, key and model if its memo is ours."""
    stored, turns = Placements(logs), asyncio.Semaphore(_READS_AT_ONCE)
    for entry in (await logs.store.scan(stored.prefix))[0]:
        stored.observe(entry)
    placements = {session: tracked.placement for session, tracked in stored.all.items()}
    named = [caller for caller in callers_of(keys) if caller.tenant.name]

    async def read(session: bytes) -> dict[str, Any]:
        async with turns:
            facts: dict[str, Any] = {"tokens": await logs.committed(session)}
        own = placements.get(session)
        first = own and placements.get(own.group or session)
        with suppress(Malformed):  # Other callers than our front end have memos of their own.
            memo = codec.decode(_Memo, (first and first.memo) or b"")
            facts["started"] = datetime.fromtimestamp(memo.created, UTC).isoformat()
            facts["model"] = memo.model
            # No key's name is stored, so the owner can be found only by trying each key.
            owners = (caller for caller in named if owns(caller, memo.first_session, memo.owner))
            facts["key"] = next((caller.tenant.name for caller in owners), None)
        return facts

    return dict(zip(sessions, await asyncio.gather(*map(read, sessions)), strict=True))


def describe_session(key: bytes, history: History) -> dict[str, Any]:
    replayed = Session(key, history.fence.epoch, history.opening, history.records)
    tally = replayed.tally()
    return {
        "session": to_base64url(key),
        "state": _ENDINGS.get(replayed.phase, "running"),
        "reason": replayed.failure_reason,
        "epoch": replayed.epoch,
        "verifier": history.fence.owner,
        "target": replayed.contract.target.hex(),
        "rule": replayed.contract.rule,
        "sampling": replayed.sampling(replayed.round + 1).model_dump(exclude_none=True),
        "prompt_tokens": len(history.opening.prompt),
        "committed": len(replayed.output),
        "max_new": replayed.contract.max_new,
        **tally.model_dump(),
        "digest": replayed.digest.hex(),
        "tokens": replayed.output,
    }


async def read_history(admin: AdminClient, session: bytes) -> History:
    if history := await admin.logs.read(session):
        return history
    try:
        stored = await admin.routers.stored(session)
    except NotFound:
        raise UserError(
            f"Session {to_base64url(session)} has no commit log. Unless it is a stored answer's, "
            f"an ended session is deleted after {admin.config.timing.retention_s:g} seconds."
        ) from None
    return History(stored.fence, stored.opening, stored.records(), keys=0)


async def list_sessions(admin: AdminClient) -> list[dict[str, Any]]:
    locations, config = await admin.routers.sessions(), admin.config
    facts: dict[bytes, dict[str, Any]] = {}
    # The settings of a cluster may name files that an operator's machine does not have.
    if config.etcd and is_readable(config.etcd.tls.key):
        keys: dict[str, Tenant] = {}
        with suppress(UserError):
            keys = read_keys(config.api)
        try:
            facts = await _read_facts(admin.logs, [own.session for own in locations], keys)
        except (UserError, Problem, OSError) as error:
            print(f"sdcp: no start times, keys or tokens: {error}", file=sys.stderr)
    return [
        {
            "session": to_base64url(own.session),
            "state": _ENDINGS.get(own.finish, "suspended" if own.at_rest else "running"),
            **own.model_dump(include={"epoch", "verifier", "drafter"}),
            **dict.fromkeys(("started", "key", "tokens", "model")),
            **facts.get(own.session, {}),
        }
        for own in locations
    ]
