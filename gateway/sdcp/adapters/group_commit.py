"""Sends the transactions of several sessions to etcd as one, which shares the disk sync."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from aetcd.rpc import rpc_pb2

from sdcp.ports import NoAnswer

# Well inside etcd's limits of 128 operations and 1.5 MiB.
_MAX_MEMBERS = 64
_MAX_BYTES = 256 << 10


@dataclass(frozen=True, slots=True)
class _Member:
    transaction: Any
    keys: frozenset[bytes]
    reply: asyncio.Future[tuple[Any, int]]


class GroupCommit:
    """One request is in flight; whatever arrives meanwhile is nested in the next. Each nested
    transaction succeeds or fails by its own guards. etcd evaluates all the guards before any
    write, so transactions that touch the same key never share a request.
    """

    def __init__(self, send: Callable[[Any], Awaitable[Any]]) -> None:
        self._send = send
        self._waiting: deque[_Member] = deque()
        self._pump: asyncio.Task[None] | None = None

    def submit(self, transaction: Any, keys: frozenset[bytes]) -> asyncio.Future[tuple[Any, int]]:
        """Resolves to the transaction's own response, and the store's revision after it."""
        member = _Member(transaction, keys, asyncio.get_running_loop().create_future())
        self._waiting.append(member)
        if self._pump is None or self._pump.done():
            self._pump = asyncio.create_task(self._run())
        return member.reply

    async def _run(self) -> None:
        while self._waiting:
            group = self._take_group()
            nested = [rpc_pb2.RequestOp(request_txn=member.transaction) for member in group]
            try:
                reply = await self._send(rpc_pb2.TxnRequest(success=nested))
            except NoAnswer as error:
                # Those behind would only wait out another time-out before their own retry.
                group += self._waiting
                self._waiting.clear()
                for member in group:
                    if not member.reply.cancelled():
                        member.reply.set_exception(NoAnswer(str(error)))
            else:
                for member, response in zip(group, reply.responses, strict=True):
                    if not member.reply.cancelled():
                        member.reply.set_result((response.response_txn, reply.header.revision))

    def _take_group(self) -> list[_Member]:
        group = [self._waiting.popleft()]
        keys, size = set(group[0].keys), group[0].transaction.ByteSize()
        while self._waiting and len(group) < _MAX_MEMBERS:
            following = self._waiting[0]
            size += following.transaction.ByteSize()
            if size > _MAX_BYTES or not keys.isdisjoint(following.keys):
                break
            keys |= following.keys
            group.append(self._waiting.popleft())
        return group
