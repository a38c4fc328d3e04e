"""Several models behind one front end, and a catalogue that changes under it."""

import asyncio
import threading
from collections import Counter

import pytest

from sdcp.errors import UserError
from sdcp.frontend.catalogue.served_models import ServedModel, ServedModels
from sdcp.frontend.catalogue.target import TargetTracker
from sdcp.frontend.prompt.vocabulary import Vocabulary
from sdcp.frontend.sessions.shards import Shards
from sdcp.protocol.rules.model_matching import Wanted
from sdcp.protocol.stored.catalogue import MAX_NAMES, Version
from sdcp.protocol.wire.messages import StatusRole
from sdcp.protocol.wire.problems import Unavailable
from sdcp.tenancy.tenants import Tenant
from tests.gateway.frontend.posting import ask
from tests.gateway.frontend.stand_ins import (
    OTHER_WEIGHTS,
    TOKENIZER,
    WEIGHTS,
    Backend,
    running,
    save_tokenizer,
    verifier,
)

OTHER_TOKENIZER = b"\x02" * 32
FIRST = Version(model=WEIGHTS, tokenizer=TOKENIZER, source="first", created=1)
SECOND = Version(model=OTHER_WEIGHTS, tokenizer=OTHER_TOKENIZER, source="second", created=2)
FINE_TUNE = FIRST.model_copy(update={"model": OTHER_WEIGHTS})


@pytest.fixture
def may_load():
    (event := threading.Event()).set()
    return event


@pytest.fixture
def load(vocabulary, tmp_path, may_load):
    """Token 300 has another text in the second vocabulary."""
    words = [f"word{number}" for number in range(100)]
    vocabularies = {
        "first": vocabulary,
        "second": Vocabulary(save_tokenizer(tmp_path, added=words)),
    }

    def load(name, version):
        may_load.wait(30)
        if version.source not in vocabularies:
            raise UserError("no such folder")
        target = TargetTracker(version.tokenizer, Wanted(version.identity or version.model))
        return ServedModel(name, vocabularies[version.source], target, version=version)

    return load


@pytest.fixture
def publish(backend, service):
    async def publish(name, version, wait=True):
        if version:
            backend.verifiers.append(verifier(version.model, tokenizer=version.tokenizer))
        old = backend.catalogue
        new = old.with_version(name, version).model_copy(update={"revision": old.revision + 1})
        backend.catalogue = new
        await service.models.refresh()
        if wait:
            await asyncio.gather(*service.models._loading.values())

    return publish


async def weights_for(http, backend, model):
    status, reply = await ask(http, model)
    assert status == 200, reply
    return backend.last.contract.target


async def test_each_name_gets_its_weights_though_they_share_a_tokenizer(http, backend, publish):
    await publish("tuned", FINE_TUNE)
    served = [await weights_for(http, backend, name) for name in ("tiny", "tuned", None)]
    assert served == [WEIGHTS, OTHER_WEIGHTS, WEIGHTS]
    listed = (await (await http.get("/v1/models")).json())["data"]
    digests = {model["id"]: bytes.fromhex(model["sdcp"]["digest"]) for model in listed}
    assert digests == {"tiny": WEIGHTS, "tuned": OTHER_WEIGHTS}
    status, reply = await ask(http, "<b>nope")
    assert (status, reply["error"]["code"]) == (404, "model_not_found")
    assert reply["error"]["message"].endswith("The models are: tiny, tuned.")


async def test_a_model_that_is_down_neither_lends_its_name_nor_fails_health(
    http, backend, service, publish
):
    await publish("tuned", FINE_TUNE)
    del backend.verifiers[0]
    await service.models.refresh()
    assert await weights_for(http, backend, "tiny") == WEIGHTS
    assert (await http.get("/health")).status == 200


