"""An answer is unbroken when a real process dies, freezes or is told to leave."""

import asyncio
import os
from signal import SIGCONT, SIGKILL, SIGSTOP, SIGTERM

import psutil
import pytest

from sdcp.protocol.rules.audit import find_faults
from sdcp.protocol.stored.records import PolicyChange, Round
from sdcp.protocol.wire.identifiers import to_base64url
from sdcp.protocol.wire.messages import Sampling
from sdcp.protocol.wire.problems import StaleEpoch
from sdcp.rpc.peers import VerifierClient
from tests import tiny_models
from tests.cluster import chaos, soak
from tests.cluster.harness import eventually

PROMPT, LENGTH = [3, 1, 4], 250


async def rounds_of(cluster, session):
    history = await cluster.history(session)
    assert not list(find_faults(session, history.fence, history.opening, history.records))
    return [record for record in history.records if isinstance(record, Round)]


async def undisturbed_by(cluster, fault, length=LENGTH, **options):
    """Returns the rounds of an answer that the fault must not change."""
    answer = await cluster.stream(PROMPT, length, fault, **options)
    assert (answer.error, len(answer.tokens)) == (None, length)
    tiny_models.assert_greedy(cluster.target, PROMPT, answer.tokens)
    rounds = await rounds_of(cluster, answer.session)
    assert [token for record in rounds for token in record.verdict.emitted] == answer.tokens
    return rounds


async def instance_of(cluster, answer, role):
    async def placed():
        return getattr(await cluster.locate(answer.session), role)

    return cluster.member(await eventually(placed))


@pytest.mark.parametrize("number", [SIGKILL, SIGTERM])
async def test_a_verifier_ends(cluster, number):
    async def fault(answer):
        cluster.signal((await instance_of(cluster, answer, "verifier")).name, number)

    assert {record.verdict.epoch for record in await undisturbed_by(cluster, fault)} == {1, 2}
    await cluster.healthy()
    await cluster.idle()  # its successor has freed the pages that it held


@pytest.mark.parametrize("number", [SIGKILL, SIGTERM])
async def test_a_drafter_ends(cluster, number):
    async def fault(answer):
        cluster.signal((await instance_of(cluster, answer, "drafter")).name, number)

    rounds = await undisturbed_by(cluster, fault, 500)  # Between drafters, the target goes on.
    assert len({record.drafter for record in rounds} - {None}) == 2


@pytest.mark.parametrize("names", [["router-1", "router-2"], ["cache-1"], ["etcd-1"]], ids="+".join)
async def test_the_supervisor_restarts_what_was_killed(cluster, names):
    before = [cluster.member(name).restarts for name in names]

    async def fault(_):
        for name in names:
            cluster.signal(name, SIGKILL)

    await undisturbed_by(cluster, fault, temperature=1, top_k=1)
    await cluster.healthy()
    assert [cluster.member(name).restarts - 1 for name in names] == before


async def test_the_python_process_of_a_triton_server_dies(cluster):
    async def fault(answer):
        verifier = await instance_of(cluster, answer, "verifier")
        triton = cluster.member(verifier.name.replace("verifier", "triton-target"))
        (stub,) = psutil.Process(triton.process.pid).children()
        stub.kill()

    assert (await undisturbed_by(cluster, fault))[-1].verdict.epoch == 2
    await cluster.healthy()


async def test_a_verifier_that_is_paused_replaced_and_woken_releases_nothing(cluster):
    async def fault(answer):
        old = await instance_of(cluster, answer, "verifier")
        pid = cluster.signal(old.name, SIGSTOP)

        async def replaced():
            history = await cluster.history(answer.session)
            return history.fence.epoch == 2 and history

        try:
            records = (await eventually(replaced)).records
        finally:
            os.kill(pid, SIGCONT)
        before_fence = max(r.verdict.committed for r in records if r.verdict.epoch == 1)
        async with cluster.console() as console:
            woken = VerifierClient(console.transport, old.uri, 10)

            async def keep_asking():
                for _ in range(30):
                    output = await woken.output(answer.session, before_fence + 1, wait_s=5)
                    assert (output.tokens, output.final) == ([], False)

            with pytest.raises(StaleEpoch):
                await keep_asking()

    assert (await undisturbed_by(cluster, fault))[-1].verdict.epoch == 2


async def test_a_policy_holds_after_its_verifier_is_killed(cluster):
    async def fault(answer):
        async with cluster.console() as console:
            await console.routers.change_policy(answer.session, Sampling(top_k=1))
        cluster.signal((await instance_of(cluster, answer, "verifier")).name, SIGKILL)

    answer = await cluster.stream(PROMPT, LENGTH, fault, temperature=2)
    records = (await cluster.history(answer.session)).records
    (policy,) = (record for record in records if isinstance(record, PolicyChange))
    verdicts = [record.verdict for record in await rounds_of(cluster, answer.session)]
    assert [token for verdict in verdicts for token in verdict.emitted] == answer.tokens
    assert verdicts[-1].epoch == 2
    changed_at = verdicts[policy.from_round - 2].committed
    before, after = answer.tokens[:changed_at], answer.tokens[changed_at:]
    tiny_models.assert_greedy(cluster.target, PROMPT + before, after)


async def test_an_operator_cancels_a_session(cluster):
    async def cancel(answer):
        await asyncio.to_thread(cluster.sdcp, "sessions", "cancel", to_base64url(answer.session))

    answer = await cluster.stream(PROMPT, 2000, cancel)
    assert "cancelled" in answer.error["message"]
    shown = cluster.sdcp_json("sessions", "show", to_base64url(answer.session))
    assert (shown["state"], shown["tokens"]) == ("failed", answer.tokens)


@pytest.mark.slow
async def test_a_quick_share_of_the_chaos_run(tmp_path, llama):
    report = await chaos.run(tmp_path, *llama, faults=6, seed=1, network_faults=False, at_once=2)
    assert min(report["answers of target"], report["answers of other"]) > 3


@pytest.mark.slow
async def test_a_quick_share_of_the_soak_run(tmp_path, llama):
    report = await soak.run(tmp_path, *llama, sessions=60)
    assert report["after"]["etcd_keys"] == report["idle"]["etcd_keys"]
