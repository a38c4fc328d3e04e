"""Several models on real clusters: added, replaced and removed under load, sharded and traced."""

import asyncio
import json
import shutil
import threading
import time
from collections import Counter, defaultdict
from contextlib import asynccontextmanager
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from signal import SIGCONT, SIGSTOP

import aiohttp
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from playwright.async_api import expect

from sdcp.cli.commands.sessions import session_id
from sdcp.cluster.settings.loading import load_config
from sdcp.protocol.wire.identifiers import to_base64url
from sdcp_models.checkpoints.locating import find_checkpoint
from tests import own_models, tiny_models
from tests.cluster.api.test_dashboard import dashboard, send
from tests.cluster.harness import CONTEXT, Cluster, Refused, eventually, one_start_at_a_time

# It fills several pages, which must never pass from one model's cache to another's.
PROMPT, LENGTH = [token % 256 for token in range(7, 1400, 7)], 12


class Collector(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.exports.append(self.rfile.read(int(self.headers["Content-Length"])))
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def collector():
    with ThreadingHTTPServer(("127.0.0.1", 0), Collector) as server:
        server.exports = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def others(tmp_path_factory):
    """A model whose tokenizer was saved again, and one whose ids mean other tokens."""
    folder = tmp_path_factory.mktemp("others")
    tuned, base = (tiny_models.build(folder / f"seed-{n}", seed=n, context=CONTEXT) for n in (1, 2))
    tokenizer = tuned / "tokenizer.json"
    tokenizer.write_text(json.dumps(json.loads(tokenizer.read_bytes())))
    return tuned, own_models.with_ids_reversed(base, folder / "reversed")


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, llama, collector):
    settings = {"api": {"name": "main"}, "limits": {"kv_cache": "always", "publish_share": 1}}
    cluster = Cluster(tmp_path_factory.mktemp("fleet"), llama[0], [llama[1]], **settings)
    cluster.environment |= {
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{collector.server_port}",
        "OTEL_TRACES_SAMPLER": "parentbased_always_off",
        "OTEL_BSP_SCHEDULE_DELAY": "200",
    }
    with cluster:
        yield cluster


async def sdcp(cluster, *arguments, **options):
    return await asyncio.to_thread(cluster.sdcp, *arguments, **options)


def instances(cluster):
    return sorted(m.name for m in cluster.members() if m.role in ("verifier", "drafter"))


@asynccontextmanager
async def load(cluster, name):
    """Yields the answers so far. None may be refused or fail."""
    answers, stopping = [], False

    async def keep_asking():
        while not stopping:
            answers.append(answer := await cluster.stream(PROMPT, LENGTH, model=name))
            assert (answer.error, len(answer.tokens)) == (None, LENGTH)
            await asyncio.sleep(1)

    async with asyncio.TaskGroup() as tasks:
        for _ in range(2):
            tasks.create_task(keep_asking())
        yield answers
        stopping = True


@asynccontextmanager
async def slowed(cluster, name):
    """The process runs for only a moment now and then, until the function is called."""

    async def stutter():
        try:
            while True:
                cluster.signal(name, SIGSTOP)
                await asyncio.sleep(0.4)
                cluster.signal(name, SIGCONT)
                await asyncio.sleep(0.02)
        except asyncio.CancelledError:
            cluster.signal(name, SIGCONT)

    task = asyncio.create_task(stutter())
    try:
        yield lambda _: task.cancel()
    finally:
        task.cancel()


def asked_after(moment, answers):
    return [answer for answer in answers if answer.asked_at > moment]


def assert_all_from(model, answers):
    (tokens,) = {tuple(answer.tokens) for answer in answers}
    tiny_models.assert_greedy(model, PROMPT, tokens)


async def fetch(url, answer):
    path = f"{url}/v1/completions/cmpl-{to_base64url(answer.session)}"
    async with aiohttp.request("GET", path) as response:
        assert response.ok, await response.text()
        return (await response.json())["choices"][0]["text"]


