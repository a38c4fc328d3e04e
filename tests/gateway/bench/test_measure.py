import json
from collections import Counter

from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from sdcp.bench.client import Endpoint, user_turn
from sdcp.bench.measure import System, Workload, measure
from sdcp.bench.prompts import Prompt


async def test_no_prompt_comes_twice_under_one_salt(monkeypatch):
    monkeypatch.setattr("sdcp.bench.measure._PAUSE_S", 0)
    salts = Counter()

    async def models(_):
        return web.json_response({"data": [{"id": "model", "owned_by": "sdcp"}]})

    async def chat(request):
        body = await request.json()
        if body["messages"][0]["content"] == "measured":
            salts[body.get("cache_salt")] += 1
        chunk = {"choices": [{"delta": {"content": "a"}}], "usage": {"completion_tokens": 1}}
        return web.Response(text=f"data: {json.dumps(chunk)}\n\n")

    app = web.Application()
    app.add_routes([web.get("/v1/models", models), web.post("/v1/chat/completions", chat)])
    async with Server(app) as server:
        endpoint = Endpoint(str(server.make_url("/v1")))
        systems = [System("ours", endpoint), System("plain", endpoint, speculate=False)]
        workload = Workload(
            [Prompt([user_turn("measured")])], streams=[2], max_tokens=1, temperature=0, runs=2
        )
        await measure(systems, workload, lambda: None)
    assert None not in salts
    assert list(salts.values()) == [1] * 8