async def test_a_name_is_served_from_its_old_version_until_the_new_one_has_loaded(
    http, backend, service, publish, may_load
):
    may_load.clear()
    await publish("tiny", SECOND, wait=False)
    assert await weights_for(http, backend, "tiny") == WEIGHTS
    assert (await (await http.get("/health")).json())["catalogue"] == {"revision": 1, "behind": [0]}
    may_load.set()
    await asyncio.gather(*service.models._loading.values())
    assert await weights_for(http, backend, "tiny") == OTHER_WEIGHTS
    backend.verifiers = []
    await service.models.refresh()
    health = await http.get("/health")
    assert (health.status, (await health.json())["catalogue"]["behind"]) == (503, [])


async def test_a_moved_name_that_cannot_be_loaded_is_not_answered_from_its_old_weights(
    http, publish, caplog
):
    missing = SECOND.model_copy(update={"source": "missing"})
    await publish("tiny", missing)
    await publish("new", missing)
    assert [(await ask(http, name))[0] for name in ("tiny", "new")] == [503, 503]
    assert caplog.text.count("no such folder") == 2


async def test_a_front_end_that_starts_late_never_serves_the_weights_of_its_settings(
    node, backend, vocabulary, publish, load, may_load
):
    await publish("tiny", FINE_TUNE)
    may_load.clear()
    own = ServedModel("tiny", vocabulary, TargetTracker(TOKENIZER, Wanted(WEIGHTS)))
    await (late := ServedModels(node, Shards(node, {}), [own], load, "tiny")).refresh()
    assert (late.by_name, own.target.ready) == ({}, False)
    may_load.set()
    await asyncio.gather(*late._loading.values())
    assert late.named("tiny", Tenant()).target.require().digest == OTHER_WEIGHTS


async def test_two_names_for_the_same_weights_keep_their_identities(http, backend, publish):
    backend.verifiers = [running("cpu"), running("gpu")]
    for name, status in zip("ab", backend.verifiers[:], strict=True):
        await publish(name, FIRST.model_copy(update={"identity": status.identity}))
    for name, status in zip("ab", backend.verifiers, strict=False):
        assert await weights_for(http, backend, name) == WEIGHTS
        assert backend.last.identity == status.identity


async def test_an_earlier_answer_is_rendered_in_its_own_vocabulary(http, backend, publish):
    await publish("moving", SECOND)
    backend.script = [300]
    _, reply = await ask(http, "moving")
    assert reply["choices"][0]["text"].startswith("word")
    for version in (FIRST, None):
        await publish("moving", version)
        again = await (await http.get(f"/v1/completions/{reply['id']}")).json()
        assert again["choices"] == reply["choices"]
    assert (await ask(http, "moving"))[0] == 404


async def test_without_the_first_model_a_request_must_name_one_of_several(http, backend, publish):
    await publish("a", FINE_TUNE)
    await publish("tiny", None)
    assert await weights_for(http, backend, None) == OTHER_WEIGHTS
    await publish("b", FIRST)
    status, reply = await ask(http, None)
    assert (status, reply["error"]["message"]) == (400, "Name a model. The models are: a, b.")


async def test_a_key_sees_and_uses_only_its_models(serving, backend, publish):
    await publish("tuned", FINE_TUNE)
    async with serving("key models=tuned") as http:
        http.session.headers["Authorization"] = "Bearer key"
        assert await weights_for(http, backend, "tuned") == OTHER_WEIGHTS
        status, unknown = await ask(http, "nope")
        assert (status, unknown["error"]["message"][-11:]) == (404, "are: tuned.")
        assert await ask(http, "tiny") == (404, unknown)
        for route, body in {"/tokenize": {"prompt": "a"}, "/v1/responses": {"input": "a"}}.items():
            reply = await http.post(route, json=body | {"model": "tiny"})
            assert (reply.status, await reply.json()) == (404, unknown)
        reply = await http.get("/v1/models/tiny")
        assert (reply.status, await reply.json()) == (404, unknown)
        page = await (await http.get("/dashboard/data/cluster?model=tiny")).json()
        assert (page["model"], page["models"]) == ("tuned", ["tuned"])