async def test_changes_and_their_unfinished_answers_outlast_a_restart(tmp_path, llama, others):
    (first, draft), tuned = llama, others[0]
    cluster = Cluster(tmp_path, first, [draft], api={"name": "main"})
    cluster.home.root.mkdir()
    cluster.home.root.chmod(0o755)
    url = f"{cluster.api}/v1/completions"

    async def begin():
        body = {"prompt": PROMPT, "max_tokens": 1800, "temperature": 0, "ignore_eos": True}
        body |= {"stream": True, "sdcp": {"background": True, "speculate": False}}
        async with cluster.post("/v1/completions", body) as response:
            await response.content.readuntil(b"data: ")
            return json.loads(await response.content.readline())["id"]

    async def completed(name):
        async with aiohttp.request("GET", f"{url}/{name}") as response:
            status = (await response.json())["status"]
        assert status in ("completed", "in_progress")
        return status == "completed"

    async def listed():
        async with aiohttp.request("GET", f"{cluster.api}/v1/models") as response:
            models = (await response.json())["data"]
        return {model["id"]: list(model["sdcp"]["drafter_names"]) for model in models}

    async def only_the_new_version_runs():
        return instances(cluster) == ["drafter-1", "verifier-1"]

    with cluster:
        async with slowed(cluster, "triton-target-1"):
            unfinished = await begin()
            await sdcp(cluster, "model", "add", "--target", tuned, "--name=main", "--draft=lookup")
            assert await listed() == {"main": ["lookup"]}, "the old drafter has its vocabulary"
            cluster.signal("verifier-1", SIGSTOP)
        cluster.sdcp("down")
        cluster.up()
        assert_all_from(tuned, [await cluster.stream(PROMPT, LENGTH)])
        await eventually(partial(completed, unfinished))
        rounds = (await cluster.history(session_id(unfinished))).records
        assert rounds[0].verdict.epoch < rounds[-1].verdict.epoch
        tokens = [token for own in rounds for token in own.verdict.emitted]
        tiny_models.assert_greedy(first, PROMPT, tokens)
        await eventually(only_the_new_version_runs)
        assert not [own for own in cluster.home.root.iterdir() if own.stat().st_mode & 0o077]

        cluster.sdcp("down")
        with one_start_at_a_time():
            flags = "--config", cluster.config_file, "--served-model-name=other", "--detach"
            assert "drops the model main" in cluster.sdcp("up", *flags).stderr
        assert await listed() == {"other": ["draft"]}


async def test_a_stored_answer_outlasts_a_restart_with_another_family(tmp_path, llama, others):
    cluster = Cluster(tmp_path, llama[0], ["lookup"], api={"name": "main"})
    with cluster:
        answer = await cluster.stream(PROMPT, LENGTH, sdcp={"background": True, "token_ids": True})
        cluster.sdcp("down")
        with one_start_at_a_time():
            cluster.sdcp("up", "--config", cluster.config_file, "--target", others[1], "--detach")
        assert await fetch(cluster.api, answer) == answer.text
        assert_all_from(others[1], [await cluster.stream(PROMPT, LENGTH, model="main")])


async def test_a_request_is_one_trace_across_the_gateways(fleet, collector):
    trace, secret = "ab" * 16, "a secret prompt"
    headers = {"traceparent": f"00-{trace}-{'cd' * 8}-01"}
    body = {"prompt": secret, "max_tokens": 30, "temperature": 1, "ignore_eos": True}
    url, spans = f"{fleet.api}/v1/completions", defaultdict(list)
    async with aiohttp.request("POST", url, json=body, headers=headers) as response:
        assert response.ok

    async def all_have_exported():
        spans.clear()
        for export in map(ExportTraceServiceRequest.FromString, collector.exports):
            for own in export.resource_spans:
                facts = {a.key: a.value.string_value for a in own.resource.attributes}
                spans[facts["service.name"]] += own.scope_spans[0].spans
        known = {span.span_id.hex() for own in spans.values() for span in own} | {"cd" * 8}
        parents = {span.parent_span_id.hex() for own in spans.values() for span in own}
        return len(spans) == 5 and parents <= known

    await eventually(all_have_exported)
    assert {span.trace_id.hex() for own in spans.values() for span in own} == {trace}
    (root,) = spans["sdcp-frontend"]
    facts = {a.key: a.value.string_value or a.value.int_value for a in root.attributes}
    assert (root.name, facts["sdcp.model"]) == ("POST /v1/completions", "main")
    assert (facts["sdcp.outcome"], facts["sdcp.completion_tokens"]) == ("completed", 30)
    names = {span.name for span in spans["sdcp-verifier"]}
    assert {"POST /proposals", "GET /sessions/{id}/output"} <= names
    assert secret.encode() not in b"".join(collector.exports)


