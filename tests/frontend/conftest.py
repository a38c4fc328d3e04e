"""The real front end on loopback, before a stand-in for the routers and verifiers."""

import asyncio
from random import Random

import pytest
from aiohttp.test_utils import TestClient, TestServer

from sdcp.frontend.access import Keys
from sdcp.frontend.api import Api
from sdcp.frontend.service import AnswerService
from sdcp.frontend.target import TargetTracker
from sdcp.frontend.vocabulary import Vocabulary
from sdcp.roles.node import Node
from tests.frontend.stand_ins import TOKENIZER, URI, Backend, save_tokenizer


@pytest.fixture(scope="session")
def tokenizer_folder(tmp_path_factory):
    return save_tokenizer(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture
def vocabulary(tokenizer_folder):
    return Vocabulary(tokenizer_folder)


@pytest.fixture
def backend():
    return Backend()


@pytest.fixture
def node(backend):
    return Node(URI, backend, Random(0), routers=[URI])


@pytest.fixture
async def service(node, vocabulary):
    service = AnswerService(node, "tiny", vocabulary, TargetTracker(TOKENIZER, None), False)
    await service.refresh_target()
    return service


@pytest.fixture
async def http(node, service):
    api = Api(node, service, Keys([]))
    async with TestClient(TestServer(api.application())) as client:
        yield client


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
