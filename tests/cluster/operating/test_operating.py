"""Metrics, probes, logs and scaling, on a real cluster."""

import asyncio
import json
import signal
from collections import Counter

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from sdcp.cluster.local.control_file import Scale, place_order
from sdcp.protocol.wire.identifiers import Role, to_base64url
from tests import tiny_models
from tests.cluster.harness import eventually

PROMPT = list(range(40, 60))


async def get(member, path):
    async with aiohttp.request("GET", f"http://{member.metrics}{path}") as response:
        return response.status, await response.text()


async def samples(cluster):
    pages = [(await get(m, "/metrics"))[1] for m in cluster.members() if m.metrics]
    families = (family for page in pages for family in text_string_to_metric_families(page))
    return [sample for family in families for sample in family.samples]


async def totals(cluster):
    """By name, and by name and each label's value."""
    sums = Counter()
    for sample in await samples(cluster):
        name = sample.name.removeprefix("sdcp_")
        for key in (name, *((name, value) for value in sample.labels.values())):
            sums[key] += sample.value
    return sums


async def test_the_metrics_add_up_to_what_the_clients_got(cluster):
    await cluster.idle()
    before = await totals(cluster)
    drafted = await cluster.stream(PROMPT, 50, temperature=1)
    await cluster.stream(PROMPT, 7, speculate=False)
    change = await totals(cluster) - before
    accepted, rejected = drafted.drafts
    expected = {
        "prompt_tokens_total": 2 * len(PROMPT),
        "generation_tokens_total": 57,
        "spec_decode_num_draft_tokens_total": accepted + rejected,
        "spec_decode_num_accepted_tokens_total": accepted,
        "spec_decode_num_accepted_tokens_per_pos_total": accepted,
        "spec_decode_draft_length_sum": accepted + rejected,
        "time_to_first_token_seconds_count": 2,
        "request_success_total": 2,
        ("request_success_total", "length"): 2,
    }
    assert {name: change[name] for name in expected} == expected
    # The seven self-decoded tokens take at least two appends, since the first waits for no other.
    assert 2 <= change["commit_append_seconds_count"] - drafted.usage["sdcp"]["rounds"] <= 7
    assert change["self_decode_periods_total", "not_requested"] >= 1
    for stage in ("draft", "propose", "fetch_q", "score", "commit"):
        assert change["round_stage_seconds_sum", stage] > 0


async def test_no_label_names_a_session_and_no_log_holds_its_text(cluster):
    answer = await cluster.stream("A canary in the coal mine", 20)
    name, found = to_base64url(answer.session), await samples(cluster)
    assert {s.labels["role"] for s in found} == {m.role for m in cluster.members() if m.metrics}
    labels = {"role", "version", "use", "status", "le", "kind", "reason", "finished_reason"}
    labels |= {"stage", "drafter", "position", "action", "level", "found"}
    labels |= {"key", "model", "outcome", "line"}
    assert {label for sample in found for label in sample.labels} <= labels
    assert not any(name in value for sample in found for value in sample.labels.values())

    assert not any("canary" in log.read_text() for log in cluster.home.logs.glob("*.log"))
    logs = [cluster.home.log(member.name).read_text() for member in cluster.members("verifier")]
    lines = [json.loads(line) for log in logs for line in log.splitlines()]
    [line] = [line for line in lines if line.get("session") == name]
    assert (line["level"], line["message"], line["tokens"]) == ("INFO", "finished", 20)


async def test_a_drafter_without_its_model_is_live_but_not_ready(cluster):
    gateways = [member for member in cluster.members() if member.metrics]
    assert {(await get(member, "/ready"))[0] for member in gateways} == {200}
    drafter = cluster.member("drafter-2")

    async def not_ready():
        return (await get(drafter, "/ready"))[0] == 503

    cluster.signal("triton-draft-2", signal.SIGKILL)
    await eventually(not_ready)
    assert (await get(drafter, "/live"))[0] == 200
    assert 'sdcp_model_up{role="drafter"} 0' in (await get(drafter, "/metrics"))[1]


async def test_scaling_down_and_up_loses_no_answer(cluster):
    def names():
        return sorted(member.name for member in cluster.members())

    everyone, under_way = names(), asyncio.Barrier(5)

    async def scale_down():
        await under_way.wait()
        # On a busy host the answers could end before `sdcp scale` had started up.
        await asyncio.to_thread(place_order, cluster.home, Scale(role=Role.VERIFIER, count=1))

    streams = [cluster.stream([i, *PROMPT], 500, lambda _: under_way.wait()) for i in range(4)]
    *answers, _ = await asyncio.gather(*streams, scale_down())
    stopped = {*everyone} - {*names()}
    epochs = [(await cluster.locate(answer.session)).epoch for answer in answers]
    # Later tests share this cluster, so it gets its verifier back before anything is checked.
    assert "has 2 verifiers" in cluster.sdcp("scale", "verifiers", 2).stdout
    assert stopped == {"verifier-2", "triton-target-2"}
    for i, answer in enumerate(answers):
        assert len(answer.tokens) == 500
        tiny_models.assert_greedy(cluster.target, [i, *PROMPT], answer.tokens)
    assert max(epochs) > 1

    assert names() == everyone
    assert '"draining"' in cluster.home.log("verifier-2").read_text(), "its log was lost"
    answers = await asyncio.gather(*(cluster.stream([i], 50) for i in range(4)))
    places = {(await cluster.locate(answer.session)).verifier for answer in answers}
    assert cluster.member("verifier-2").uri in places
    targets = json.loads((cluster.home.run / "prometheus-targets.json").read_text())
    assert [cluster.member("verifier-2").metrics] in [target["targets"] for target in targets]


def test_a_scale_that_cannot_be_had_changes_nothing(cluster):
    everyone = cluster.members()
    for role, count, reason in [
        ("drafter", 1000, "GB of memory"),
        ("drafter", 10**12, "Invalid value"),
        ("verifier", 0, "needs a verifier"),
        ("router", 3, "--routers N"),
    ]:
        assert reason in cluster.sdcp("scale", role, count, succeeds=False).stderr
    assert cluster.members() == everyone


def test_a_file_error_fails_the_scale_and_not_the_cluster(cluster):
    everyone, obstacle = cluster.members(), cluster.home.run / "drafter-3.toml"
    obstacle.mkdir()
    assert "drafter-3.toml" in cluster.sdcp("scale", "drafter", 3, succeeds=False).stderr
    obstacle.rmdir()
    assert cluster.members() == everyone