async def test_models_are_added_replaced_and_removed_under_load(fleet, llama, others, tmp_path):
    (first, draft), (tuned, successor) = llama, others
    broken = shutil.copytree(tuned, tmp_path / "broken")
    (broken / "model.safetensors").write_bytes(b"no weights")
    add = "model", "add", "--target"

    async with load(fleet, "main") as before:
        refusal = await sdcp(fleet, *add, broken, "--name=main", "--draft", draft, succeeds=False)
        assert "triton-target-2" in refusal.stderr
        await sdcp(fleet, *add, tuned, "--name=tuned", "--draft", draft)
    assert_all_from(first, before)
    assert instances(fleet) == ["drafter-1", "verifier-1", "verifier-2"]
    assert sum((await fleet.stream(PROMPT, LENGTH, model="tuned")).drafts) > 0
    with pytest.raises(Refused, match=r"404.*The models are: main, tuned\."):
        await fleet.stream(PROMPT, 1, model="other")

    # The old version is slowed, so that a long answer is still running when the name has moved.
    held_up = asyncio.get_running_loop().create_future()

    async def replace_meanwhile(answer):
        async with load(fleet, "main") as moving:
            await sdcp(fleet, *add, successor, "--name=main", "--draft=lookup")
            moved_at = time.monotonic()
            assert (await fleet.locate(answer.session)).finish is None
            await eventually(lambda: asyncio.sleep(0, len(asked_after(moved_at, moving)) > 4))
        await asyncio.sleep(7)  # An idle version would have been stopped by now.
        assert "(earlier main)" in (await sdcp(fleet, "model", "list")).stdout
        held_up.set_result((moving, moved_at))

    async with load(fleet, "tuned") as beside, slowed(fleet, "triton-target-1") as stop_slowing:
        held_up.add_done_callback(stop_slowing)
        long = await fleet.stream(PROMPT, 1800, replace_meanwhile, speculate=False, model="main")
    moving, moved_at = held_up.result()
    assert_all_from(tuned, beside)
    assert_all_from(first, [long])
    assert_all_from(successor, new := [a for a in moving if a.tokens != before[0].tokens])
    assert all(answer in new for answer in asked_after(moved_at, moving))
    assert len(long.tokens) == 1800

    def has_only(*names):
        return eventually(lambda: asyncio.sleep(0, instances(fleet) == list(names)))

    await has_only("drafter-1", "drafter-2", "verifier-2", "verifier-3")
    rows = {row["name"]: row for row in fleet.sdcp_json("model", "list")}
    assert rows["main"]["digest"] == find_checkpoint(str(successor)).weights_digest()
    assert {name: row["drafters"] for name, row in rows.items()} == {
        "main": ["lookup"],
        "tuned": ["draft"],
    }
    await sdcp(fleet, "model", "remove", "tuned")
    with pytest.raises(Refused, match="404"):
        await fleet.stream(PROMPT, 1, model="tuned")
    await has_only("drafter-2", "verifier-3")
    async with fleet.another_front_end() as (url, _):
        for answer in (long, beside[0], new[0]):
            assert await fetch(url, answer) == answer.text
    audited = fleet.sdcp_json("audit", to_base64url(new[0].session), "--text")["records"]
    assert "".join(record["text"] for record in audited).startswith(new[0].text[:5])
    assert "needs a model" in fleet.sdcp("model", "remove", "main", succeeds=False).stderr
    assert "are: main." in fleet.sdcp("model", "remove", "tuned", succeeds=False).stderr


@pytest.fixture(scope="module")
def second(tmp_path_factory, fleet, llama, others):
    """Another cluster under the same CA, which has two models from its settings."""
    models = [{"target": str(others[0]), "name": "tuned", "drafts": [str(llama[1])]}]
    folder = tmp_path_factory.mktemp("second")
    cluster = Cluster(folder, llama[0], [llama[1]], api={"name": "base"}, models=models)
    shutil.copytree(fleet.home.root / "certs/gateways", cluster.home.root / "certs/gateways")
    with cluster:
        yield cluster


