"""This checkout starts on the home folder, etcd data and cache that a release left behind."""

import os
import shutil
from contextlib import contextmanager
from signal import SIGSTOP

import openai
import pytest
import tomli_w

from tests.cluster.harness import eventually, free_port, one_start_at_a_time
from tests.compatibility.driving import (
    API_KEY,
    GREEDY,
    LATER,
    LIMITS,
    NEW,
    OLD,
    PAGE_TOKENS,
    PROMPT,
    SAMPLED,
    SEEDED,
    Completions,
    assert_no_traceback,
    cached_tokens,
    request,
    tokens_of,
)

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("compatibility")]

CACHED = request(8, **GREEDY, cache_salt="asked once under each release")
LONG = [request(400, **GREEDY), request(400, **SEEDED)]


def write_settings(folder, target, port):
    (folder / "keys.txt").write_text(API_KEY)
    local = {"target": str(target), "drafts": ["lookup"], "devices": ["cpu"]}
    settings = {
        "api": {"port": port, "keys_file": str(folder / "keys.txt")},
        "local": local | {"threads": 1, "target_kv_mb": 64},
        "limits": LIMITS,
        "timing": {"retention_s": 3600, "linger_s": 2},
    }
    (folder / "settings.toml").write_text(tomli_w.dumps(settings))
    return folder / "settings.toml"


@contextmanager
def local_cluster(version, home, settings):
    """Yields a way to run `sdcp` on the cluster, and its processes' ids by name."""

    def sdcp(*arguments):
        return version.sdcp(*arguments, SDCP_HOME=str(home))

    try:
        with one_start_at_a_time():
            sdcp("up", "--config", settings, "--detach")
        pids = {i["name"]: i["pid"] for i in sdcp("status", "--json")["instances"]}
        for name in pids.keys() - {"etcd-1"}:
            version.assert_runs_in(pids[name])
        yield sdcp, pids
    finally:
        sdcp("down")
    assert_no_traceback(home / "logs")


def cut_to(new, old):
    """The new JSON without the members that the old one lacks, since a release may add some."""
    if isinstance(new, dict) and isinstance(old, dict):
        return {name: cut_to(new[name], old[name]) for name in new.keys() & old.keys()}
    if isinstance(new, list) and isinstance(old, list) and len(new) == len(old):
        return list(map(cut_to, new, old))
    return new


def without_predictions(reply):
    """Earlier releases counted our drafts as the caller's predictions."""
    usage = {k: v for k, v in reply["usage"].items() if k != "completion_tokens_details"}
    return reply | {"usage": usage}


async def await_empty_etcd(sdcp):
    async def is_empty():
        return not sdcp("sessions", "--json")

    await eventually(is_empty)


