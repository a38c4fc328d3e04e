"""The key-value store on etcd: aetcd's gRPC stubs over our own channels, one for each endpoint."""

import asyncio
import re
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing, suppress
from typing import Any, NamedTuple, cast

import grpc
from aetcd.rpc import kv_pb2, rpc_pb2, rpc_pb2_grpc

from sdcp.adapters.group_commit import GroupCommit, Transaction
from sdcp.adapters.tls.files import Credentials, TlsFiles, grpc_channel
from sdcp.adapters.tls.rotation import Renewed, follow
from sdcp.runtime.ports import STORE_FULL, Delete, Entry, Holds, NoAnswer, Outcome, Put

_PAGE_KEYS = 2000
# With this metadata, a member that is cut off from its leader fails at once and ends its watches.
_REQUIRE_LEADER = (("hasleader", "true"),)
_CREATE, _VALUE = rpc_pb2.Compare.CREATE, rpc_pb2.Compare.VALUE
# etcd's clients tell its errors apart by their text, since several share a gRPC code.
_NO_SPACE = "etcdserver: mvcc: database space exceeded"
_COMPACTED = "etcdserver: mvcc: required revision has been compacted"
_DENIED = "etcdserver: permission denied"


class _Refused(NoAnswer):
    """A healthy etcd member has refused a request, and any other would do the same."""


class MemberStatus(NamedTuple):
    version: str
    file_bytes: int
    used_bytes: int
    """The most bytes that defragmenting would leave. A compaction shows after the next write."""
    alarms: list[str]


def _prefix_end(prefix: str) -> bytes:
    encoded = prefix.encode()
    return encoded[:-1] + bytes([encoded[-1] + 1])


def _range(prefix: str, **options: Any) -> Any:
    return rpc_pb2.RangeRequest(key=prefix.encode(), range_end=_prefix_end(prefix), **options)


def _entry(pair: Any) -> Entry:
    return Entry(pair.key.decode(), pair.value, pair.mod_revision)


def _fill(request: Any, guards: Sequence[Holds], writes: Sequence[Put | Delete]) -> None:
    """Write a transaction into an empty TxnRequest. If a guard fails, it reads the guarded keys.

    The parts are added in place, because protobuf copies a message that is put inside another.
    """
    compare, success, failure = request.compare, request.success, request.failure
    for guard in guards:
        key = guard.key.encode()
        if guard.value is None:
            compare.add(key=key, target=_CREATE, create_revision=0)  # The default test is equality.
        else:
            compare.add(key=key, target=_VALUE, value=guard.value)
        failure.add().request_range.key = key
    for write in writes:
        if isinstance(write, Put):
            put = success.add().request_put
            put.key, put.value = write.key.encode(), write.value
        else:
            deletion = success.add().request_delete_range
            deletion.key = write.key.encode()
            deletion.range_end = _prefix_end(write.key) if write.prefix else b""


def _outcome(reply: Any, revision: int) -> Outcome:
    if reply.succeeded:
        return Outcome(True, revision, {})
    found = [_entry(pair) for step in reply.responses for pair in step.response_range.kvs]
    return Outcome(False, revision, {entry.key: entry for entry in found})


class _Channels:
    def __init__(self, endpoints: Sequence[str], credentials: Credentials) -> None:
        self._channels = [grpc_channel(endpoint, credentials) for endpoint in endpoints]
        self.kv = [rpc_pb2_grpc.KVStub(channel) for channel in self._channels]
        self.maintenance = [rpc_pb2_grpc.MaintenanceStub(channel) for channel in self._channels]
        self.watch = [rpc_pb2_grpc.WatchStub(channel) for channel in self._channels]

    async def close(self) -> None:
        await asyncio.gather(*(channel.close() for channel in self._channels))


