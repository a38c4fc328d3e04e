"""Every body that our roles send, against docs/sdcp.cddl, by an outside CDDL implementation."""

import asyncio
import re
from collections import defaultdict
from functools import cache
from pathlib import Path

import cbor2
import pycddl
import pytest

from sdcp.frontend.tenants.counting_routers import CountingRouters
from sdcp.protocol.extensions.allowances import Amounts, Levels
from sdcp.protocol.stored.catalogue import Catalogue, Version
from sdcp.protocol.stored.records import Opening, Stored
from sdcp.protocol.wire import codec
from sdcp.protocol.wire.identifiers import Role
from sdcp.protocol.wire.messages import Contract, Processors
from sdcp.rpc.peers import Client, Routers, VerifierClient
from tests.simulation.fakes.models import TARGET, TOKENIZER
from tests.simulation.scenario import read_prompt_logprobs, session_request, simulate, with_options
from tests.simulation.stories import ask
from tests.simulation.world import World

SCHEMA = (Path(__file__).parents[2] / "docs/sdcp.cddl").read_text()
BODIES = re.search(r"^body = (.*?)\n\n", SCHEMA, re.M | re.S)[1].replace("/", " ").split()


@cache
def schema_of(rule):
    return pycddl.Schema(f"start = {rule}\n{SCHEMA}")


def rule_of(message):
    name = type(message).__name__.replace("_Sparse", "SparseQ").replace("ContractS", "S")
    return re.sub("(?<=.)([A-Z])", r"-\1", name).lower()


async def look_around(world):
    await asyncio.sleep(1)
    request = session_request(world.rng, 10).model_copy(update={"attachment": b"kept"})
    penalties = dict.fromkeys(["frequency_penalty", "presence_penalty", "repetition_penalty"], 1.1)
    processors = Processors(**penalties, min_p=0.5, logit_bias={1: -0.1}, min_tokens=2, grammar=".")
    processors = processors.model_copy(
        update={"reasoning_tokens": 99, "reasoning_end": 1, "reasoning_close": [1]}
    )
    request = with_options(
        request, processors=processors, prediction=[1], quotable=[1], prompt_logprobs=True
    )
    await ask(world, request)
    await read_prompt_logprobs(*world.front_end(), request.session)
    await world.front_end()[1].attachment(request.session)
    limits, wanted = Amounts(requests=1), Amounts(requests=2)
    counting = CountingRouters(world.front_end()[0])
    await counting.report(bytes(16), limits, Amounts(), Levels(), wanted)
    transport = world.node("https://operator", Role.OPERATOR).transport
    await (routers := Routers(transport, [world.routers[0].uri], 1)).sessions()
    version = Version(model=TARGET, tokenizer=TOKENIZER, source="toy", created=0, max_model_len=9)
    catalogue = Catalogue(revision=1).with_version("toy", version).with_version("toy", None)
    await routers.replace_catalogue(catalogue.with_version("other", version))
    for machine in world.machines:
        await Client(transport, machine.uri, 1).usage()
    verifier = VerifierClient(transport, world.verifiers[0].uri, 1)
    await verifier.activity()
    await verifier.rounds(request.session, 1)


@pytest.fixture(scope="module")
def sent():
    """For each rule, one body for each set of members that it was seen with."""
    bodies, encode, enclosing = defaultdict(dict), codec.encode, []

    def record(message):
        enclosing.append(message)  # `encode` calls itself for a message inside another.
        body = encode(message)
        enclosing.pop()
        # The other kinds are encoded only to be stored or hashed.
        is_kept = isinstance(message, Stored | Opening | Contract | Processors)
        if not enclosing and (not is_kept or isinstance(message, Catalogue)):
            bodies[rule_of(message)].setdefault(shape(cbor2.loads(body)), body)
        return body

    def shape(item):
        if isinstance(item, dict):
            return tuple((key, shape(value)) for key, value in item.items())
        return frozenset(map(shape, item)) if isinstance(item, list) else type(item)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(codec, "encode", record)
        for seed in range(1, 10):
            simulate(seed)
        world = World(0)
        world.run(look_around(world))
    return {rule: list(found.values()) for rule, found in bodies.items()}


def test_every_kind_of_body_is_sent_and_valid(sent):
    assert sorted(sent) == sorted(BODIES)
    for rule, bodies in sent.items():
        for body in bodies:
            schema_of(rule).validate_cbor(body)


@pytest.mark.parametrize(
    "change",
    [{"digest": bytes(31)}, {"load": 101}, {"emitted": [-1]}, {"colour": 1}, {"round": None}],
)
def test_the_validator_notices_a_wrong_verdict(sent, change):
    verdict = cbor2.loads(sent["verdict"][0]) | change
    with pytest.raises(pycddl.ValidationError):
        schema_of("verdict").validate_cbor(
            cbor2.dumps({k: v for k, v in verdict.items() if v is not None})
        )
