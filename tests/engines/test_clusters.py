"""Real clusters on each engine: drafts, a tool call, and a failover."""

import json
from dataclasses import dataclass
from functools import partial
from signal import SIGKILL

import jsonschema
import psutil
import pytest

from sdcp.cluster.home import triton_name
from sdcp.protocol.wire.identifiers import to_base64url
from tests import tiny_models
from tests.cluster.api.test_agents import NOTE, seeded_call
from tests.cluster.faults.test_failures import instance_of, rounds_of
from tests.cluster.harness import Cluster, eventually
from tests.engines import alone, heads, models
from tests.engines.test_contract import TEXT

PROMPT, LENGTH = TEXT[:150], 250
NEAR_TIE = 0.05


@dataclass(frozen=True)
class Setup:
    architecture: str = "llama"
    gguf: str | None = None
    vllm: str | None = None
    gguf_drafter: bool = False
    victim: str = "gateway"
    """What is killed of the verifier: its gateway, its Triton server, or a worker of vLLM's."""


SETUPS = {
    "llamacpp F16": Setup(gguf="F16", victim="triton"),
    "llamacpp Q8_0": Setup(gguf="Q8_0", gguf_drafter=True),
    "llamacpp Q4_K_M": Setup(gguf="Q4_K_M"),
    "llamacpp experts": Setup("mixtral", gguf="F16", gguf_drafter=True),
    "vllm": Setup(vllm=""),
    "vllm two workers": Setup(vllm="--tensor-parallel-size 2", victim="worker"),
    "vllm experts": Setup("mixtral", vllm="", victim="worker"),
}


def assert_same_outside_near_ties(tokens, expected, leads):
    """The texts may part only at a near tie, and nothing after that can be compared."""
    pairs = enumerate(zip(tokens, expected, strict=True))
    parted = next((index for index, (ours, theirs) in pairs if ours != theirs), None)
    assert parted is None or (parted > 20 and leads[parted] < NEAR_TIE), parted


async def kill(cluster, answer, victim):
    verifier = await instance_of(cluster, answer, "verifier")
    triton = cluster.member(triton_name(verifier.name))
    if victim == "worker":
        cluster.logs_with_tracebacks.add(cluster.home.logs / f"{triton.name}.log")
        max(psutil.Process(triton.process.pid).children(True), key=lambda p: p.create_time()).kill()
    else:
        cluster.signal(verifier.name if victim == "gateway" else triton.name, SIGKILL)
    return triton


@pytest.mark.parametrize("setup", SETUPS.values(), ids=SETUPS)
async def test_a_cluster_speculates_calls_a_tool_and_survives(tiny, tmp_path, setup):
    target, draft = (tiny(setup.architecture, noise=n) for n in (0, tiny_models.DRAFT_NOISE))
    draft = models.to_gguf(draft, "Q8_0") if setup.gguf_drafter else draft
    if setup.gguf:
        target, local = models.to_gguf(target, setup.gguf), {}
    else:
        local = models.vllm(setup.architecture, setup.vllm)

    with Cluster(tmp_path, target, [draft], verifiers=2, **local) as cluster:
        connections = [c for process in cluster.processes() for c in process.net_connections()]
        listening = {c.laddr.ip for c in connections if c.status == psutil.CONN_LISTEN}
        assert {address.removeprefix("::ffff:") for address in listening} == {"127.0.0.1"}

        arguments, usage, _ = await seeded_call(cluster)
        jsonschema.validate(json.loads(arguments), NOTE)
        assert usage["accepted_draft_tokens"] > 0

        killed = []

        async def fault(answer):
            killed.append(await kill(cluster, answer, setup.victim))

        answer = await cluster.stream(PROMPT, LENGTH, fault)
        assert (answer.error, len(answer.tokens)) == (None, LENGTH)
        assert answer.drafts[0] > LENGTH / 4
        rounds = await rounds_of(cluster, answer.session)
        assert [token for record in rounds for token in record.verdict.emitted] == answer.tokens
        assert (await cluster.history(answer.session)).fence.epoch > 1

        async def restarted():
            return cluster.member(killed[0].name).restarts

        if setup.victim != "gateway":
            await eventually(restarted)

    if setup.gguf == "F16":
        assert_same_outside_near_ties(answer.tokens, *alone.llamacpp(target, PROMPT, LENGTH))
    elif not setup.gguf:
        expected = alone.vllm(models.VLLM_PYTHON, target, PROMPT, LENGTH)
        assert_same_outside_near_ties(answer.tokens, *expected)


@pytest.mark.parametrize(
    ("architecture", "method"), [("qwen3_next", "mtp"), ("llama", "eagle3"), ("llama", "dflash")]
)
async def test_a_heads_rounds_are_logged_and_outlive_their_verifier(tmp_path, architecture, method):
    target = models.build(tmp_path / "model", architecture, weak=True)
    head = heads.beside(target, method)
    drafts, length = ["auto" if method == "mtp" else head], 120
    # In the interpreter a head is slow, so it is told to draft whether or not that pays.
    settings = {"verifiers": 2, "drafters": 1, "limits": {"back_off": False}} | models.vllm(
        architecture
    )
    options = {"logit_bias": {heads.DFLASH_GUESS: 9}, "frequency_penalty": 0.05}
    with Cluster(tmp_path, target, drafts, **settings) as cluster:
        cluster.sdcp("scale", "drafter", "0")
        arguments, _, _ = await seeded_call(cluster)
        jsonschema.validate(json.loads(arguments), NOTE)
        unseeded = await cluster.stream(PROMPT, 30, temperature=0.5, **options)
        assert unseeded.drafts[0] > 0

        options |= {"temperature": 0.5, "seed": 4}
        plain = await cluster.stream(PROMPT, length, speculate=False, **options)
        answer = await cluster.stream(
            PROMPT, length, partial(kill, cluster, victim="gateway"), **options
        )
        rounds = await rounds_of(cluster, answer.session)
        assert "head" in cluster.sdcp("audit", to_base64url(answer.session)).stdout
    assert (answer.error, len(answer.tokens), plain.drafts) == (None, length, (0, 0))
    assert [token for record in rounds for token in record.verdict.emitted] == answer.tokens
    assert {record.drafter for record in rounds} == {None}
    assert {record.verdict.epoch for record in rounds if record.verdict.accepted} == {1, 2}
    # The hybrid's bf16 logits depend on the batch, so its texts can part at a near tie.
    same = 10 if method == "mtp" else length
    assert answer.tokens[:same] == plain.tokens[:same]
