"""API keys, TLS, the limit on requests, and where the API may listen."""

import asyncio
import signal
import ssl

import aiohttp
import openai
import pytest

from sdcp.cluster.admin.certs import Authority
from sdcp.cluster.settings.api_security import check_exposure, read_keys
from sdcp.cluster.settings.config import Api
from sdcp.errors import UserError
from tests.cluster.harness import Cluster

BODY = {"prompt": "a", "max_tokens": 2000, "seed": 1, "ignore_eos": True, "stream": True}


@pytest.fixture
def keys(tmp_path):
    (tmp_path / "keys").write_bytes(
        b"\xef\xbb\xbf# Teams\r\n\r\n key-a \r\nkey-b  # the second\r\n"
    )
    return tmp_path / "keys"


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


async def test_an_answer_is_its_owners_alone(cluster, keys):
    async with (
        cluster.another_front_end("--api-keys", keys, SDCP_LIMITS__REQUESTS="2") as (url, _),
        aiohttp.ClientSession(url) as http,
        http.post("/v1/completions", json=BODY, headers=bearer("key-a")) as stream,
    ):
        answer = stream.headers["X-Request-Id"]
        path = f"/v1/completions/{answer}"
        calls = [
            ("GET", path, {}),
            ("POST", "/v1/completions", {"Last-Event-ID": f"{answer}:1"}),
            ("POST", f"{path}/sampling", {}),
            ("POST", f"{path}/cancel", {}),
        ]

        async def statuses(credentials, calls=calls):
            return [
                (await http.request(method, path, json={}, headers=headers | credentials)).status
                for method, path, headers in calls
            ]

        for stranger in ({}, bearer(""), bearer("key-"), {"Authorization": "key-a"}):
            assert await statuses(stranger, [*calls, ("GET", "/v1/models", {})]) == [401] * 5
        assert await statuses(bearer("key-b")) == [404] * 4
        async with aiohttp.request("GET", cluster.api + path) as at_a_front_end_without_keys:
            assert at_a_front_end_without_keys.status == 404

        assert await statuses(bearer("key-a"), [calls[0], calls[2]]) == [200, 200]
        async with http.post("/v1/completions", json=BODY, headers=bearer("key-b")):
            assert await statuses(bearer("key-a"), [calls[0], calls[3]]) == [429, 200]


async def test_keys_change_while_the_front_end_runs(cluster, keys):
    async with (
        cluster.another_front_end("--api-keys", keys) as (url, process),
        aiohttp.ClientSession(url) as http,
    ):

        async def admitted():
            names = ("key-a", "key-b", "key-c")
            replies = [await http.get("/v1/models", headers=bearer(key)) for key in names]
            return [key for key, reply in zip(names, replies, strict=True) if reply.status != 401]

        async def becomes(expected):
            async with asyncio.timeout(10):
                while await admitted() != expected:  # noqa: ASYNC110
                    await asyncio.sleep(0.05)

        keys.write_text("key-b\nkey-c name=new\n")
        await becomes(["key-b", "key-c"])
        keys.write_text("key-a\nkey-b name=\n")
        process.send_signal(signal.SIGHUP)
        await becomes(["key-a"])
        keys.unlink()
        await becomes([])


async def test_a_limit_holds_across_front_ends_that_start_beside_a_bad_line(cluster, keys):
    keys.write_text("key-a requests_per_minute=2\nkey-b name=\n")
    body = {"prompt": [1, 2], "max_tokens": 2}
    async with (
        cluster.another_front_end("--api-keys", keys) as (first, _),
        cluster.another_front_end("--api-keys", keys) as (second, _),
        aiohttp.ClientSession(headers=bearer("key-a")) as http,
    ):
        replies = [
            await http.post(f"{url}/v1/completions", json=body) for url in 2 * [first, second]
        ]
        assert [reply.status for reply in replies] == [200, 200, 429, 429]


async def test_sighup_stops_no_part_of_a_detached_cluster(cluster):
    before = cluster.home.read_state()
    gateways = [member.process for member in before.members if member.metrics]
    for process in (before.supervisor, *gateways):
        process.find().send_signal(signal.SIGHUP)
    await asyncio.sleep(1)
    assert cluster.home.read_state() == before
    assert len((await cluster.stream([1, 2], 3)).arrivals) > 0


