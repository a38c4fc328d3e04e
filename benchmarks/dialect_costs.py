"""What a streamed token costs the front end in each dialect, and how parsing a call grows.

A scripted stand-in plays the cluster, and gives four tokens a round. It and the client share the
process, so the CPU time includes theirs, which is about the same for every dialect.
"""

import asyncio
import tempfile
import time
from pathlib import Path
from random import Random
from statistics import median

from aiohttp.test_utils import TestClient, TestServer

from sdcp.frontend.catalogue.defaults import Defaults
from sdcp.frontend.catalogue.served_models import ServedModel, ServedModels
from sdcp.frontend.catalogue.target import TargetTracker
from sdcp.frontend.model_formats.description import families
from sdcp.frontend.model_formats.parser import ReplyFormat, ReplyParser
from sdcp.frontend.prompt.vocabulary import Vocabulary
from sdcp.frontend.server.api import Api
from sdcp.frontend.service.answer_service import AnswerService
from sdcp.frontend.service.planning import Conventions
from sdcp.frontend.sessions.shards import Shards
from sdcp.frontend.tenants.access import Keys
from sdcp.protocol.rules.model_matching import Wanted
from sdcp.runtime.node import Node
from tests.gateway.frontend.families import FAMILIES
from tests.gateway.frontend.stand_ins import TOKENIZER, URI, WEIGHTS, Backend, save_tokenizer

RUNS = 15
LINE = 'if a < b: print("so")\n'
QUESTION = [{"role": "user", "content": "?"}]
BODIES = {
    "chat/completions": {"messages": QUESTION, "tools": [{"function": {"name": "write"}}]},
    "messages": {
        "messages": QUESTION,
        "tools": [{"name": "write", "input_schema": {}}],
        "max_tokens": 4000,
    },
    "responses": {"input": "?", "tools": [{"type": "function", "name": "write"}]},
}


def call_in(family, characters):
    text = LINE * (characters // len(LINE))
    return families()[family].calls.write([{"name": "write", "arguments": {"text": text}}])


async def streaming(folder):
    vocabulary, backend = Vocabulary(save_tokenizer(folder, **FAMILIES["qwen3"])), Backend()
    node, backend.round_tokens = Node(URI, backend, Random(0), routers=[URI]), 4
    shards, target = Shards(node, {}), TargetTracker(TOKENIZER, Wanted(WEIGHTS))
    served = ServedModel("m", vocabulary, target, Defaults())
    models = ServedModels(node, shards, [served], lambda *_: served, "m")
    await models.refresh()
    api = Api(node, AnswerService(node, models, shards, Conventions()), Keys({}), access_log=False)
    async with TestClient(TestServer(api.application())) as http:
        for kind, said in (("text", LINE * 25), ("a call", call_in("hermes", 500))):
            backend.script = vocabulary.encode(said) + vocabulary.stop_tokens
            costs = {route: [] for route in BODIES}
            for route, body in list(BODIES.items()) * RUNS:
                started = time.process_time()
                reply = await http.post(f"/v1/{route}", json=body | {"stream": True})
                reply.raise_for_status()
                await reply.read()
                costs[route].append(1e6 * (time.process_time() - started) / len(backend.script))
            figures = ", ".join(f"{route} {median(own):.0f}" for route, own in costs.items())
            print(f"microseconds for a token of {kind}: {figures}")


def parsing_ms(family, characters):
    reply = ReplyFormat(format=families()[family], tools={"write": {"text": "string"}})
    parser, text = ReplyParser(reply, b""), call_in(family, characters)
    started = time.process_time()
    for at in range(0, len(text), 4):
        parser.push(text[at : at + 4])
        parser.pieces.take()
    return 1000 * (time.process_time() - started)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        asyncio.run(streaming(Path(temporary)))
    for name in ("hermes", "qwen3-coder", "gemma4", "llama4-pythonic"):
        times = (f"{parsing_ms(name, 1000 * kb):.0f} ms for {kb} KB" for kb in (10, 100, 1000))
        print(f"parsing a call of {name}, 4 characters at a time: {', '.join(times)}")
