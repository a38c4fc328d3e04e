"""A cluster whose etcd runs out of space."""

import asyncio
import os
from contextlib import suppress

import aiohttp
import grpc
import pytest
from aetcd.rpc import rpc_pb2, rpc_pb2_grpc

from sdcp.adapters.tls.rotation import follow
from sdcp.cluster.local.preflight import find_etcd
from sdcp.runtime.ports import Delete, NoAnswer, Put
from tests.cluster.harness import Cluster, Refused, eventually

QUOTA = 3 << 20
TOKENS = 1000


@pytest.fixture
def small(tmp_path, llama):
    (wrapper := tmp_path / "etcd").write_text(
        f'#!/bin/sh\nexec "{find_etcd()}" --quota-backend-bytes={QUOTA} "$@"\n'
    )
    wrapper.chmod(0o755)
    cluster = Cluster(tmp_path, llama[0], [], timing={"stall_s": 2, "compact_s": 1})
    cluster.environment["PATH"] = f"{tmp_path}{os.pathsep}{cluster.environment['PATH']}"
    with cluster:
        yield cluster


async def fill(store):
    with suppress(NoAnswer):
        for number in range(40):
            await store.transact([], [Put(f"/test/{number}", os.urandom(QUOTA // 10))])
            await asyncio.sleep(0.03)  # etcd learns its size when it flushes, every 100 ms.


async def defragment_and_disarm(etcd):
    """What the runbook does with etcdctl."""
    credentials = follow(etcd.tls)().for_grpc()
    async with grpc.aio.secure_channel(etcd.endpoints[0], credentials) as channel:
        maintenance, alarm = rpc_pb2_grpc.MaintenanceStub(channel), rpc_pb2.AlarmRequest

        async def has_shrunk():
            """etcd drops compacted revisions in the background, so one try may be too early."""
            await maintenance.Defragment(rpc_pb2.DefragmentRequest())
            return (await maintenance.Status(rpc_pb2.StatusRequest())).dbSize < QUOTA // 2

        await eventually(has_shrunk)
        for raised in (await maintenance.Alarm(alarm(action=alarm.GET))).alarms:
            off = alarm(action=alarm.DEACTIVATE, memberID=raised.memberID, alarm=raised.alarm)
            await maintenance.Alarm(off)


async def test_answers_pause_new_ones_are_refused_and_all_goes_on_with_space(small):
    async def router_says_full():
        url = f"http://{small.member('router-1').metrics}/metrics"
        async with aiohttp.request("GET", url) as reply:
            lines = (await reply.text()).splitlines()
        return any(line.startswith("sdcp_etcd_full") and line.endswith(" 1.0") for line in lines)

    async def run_out_of_space(answer):
        async with small.console() as console:
            store = console.logs.store
            await fill(store)
            assert store.is_full
            await eventually(router_says_full)
            lengths = []
            for _ in range(2):  # By the second, the verifier has withdrawn its status.
                with pytest.raises(Refused, match="etcd is full") as refusal:
                    await small.stream("Another", 5)
                assert refusal.value.status == 503
                lengths.append(len(answer.tokens))  # Tokens committed earlier have arrived by now.
            doctor = await asyncio.to_thread(small.sdcp, "doctor", succeeds=False)
            assert "is full" in " ".join(doctor.stdout.split())
            assert len(answer.tokens) == lengths[0] < TOKENS

            before = (await store.transact([], [Delete("/test/", prefix=True)])).revision

            async def routers_have_compacted():
                with suppress(NoAnswer):
                    await anext(store.watch("/test/", before - 2))
                    return False
                return True

            await eventually(routers_have_compacted)
            await defragment_and_disarm(console.config.etcd)

    paused = await small.stream("Hello", TOKENS, run_out_of_space)
    assert len(paused.tokens) == TOKENS
    assert paused.tokens == (await small.stream("Hello", TOKENS)).tokens
    assert not await router_says_full()
    assert "etcd is full" in (small.home.logs / "router-1.log").read_text()