async def test_a_drafter_is_chosen_by_its_name(http, backend, service):
    drafter = verifier(OTHER_WEIGHTS, name="small").model_copy(update={"role": StatusRole.DRAFTER})
    backend.verifiers.append(drafter)
    await service.models.refresh()
    assert (await ask(http, "tiny", sdcp={"drafter": "small"}))[0] == 200
    assert backend.last.contract.drafters == [OTHER_WEIGHTS]
    assert (await ask(http, "tiny", sdcp={"drafter": "large"}))[0] == 400


async def test_a_removed_model_of_the_settings_never_comes_back(http, backend, service, publish):
    await publish("tiny", None)
    for number in range(MAX_NAMES + 1):
        name = str(number)
        backend.catalogue = backend.catalogue.with_version(name, FIRST).with_version(name, None)
    await publish("other", FIRST)
    assert (await ask(http, "tiny"))[0] == 404
    assert service.models.is_in_catalogue("tiny")
    await publish("tiny", FINE_TUNE)
    assert await weights_for(http, backend, "tiny") == OTHER_WEIGHTS


class Sharded:
    def __init__(self, *uris):
        self.backends = {uri: Backend() for uri in uris}

    async def send(self, uri, request, timeout_s):
        if uri not in self.backends:
            raise Unavailable("it is down")
        return await self.backends[uri].send(uri, request, timeout_s)


async def test_shards_are_chosen_by_model_by_prefix_and_by_load(node):
    node.transport, node.routers = (cluster := Sharded("a", "b", "c")), ["a"]
    others, prefix = {"b": ["b"], "c": ["c"]}, list(range(128))
    shards = Shards(node, others)

    async def spread(model, prompt, tokens=200):
        await asyncio.gather(*(shard.refresh() for shard in shards._all))
        shards.survey()
        sessions = [
            shards.new_session((model, TOKENIZER), tokens, b"", [*prompt, turn])
            for turn in range(300)
        ]
        assert len(set(sessions)) == 300
        return Counter(shards.of(session).name for session in sessions)

    cluster.backends["c"].verifiers = [verifier(OTHER_WEIGHTS)]
    assert await spread(OTHER_WEIGHTS, [1]) == {"c": 300}
    short = await spread(WEIGHTS, [1])
    assert (set(short), min(short.values()) > 100) == ({None, "b"}, True)
    (home,) = await spread(WEIGHTS, prefix)
    cluster.backends[home or "a"].verifiers = [verifier().model_copy(update={"load": 60})]
    assert set(await spread(WEIGHTS, prefix)) == {None, "b"} - {home}
    cluster.backends["a"].verifiers = [verifier(context=512)]
    assert await spread(WEIGHTS, [1], tokens=513) == {"b": 300}
    cluster.backends["c"].verifiers = []  # A request can wait out its restart.
    assert await spread(OTHER_WEIGHTS, [1]) == {"c": 300}

    shards = Shards(node, others, draining=["b"])
    cluster.backends["b"].verifiers = [verifier()]
    assert await spread(WEIGHTS, [1]) == {None: 300}
    assert await spread(WEIGHTS, [1], tokens=513) == {"b": 300}, "no other has the context"


async def test_an_answer_is_rendered_however_often_its_name_has_moved(http, publish):
    await publish("moving", SECOND)
    _, reply = await ask(http, "moving")
    for created in range(3, 8):
        await publish("moving", FIRST.model_copy(update={"created": created}))
    again = await (await http.get(f"/v1/completions/{reply['id']}")).json()
    assert again["choices"] == reply["choices"]


async def test_an_earlier_tokenizer_is_read_from_any_folder_that_is_left(http, publish):
    await publish("moving", SECOND)
    _, reply = await ask(http, "moving")
    await publish("moving", SECOND.model_copy(update={"source": "missing"}))
    await publish("moving", FIRST)
    again = await (await http.get(f"/v1/completions/{reply['id']}")).json()
    assert again["choices"] == reply["choices"]