class EtcdStore:
    def __init__(self, endpoints: Sequence[str], tls: TlsFiles, timeout_s: float) -> None:
        self.is_full = False
        self._endpoints = endpoints
        self._current = 0
        self._timeout_s = timeout_s
        self._watches: list[Any] = []
        self._channels = Renewed(follow(tls), self._connect, _Channels.close, timeout_s)
        self._group_commit = GroupCommit(self._transact_group)

    async def close(self) -> None:
        await self._channels.close()

    async def member_status(self) -> MemberStatus:
        member = self._channels.get().maintenance[self._current]
        try:
            reply = await member.Status(rpc_pb2.StatusRequest(), timeout=self._timeout_s)
        except grpc.aio.AioRpcError as error:
            raise NoAnswer(f"etcd: {error.details()}") from error
        alarms = [alarm for error in reply.errors for alarm in re.findall(r"alarm:(\w+)", error)]
        return MemberStatus(reply.version, reply.dbSize, reply.dbSizeInUse, alarms)

    async def revision(self) -> int:
        return int((await self._call("Txn", rpc_pb2.TxnRequest())).header.revision)

    async def get(self, key: str) -> Entry | None:
        reply = await self._read(rpc_pb2.RangeRequest(key=key.encode()))
        return _entry(reply.kvs[0]) if reply.kvs else None

    async def scan(self, prefix: str) -> tuple[list[Entry], int]:
        page = _range(prefix, limit=_PAGE_KEYS)
        entries: list[Entry] = []
        while True:
            reply = await self._read(page)
            entries += map(_entry, reply.kvs)
            page.revision = page.revision or reply.header.revision
            if not reply.more:
                return entries, page.revision
            page.key = reply.kvs[-1].key + b"\0"

    async def last(self, prefix: str) -> Entry | None:
        reply = await self._read(_range(prefix, limit=1, sort_order=rpc_pb2.RangeRequest.DESCEND))
        return _entry(reply.kvs[0]) if reply.kvs else None

    async def transact(self, guards: Sequence[Holds], writes: Sequence[Put | Delete]) -> Outcome:
        if Delete not in map(type, writes):
            return await self._group_commit.submit(guards, cast("Sequence[Put]", writes))
        # A deleted range could overlap any key, so a deletion goes in a request of its own.
        request = rpc_pb2.TxnRequest()
        _fill(request, guards, writes)
        reply = await self._call("Txn", request)
        return _outcome(reply, reply.header.revision)

    async def _transact_group(self, group: list[Transaction]) -> list[Outcome]:
        request = rpc_pb2.TxnRequest()
        for guards, writes, _ in group:
            nested = request.success.add().request_txn
            nested.SetInParent()  # The nested transaction must exist even if it stays empty.
            _fill(nested, guards, writes)
        # Before 3.5.33, 3.6.14 and 3.7.1, etcd checks its quota only for a request that has a put
        # outside any nested transaction. This put never runs, because the request has no guard.
        if written := next((put.key for _, writes, _ in group for put in writes), None):
            request.failure.add().request_put.key = written.encode()
        reply = await self._call("Txn", request)
        self.is_full &= written is None
        revision = reply.header.revision
        # A response of another kind would read as a failed guard, so it counts as missing.
        responses = [step.response_txn for step in reply.responses if step.HasField("response_txn")]
        return [_outcome(response, revision) for response in responses]

    async def may_hold_keys_outside(self, prefix: str) -> bool:
        # As the end of a range, a zero byte means that it has none.
        for key, end in (b"\0", prefix.encode()), (_prefix_end(prefix), b"\0"):
            request = rpc_pb2.RangeRequest(key=key, range_end=end, limit=1, keys_only=True)
            try:
                if (await self._read(request)).kvs:
                    return True
            except _Refused:
                return True
        return False

    async def compact(self, revision: int) -> None:
        try:
            await self._call("Compact", rpc_pb2.CompactionRequest(revision=revision))
        except _Refused as refusal:
            if _COMPACTED not in str(refusal):
                raise

    async def watch(self, prefix: str, after_revision: int) -> AsyncIterator[Entry]:
        """Yield the changes under a prefix, missing none when a new certificate renews channels."""
        used = None
        while (channels := self._channels.get()) is not used:
            used = channels
            async with aclosing(self._watch(channels, prefix, after_revision)) as entries:
                async for entry in entries:
                    after_revision = entry.revision
                    yield entry
        raise NoAnswer("the etcd watch was lost")

    async def _watch(
        self, channels: _Channels, prefix: str, after_revision: int
    ) -> AsyncGenerator[Entry, None]:
        create = rpc_pb2.WatchCreateRequest(
            key=prefix.encode(), range_end=_prefix_end(prefix), start_revision=after_revision + 1
        )
        call = channels.watch[self._current].Watch(metadata=_REQUIRE_LEADER)
        self._watches.append(call)
        try:
            await call.write(rpc_pb2.WatchRequest(create_request=create))
            while (reply := await call.read()) is not grpc.aio.EOF and not reply.canceled:
                for event in reply.events:
                    value = None if event.type == kv_pb2.Event.DELETE else event.kv.value
                    yield Entry(event.kv.key.decode(), value, event.kv.mod_revision)
        except (grpc.aio.AioRpcError, asyncio.InvalidStateError):
            pass
        except asyncio.CancelledError:
            if call in self._watches:  # Our caller was cancelled, and not just the watch.
                raise
        finally:
            call.cancel()
            self._watches = [other for other in self._watches if other is not call]

    async def _read(self, request: Any) -> Any:
        """Send a range request, trying every endpoint, since a read can safely be repeated."""
        for _ in self._endpoints[1:]:
            with suppress(NoAnswer):
                return await self._call("Range", request)
        return await self._call("Range", request)

    async def _call(self, method: str, request: Any) -> Any:
        used = self._current
        try:
            return await getattr(self._channels.get().kv[used], method)(
                request, timeout=self._timeout_s, metadata=_REQUIRE_LEADER
            )
        except grpc.aio.AioRpcError as error:
            # Even a time-out or "no space" may have been applied, so each is a NoAnswer.
            if error.details() == _NO_SPACE:
                self.is_full = True
                raise _Refused(STORE_FULL) from error
            if error.details() == _DENIED or error.code() == grpc.StatusCode.OUT_OF_RANGE:
                raise _Refused(f"etcd: {error.details()}") from error
            if used == self._current:
                self._current = (used + 1) % len(self._endpoints)
                self._end_watches()  # A watch on a frozen member would stay silent for ever.
            raise NoAnswer(f"etcd: {error.details()}") from error

    def _connect(self, credentials: Credentials) -> _Channels:
        channels = _Channels(self._endpoints, credentials)
        self._end_watches()
        return channels

    def _end_watches(self) -> None:
        watches, self._watches = self._watches, []
        for call in watches:
            call.cancel()