@pytest.mark.parametrize("release", [OLD, LATER], ids=lambda release: release.commit)
async def test_an_upgrade_keeps_answers_pages_settings_and_authorities(tmp_path, pair, release):
    home, port = tmp_path / "home", free_port()
    api = Completions(port)

    def authorities():
        return {file: file.read_bytes() for file in home.glob("certs/*/ca.*")}

    async def pages_stored():
        return len(list(home.glob("cache/**/pages-v1/*"))) >= len(PROMPT) // PAGE_TOKENS

    async def recall(sdcp, answer):
        return await api.call(f"/{answer}"), sdcp("audit", answer, "--json")

    with local_cluster(release, home, write_settings(tmp_path, pair[0], port)) as (sdcp, pids):
        uncached = await api.create(CACHED)
        await eventually(pages_stored)

        finished = [await api.begin(body) for body in LONG]
        undisturbed = [await api.resume(*start) for start in finished]
        # This log gets the two other kinds of record: a change of policy and a failure.
        failed = (await api.begin(request(1500, **SAMPLED)))[1]["id"]
        await api.call(f"/{failed}/sampling", {"top_k": 2})
        await api.call(f"/{failed}/cancel", {})
        ended = {answer: await recall(sdcp, answer) for answer in (finished[1][1]["id"], failed)}
        assert [answer["status"] for answer, _ in ended.values()] == ["completed", "cancelled"]

        unfinished = [await api.begin(body) for body in LONG]
        # Otherwise the answers could finish while `sdcp down` starts.
        os.kill(pids["verifier-1"], SIGSTOP)
    old_authorities = authorities()
    saved_settings = shutil.copy(home / "detached.toml", tmp_path)

    with local_cluster(NEW, home, saved_settings) as (sdcp, _):
        assert old_authorities
        assert authorities().items() >= old_authorities.items()
        assert [await api.resume(*start) for start in unfinished] == undisturbed
        for _, chunk in unfinished:
            records = sdcp("audit", chunk["id"], "--json")["records"]
            assert records[0]["epoch"] < records[-1]["epoch"], "the release finished it alone"

        await await_empty_etcd(sdcp)
        for answer, (reply, audit) in ended.items():
            now, audit_now = await recall(sdcp, answer)
            assert cut_to(now, reply := without_predictions(reply)) == reply
            assert cut_to(audit_now, audit) == audit
        assert [await api.resume(*start) for start in finished] == undisturbed

        cached = await api.create(CACHED)
        assert (cached_tokens(uncached), cached_tokens(cached)) == (0, len(PROMPT) - 1)
        assert tokens_of(cached) == tokens_of(uncached)


async def test_an_upgrade_keeps_responses_and_the_catalogue_and_so_does_a_restart(tmp_path, pair):
    home, port = tmp_path / "home", free_port()
    settings = write_settings(tmp_path, pair[0], port)
    url = f"http://127.0.0.1:{port}/v1"
    responses = openai.OpenAI(base_url=url, api_key=API_KEY, max_retries=0).responses
    # Its tokenizer has another digest, so only the catalogue says how to render its answers.
    second = shutil.copytree(pair[1], tmp_path / "second")
    with (second / "tokenizer.json").open("a") as tokenizer:
        tokenizer.write("\n")

    def ask(text, model=None, **fields):
        body = {"model": model or first_model, "input": text, "max_output_tokens": 12} | GREEDY
        return responses.create(**body, **fields, extra_body={"ignore_eos": True})

    def fetch(response):
        return responses.with_raw_response.retrieve(response.id).http_response.json()

    def assert_whole(bodies):
        for response, body in zip(stored, bodies, strict=True):
            assert cut_to(fetch(response), body) == body
        again = ask("And then?", previous_response_id=stored[0].id, store=False)
        assert again.output_text == stored[1].output_text
        assert again.usage.input_tokens == stored[1].usage.input_tokens

    with local_cluster(LATER, home, settings) as (sdcp, _):
        first_model = sdcp("model", "list", "--json")[0]["name"]
        sdcp("model", "add", "--target", second, "--name", "second", "--draft", "lookup")
        stored = [ask("Once upon a time", metadata={"run": "7"})]
        stored.append(ask("And then?", previous_response_id=stored[0].id))
        stored += [ask("Later", background=True), ask("Elsewhere", "second")]
        events = list(responses.retrieve(stored[2].id, stream=True))
        bodies = list(map(fetch, stored))
        assert all(body["output"] for body in bodies)

    with local_cluster(NEW, home, settings) as (sdcp, _):
        assert_whole(bodies)
        stored.append(ask("Afterwards"))
        bodies.append(fetch(stored[-1]))
        await await_empty_etcd(sdcp)
    shutil.rmtree(home / "cache")

    with local_cluster(NEW, home, settings):
        assert_whole(bodies)
        replayed = responses.retrieve(stored[2].id, stream=True)
        assert [event.type for event in replayed] == [event.type for event in events]
        assert len(list(home.glob("answers-v1/*"))) == len(stored)
        for response in stored:
            responses.delete(response.id)
            with pytest.raises(openai.NotFoundError):
                fetch(response)
        assert not list(home.glob("answers-v1/*"))
