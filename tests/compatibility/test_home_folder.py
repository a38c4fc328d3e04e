"""This checkout starts on the home folder, etcd data and cache that the release left behind."""

import os
import shutil
from contextlib import contextmanager
from signal import SIGSTOP

import pytest
import tomli_w

from tests.cluster.harness import eventually, free_port, one_start_at_a_time
from tests.compatibility.driving import (
    API_KEY,
    GREEDY,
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

pytestmark = pytest.mark.xdist_group("compatibility")

CACHED = request(8, **GREEDY, cache_salt="asked once under each release")
LONG = [request(800, **GREEDY), request(800, **SEEDED)]


def write_settings(folder, target, port):
    (folder / "keys.txt").write_text(API_KEY)
    local = {"target": str(target), "drafts": ["lookup"], "devices": ["cpu"]}
    settings = {
        "api": {"port": port, "keys_file": str(folder / "keys.txt")},
        "local": local | {"threads": 1, "target_kv_mb": 64},
        "limits": LIMITS,
        "timing": {"retention_s": 3600},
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


async def test_an_upgrade_keeps_answers_pages_settings_and_authorities(tmp_path, pair):
    home, port = tmp_path / "home", free_port()
    api = Completions(port)

    def authorities():
        return {file: file.read_bytes() for file in home.glob("certs/*/ca.*")}

    async def pages_stored():
        return len(list(home.glob("cache/**/pages-v1/*"))) >= len(PROMPT) // PAGE_TOKENS

    async def recall(sdcp, answer):
        return await api.call(f"/{answer}"), sdcp("audit", answer, "--json")

    with local_cluster(OLD, home, write_settings(tmp_path, pair[0], port)) as (sdcp, pids):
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
        for answer, (reply, audit) in ended.items():
            assert cut_to([*await recall(sdcp, answer)], [reply, audit]) == [reply, audit]
        assert [await api.resume(*start) for start in finished] == undisturbed

        assert [await api.resume(*start) for start in unfinished] == undisturbed
        for _, chunk in unfinished:
            records = sdcp("audit", chunk["id"], "--json")["records"]
            assert records[0]["epoch"] < records[-1]["epoch"], "the release finished it alone"

        cached = await api.create(CACHED)
        assert (cached_tokens(uncached), cached_tokens(cached)) == (0, len(PROMPT) - 1)
        assert tokens_of(cached) == tokens_of(uncached)
