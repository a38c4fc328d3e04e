"""Verifiers that differ: in how many tokens they hold, in their weights, and in their settings."""

import asyncio
import json
import re
from contextlib import AsyncExitStack
from signal import SIGKILL

import aiohttp

from sdcp.cli.commands.sessions import session_id
from sdcp_models.checkpoints.locating import find_checkpoint
from tests import tiny_models
from tests.cluster.harness import Cluster

# Long enough that an answer is still under way when its verifier is killed.
LARGER, SMALLER = 640, 600
PROMPT = [3, 1, 4]


async def swap_second_verifiers_model(cluster, old, new):
    config = cluster.home.triton_repository("triton-target-2") / "target/config.pbtxt"
    config.write_text(config.read_text().replace(str(old), str(new)))
    await cluster.restart("triton-target-2", "verifier-2")


async def check_a_chat_without_a_limit_fails_over_to_the_smaller(cluster):
    body = {"messages": [{"role": "user", "content": "Hi"}], "ignore_eos": True, "stream": True}
    body |= {"stream_options": {"include_usage": True}, "sdcp": {"speculate": False}}
    async with cluster.post("/v1/completions", {"prompt": [1] * SMALLER, "max_tokens": 2}):
        pass  # What fits only the larger is still served.
    async with aiohttp.request("GET", f"{cluster.api}/v1/models"):
        pass  # This makes the front end ask a router, and so learn of the smaller verifier.
    async with AsyncExitStack() as chats:
        while True:  # A chat that goes to the smaller stays open, so the next goes to the larger.
            response = await chats.enter_async_context(cluster.post("/v1/chat/completions", body))
            session = session_id(response.headers["X-Request-Id"])
            if (await cluster.locate(session)).verifier == cluster.member("verifier-1").uri:
                break
        cluster.signal("verifier-1", SIGKILL)
        *_, last = [line async for line in response.content if line.startswith(b"data: {")]
    assert json.loads(last.removeprefix(b"data:"))["usage"]["total_tokens"] == SMALLER
    assert (await cluster.locate(session)).epoch > 1


async def check_each_front_end_answers_from_its_own_model(cluster, other):
    async def check_answers_from(model, url):
        # Requests that come together would be spread over both verifiers.
        await asyncio.gather(*(check_answer(model, url) for _ in range(4)))

    async def check_answer(model, url):
        body = {"prompt": PROMPT, "max_tokens": 40, "temperature": 0, "sdcp": {"token_ids": True}}
        async with cluster.post("/v1/completions", body, url) as response:
            (choice,) = (await response.json())["choices"]
        tiny_models.assert_greedy(model, PROMPT, choice["token_ids"])

    await check_answers_from(cluster.target, cluster.api)
    digest = find_checkpoint(cluster.target).weights_digest()
    for model, settings in (
        (cluster.target, {"SDCP_API__MODEL_DIGEST": digest}),
        (other, {"SDCP_API__MODEL": str(other), "SDCP_API__NAME": ""}),
    ):
        async with cluster.another_front_end(**settings) as (url, _):
            await check_answers_from(model, url)


async def test_verifiers_that_differ(tmp_path, llama):
    larger = tiny_models.reconfigured(llama[0], tmp_path / "larger", max_position_embeddings=LARGER)
    smaller = tiny_models.reconfigured(
        llama[0], tmp_path / "smaller", max_position_embeddings=SMALLER
    )
    with Cluster(tmp_path, larger, ["lookup"], verifiers=2, drafters=0) as cluster:
        await swap_second_verifiers_model(cluster, larger, smaller)
        await check_a_chat_without_a_limit_fails_over_to_the_smaller(cluster)
        await swap_second_verifiers_model(cluster, smaller, llama[1])
        await check_each_front_end_answers_from_its_own_model(cluster, llama[1])
        rotated = tiny_models.reconfigured(larger, tmp_path / "rotated", rope_theta=2)
        await swap_second_verifiers_model(cluster, llama[1], rotated)
        await check_each_front_end_answers_from_its_own_model(cluster, rotated)
        assert re.search("FAULT +identities", cluster.sdcp("doctor", succeeds=False).stdout)