def test_a_cluster_with_keys_and_tls(tmp_path, llama, keys):
    files = Authority(tmp_path / "pki").issue("api", "api", "https://localhost")
    guards = {"keys_file": str(keys), "tls": {"cert": str(files.cert), "key": str(files.key)}}
    with Cluster(tmp_path, llama[0], [], api=guards) as cluster:
        assert "3 tokens" in cluster.sdcp("generate", "Hi", "--max-tokens", 3).stderr
        cluster.environment["SDCP_API_KEY"] = "key-c"
        assert "SDCP_API_KEY" in cluster.sdcp("generate", "Hi", succeeds=False).stderr

        trusting = openai.DefaultHttpxClient(verify=ssl.create_default_context(cafile=files.ca))
        url = f"https://localhost:{cluster.port}/v1"
        with openai.OpenAI(base_url=url, api_key="key-b", http_client=trusting) as client:
            assert [model.id for model in client.models.list()] == [cluster.target]
            with pytest.raises(openai.AuthenticationError, match="valid API key"):
                client.with_options(api_key="key-c").models.list()
            plain = client.with_options(base_url=f"{cluster.api}/v1", max_retries=0)
            with pytest.raises(openai.APIConnectionError):
                plain.models.list()
        files_written = [*cluster.home.logs.glob("*.log"), *cluster.home.root.rglob("*.toml")]
        assert not any("key-a" in file.read_text() for file in files_written)


def test_a_host_that_is_no_name_is_named():
    with pytest.raises(UserError, match=r"Cannot listen on 'a\.\.b'"):
        check_exposure(Api(), "a..b")


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1"])
def test_leaving_loopback_takes_keys_or_the_flag(host, keys):
    with pytest.raises(UserError, match="--api-keys FILE, or --allow-unauthenticated"):
        check_exposure(Api(), host)
    check_exposure(Api(keys_file=keys), host)
    check_exposure(Api(allow_unauthenticated=True), host)


def test_the_commands_check_before_they_listen(cluster, tmp_path, llama):
    # A documentation address, which no interface has: even a broken guard could not listen there.
    serve = ["serve", "frontend", "--config", cluster.home.run / "frontend-1.toml"]
    serve += ["--listen", "192.0.2.1:8080"]
    assert "--api-keys" in cluster.sdcp(*serve, succeeds=False).stderr
    assert "Cannot listen" in cluster.sdcp(*serve, "--allow-unauthenticated", succeeds=False).stderr
    stopped = Cluster(tmp_path, llama[0], [])
    assert "--api-keys" in stopped.sdcp("up", "--host", "192.0.2.1", succeeds=False).stderr


def test_a_keys_file_as_editors_save_it(keys):
    assert list(read_keys(Api(keys_file=keys))) == ["key-a", "key-b"]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"# none yet\n", "holds no API key"),
        (b'secret\n"secret"\n', "line 2"),
        (b"KEY=secret", "line 1"),
        (b"a secret", "line 1: word 2 must be FIELD=VALUE"),
        (b"a name=x secret=", "word 3 must be .* requests_per_minute"),
        (b"secret name = x", "name must be"),
        (b'secret name="x"', "no quotes"),
        (b"secret name=x name=x", "name is given twice"),
        (b"secret tokens_per_minute=10,000", "tokens_per_minute must be a whole number"),
        (b"secret concurrent_requests=0", "above 0"),
        (b"secret models=a, b", "models must be"),
        (b"secret\n\nsecret name=x", "line 3: it has line 1's key, but other fields"),
        (b"a name=x\nsecret name=x concurrent_requests=1", "line 1's name"),
        (b"secret\nsecret2 models=caf\xe9", "line 2: the file must be UTF-8"),
        ("secret".encode("utf-16"), "UTF-8"),
    ],
)
def test_a_bad_keys_file_is_refused_without_showing_a_key(keys, content, words):
    keys.write_bytes(content)
    with pytest.raises(UserError, match=words) as refusal:
        check_exposure(Api(keys_file=keys), "127.0.0.1")
    assert "secret" not in str(refusal.value)
