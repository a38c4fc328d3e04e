"""`sdcp conformance` and the example drafter, over real TLS."""

import asyncio
import json
import ssl
import sys

from sdcp.cluster.admin.certs import Authority
from sdcp.conformance import transport
from tests import tiny_models
from tests.cluster.harness import eventually, free_port


async def unpassed(cluster, role, url):
    run = await asyncio.to_thread(cluster.sdcp, "conformance", role, url, "--json")
    results = json.loads(run.stdout)["results"]
    assert len(results) > 8
    return {r["check"]: r["detail"] for r in results if r["outcome"] != "pass"}


async def test_our_roles_pass(cluster):
    urls = {role: cluster.member(f"{role}-1").uri for role in ("verifier", "drafter", "router")}
    found = await asyncio.gather(*(unpassed(cluster, r, urls[r]) for r in ("verifier", "drafter")))
    assert [*found, await unpassed(cluster, "router", urls["router"])] == [{}] * 3
    await cluster.idle()


async def test_the_example_drafter_joins_a_cluster(cluster, pytestconfig):
    uri = f"https://127.0.0.1:{free_port()}"
    tls = Authority(cluster.home.root / "certs/gateways").issue("example", "drafter", uri)
    flags = ["--ca", tls.ca, "--cert", tls.cert, "--key", tls.key]
    flags += [word for router in cluster.members("router") for word in ("--router", router.uri)]
    script = pytestconfig.rootpath / "examples/drafter.py"
    example = await asyncio.create_subprocess_exec(sys.executable, script, *flags)

    async def drafts_an_answer():
        assert example.returncode is None
        prompt = [7, 8, 9] * 4
        for answer in await asyncio.gather(*(cluster.stream(prompt, 20) for _ in range(3))):
            tiny_models.assert_greedy(cluster.target, prompt, answer.tokens)
            records = (await cluster.history(answer.session)).records
            if uri in [record.drafter for record in records]:
                return True
        return False

    async def forgotten():
        async with cluster.console() as console:
            return uri not in [status.instance for status in await console.routers.instances()]

    try:
        await eventually(drafts_an_answer)
    finally:
        example.kill()
        await example.wait()
        await eventually(forgotten)


async def test_a_lax_server_fails_the_checks_of_transport(tmp_path):
    files = Authority(tmp_path).issue("lax", "verifier", "https://127.0.0.1")
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(files.cert, files.key)

    async def answer(reader, writer):
        settings = bytes([0, 0, 0, 4, 0, 0, 0, 0, 0])
        writer.write(settings if await reader.read(3) == b"PRI" else b"HTTP/1.1 404 \r\n\r\n")

    async with await asyncio.start_server(answer, "127.0.0.1", 0, ssl=context) as server:
        url = f"https://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        run = transport.suite.run(transport.Door(url, files, files, 10))
        assert [result.outcome async for result in run] == ["fail"] * 3