async def test_the_page_shows_and_asks_one_model_at_a_time(second):
    assert instances(second) == ["drafter-1", "verifier-1", "verifier-2"]
    assert "FAULT" not in second.sdcp("doctor").stdout
    addresses = [second.member(f"verifier-{n}").uri.removeprefix("https://") for n in (1, 2)]
    async with dashboard(second.api) as (page, _):
        table = page.locator("#instances tbody")
        await expect(table).to_contain_text(addresses[0])
        await page.get_by_label("Model").select_option("tuned")
        await expect(table).to_contain_text(addresses[1])
        await expect(table).not_to_contain_text(addresses[0])
        await expect(table.locator("tr", has_text="drafter")).to_contain_text("draft")
        answer_id = await send(page, "Hello", 20)
        await expect(page.locator("#summary")).to_contain_text("Finished")
        second.signal("verifier-2", SIGSTOP)
        try:
            await expect(page.locator("#link")).to_have_text("No verifier is up")
            await page.get_by_label("Model").select_option("base")
            await expect(page.locator("#link")).to_have_text("Live")
        finally:
            second.signal("verifier-2", SIGCONT)
    listed = {f"chatcmpl-{row['session']}": row["model"] for row in second.sdcp_json("sessions")}
    assert listed == {answer_id: "tuned"}


async def test_the_same_weights_are_served_under_two_configurations(second, llama, tmp_path):
    rotated = tiny_models.reconfigured(llama[0], tmp_path / "rotated", rope_theta=2)
    (rotated / "model.safetensors").touch()
    await sdcp(second, "model", "add", "--target", rotated, "--name=rotated", "--draft=lookup")
    answers = {}
    for name, model in {"base": llama[0], "rotated": rotated}.items():
        asking = (second.stream(PROMPT, LENGTH, model=name) for _ in range(8))
        answers[name] = await asyncio.gather(*asking)
        assert_all_from(model, answers[name])
    assert answers["base"][0].tokens != answers["rotated"][0].tokens
    await sdcp(second, "model", "remove", "rotated")


async def test_answers_spread_over_the_etcd_clusters_that_have_their_model(fleet, second, llama):
    await sdcp(fleet, "model", "add", "--target", llama[0], "--name=base", "--draft=lookup")
    await second.healthy()
    shards = json.dumps({"second": load_config(second.home.operator_config).routers})
    fleet.environment["SDCP_SHARDS"] = shards
    tuned = second.sdcp_json("model", "list")[1]
    # Its verifier is in the other shard, and the catalogue in this one.
    with_file = "--config", fleet.home.operator_config
    await sdcp(fleet, "model", "add", "--target", tuned["source"], "--name=far", *with_file)

    async def places(answers):
        logs = [
            {i for i, c in enumerate((fleet, second)) if await c.history(a.session)}
            for a in answers
        ]
        return Counter(place for (place,) in logs)

    async with fleet.another_front_end() as (url, _), fleet.another_front_end() as (other, _):

        async def ask(name, api=url, **options):
            return await fleet.stream([1, 2], 10, url=api, model=name, **options)

        async def available(api):
            async with aiohttp.request("GET", f"{api}/v1/models") as response:
                return {m["id"] for m in (await response.json())["data"] if "sdcp" in m}

        async def knows_all(api):
            return {"base", "far"} <= await available(api)

        for api in (url, other):
            await eventually(partial(knows_all, api))
        both = [await ask("base") for _ in range(24)]
        far = [await ask("far"), await ask("far", n=2)]
        assert (set(await places(both)), await places(far)) == ({0, 1}, {1: 2})
        assert {await fetch(other, answer) for answer in both} == {both[0].text}
        assert await fetch(other, far[1]) == far[0].text
        tiny_models.assert_greedy(llama[0], [1, 2], both[0].tokens)
        tiny_models.assert_greedy(tuned["source"], [1, 2], far[0].tokens)

        fleet.environment["SDCP_DRAINING_SHARDS"] = '["second"]'
        async with fleet.another_front_end() as (draining, _):
            await eventually(partial(knows_all, draining))
            later = [await ask("base", draining) for _ in range(16)]
            assert await places(later) == {0: 16}
            assert {await fetch(draining, answer) for answer in both} == {both[0].text}
        del fleet.environment["SDCP_DRAINING_SHARDS"]

        second.sdcp("down")

        async def is_given_up():
            return await available(url) & {"base", "far"} == {"base"}

        await eventually(is_given_up)
        for _ in range(10):
            assert await fleet.history((await ask("base")).session)
    await sdcp(fleet, "model", "remove", "far", *with_file)
    assert "far" not in fleet.sdcp("model", "list").stdout
