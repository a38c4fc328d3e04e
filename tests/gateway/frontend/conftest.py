"""The real front end on loopback, before a stand-in for the routers and verifiers."""

import asyncio
from contextlib import asynccontextmanager
from functools import cache
from random import Random

import openai
import pytest
from aiohttp.test_utils import TestClient, TestServer

from sdcp.frontend.catalogue.defaults import Defaults
from sdcp.frontend.catalogue.served_models import ServedModel, ServedModels
from sdcp.frontend.catalogue.target import TargetTracker
from sdcp.frontend.dialects import dialect
from sdcp.frontend.http import sending
from sdcp.frontend.prompt.vocabulary import Vocabulary
from sdcp.frontend.server.api import Api
from sdcp.frontend.service.answer_service import AnswerService
from sdcp.frontend.service.planning import Conventions
from sdcp.frontend.sessions.shards import Shards
from sdcp.frontend.tenants.access import Keys
from sdcp.protocol.rules.model_matching import Wanted
from sdcp.runtime.node import Node
from sdcp.runtime.tuning import Timing
from sdcp.tenancy.tenants import parse_key_list
from sdcp_models.interface.grammar import GrammarCompiler
from tests.gateway.frontend.families import FAMILIES
from tests.gateway.frontend.stand_ins import TOKENIZER, URI, WEIGHTS, Backend, save_tokenizer


@pytest.fixture(scope="session")
def tokenizer_folder(tmp_path_factory):
    """A function that gives a family's."""
    return cache(lambda name: save_tokenizer(tmp_path_factory.mktemp(name), **FAMILIES[name]))


@pytest.fixture
def family():
    return "plain"


@pytest.fixture
def conventions():
    return Conventions()


@pytest.fixture
def vocabulary(tokenizer_folder, family):
    return Vocabulary(tokenizer_folder(family))


@pytest.fixture
def backend():
    return Backend()


@pytest.fixture
def node(backend):
    return Node(URI, backend, Random(0), routers=[URI])


@pytest.fixture
def defaults():
    return Defaults()


@pytest.fixture
def load():
    """What loads the models of the catalogue."""


@pytest.fixture
async def service(node, vocabulary, defaults, conventions, load):
    shards = Shards(node, {})
    tiny = ServedModel("tiny", vocabulary, TargetTracker(TOKENIZER, Wanted(WEIGHTS)), defaults)
    models = ServedModels(node, shards, [tiny], load or pytest.fail, "tiny")
    await models.refresh()
    return AnswerService(node, models, shards, conventions)


@pytest.fixture
async def http(node, service):
    api = Api(node, service, Keys({}))
    async with TestClient(TestServer(api.application())) as client:
        yield client


@pytest.fixture
def short_waits(monkeypatch, node):
    node.timing = Timing(finish_s=0.05)
    for module in (sending, dialect):
        monkeypatch.setattr(module, "KEEP_ALIVE_S", 0.02)


@pytest.fixture
def serving(node, service):
    @asynccontextmanager
    async def serving(keys="", **options):
        application = Api(
            node, service, Keys(parse_key_list(keys).tenants), **options
        ).application()
        async with TestClient(TestServer(application, handler_cancellation=True)) as http:
            yield http

    return serving


@pytest.fixture
async def client(http):
    """It checks every reply against the package's own types."""
    options = {"api_key": "unused", "max_retries": 0, "_strict_response_validation": True}
    async with openai.AsyncOpenAI(base_url=str(http.make_url("/v1")), **options) as client:
        yield client


@pytest.fixture
def held(backend, monkeypatch):
    """No output comes until this event is set."""
    released, send = asyncio.Event(), backend.send

    async def send_later(uri, request, timeout_s):
        if request.path.endswith("/output"):
            await released.wait()
        return await send(uri, request, timeout_s)

    monkeypatch.setattr(backend, "send", send_later)
    return released


@pytest.fixture
def say(backend, vocabulary):
    """A function that sets what the model replies."""

    def say(text, ends=True):
        backend.script = vocabulary.encode(text) + vocabulary.stop_tokens * ends

    return say


@pytest.fixture
def prompt(backend, vocabulary):
    """A function that gives the last session's prompt as text."""
    return lambda: b"".join(map(vocabulary.bytes_of, backend.last.prompt)).decode()


@pytest.fixture
def matcher(backend, vocabulary, tokenizer_folder, family):
    """A function that compiles the last session's grammar."""
    compiler = GrammarCompiler(tokenizer_folder(family) / "tokenizer.json", vocabulary.size)
    return lambda: compiler.compile(backend.last.options.processors.grammar)


@pytest.fixture
async def loop_turn():
    """A function that says how many times the event loop has gone round."""
    turns = 0

    async def count():
        nonlocal turns
        while True:
            turns += 1
            await asyncio.sleep(0)

    counting = asyncio.create_task(count())
    yield lambda: turns
    counting.cancel()
