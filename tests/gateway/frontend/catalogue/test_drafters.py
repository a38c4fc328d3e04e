"""Which drafters each of several models may use, and whose keys see them."""

import asyncio
import shutil
from dataclasses import replace

import pytest

from sdcp.app.model_loading import model_of_settings
from sdcp.cluster.admin.models import describe_models
from sdcp.cluster.models import repository
from sdcp.cluster.settings.config import Api, ApiModel, Local
from sdcp.frontend.catalogue.served_models import ServedModel
from sdcp.frontend.catalogue.target import TargetTracker
from sdcp.protocol.rules.model_matching import Wanted
from sdcp.protocol.stored.catalogue import Catalogue, Version
from sdcp.protocol.wire.messages import StatusRole
from sdcp.speculation.allowed_drafters import LOOKUP_DIGEST
from tests import tiny_models
from tests.gateway.frontend.posting import ask
from tests.gateway.frontend.stand_ins import OTHER_WEIGHTS, TOKENIZER, WEIGHTS, verifier

PUBLIC, PRIVATE = b"\x0a" * 32, b"\x0b" * 32


def drafter(digest, name):
    return verifier(digest, name=name).model_copy(update={"role": StatusRole.DRAFTER})


@pytest.fixture
def load(vocabulary):
    def load(name, version):
        target = TargetTracker(version.tokenizer, Wanted(version.model))
        return ServedModel(name, vocabulary, target, version=version)

    return load


@pytest.mark.parametrize("weights", [OTHER_WEIGHTS, WEIGHTS])
@pytest.mark.parametrize("other_names", [[PUBLIC], None])
async def test_a_drafter_is_only_for_the_models_that_name_it(
    http, backend, service, tmp_path, weights, other_names
):
    private = drafter(PRIVATE, "private")
    backend.verifiers += [drafter(PUBLIC, "public"), private]
    await service.models.refresh()
    assert (await ask(http, "tiny", sdcp={"drafter": "private"}))[0] == 200
    assert backend.last.options.drafters is None, "an only model that names none uses every drafter"

    backend.verifiers.append(verifier(weights))
    theirs = Version(model=weights, tokenizer=TOKENIZER, source="theirs", created=1)
    backend.catalogue = Catalogue(revision=1).with_version("theirs", theirs, [PRIVATE])
    if other_names:
        ours = theirs.model_copy(update={"model": WEIGHTS})
        backend.catalogue = backend.catalogue.with_version("tiny", ours, other_names)
    await service.models.refresh()
    await asyncio.gather(*service.models._loading.values())

    listed = (await (await http.get("/v1/models")).json())["data"]
    names = {model["id"]: list(model["sdcp"]["drafter_names"]) for model in listed}
    assert names == {"tiny": ["public"], "theirs": ["private"]}
    api = Api(model=str(tmp_path), name="tiny", model_digest=WEIGHTS.hex())
    rows = describe_models(api, backend.catalogue, backend.verifiers)
    assert {row["name"]: row["drafters"] for row in rows} == names
    for name, digests in {"tiny": [PUBLIC], "theirs": [PRIVATE]}.items():
        assert (await ask(http, name))[0] == 200
        assert backend.last.options.drafters == digests
    unknown = await ask(http, "tiny", sdcp={"drafter": "nobody"})
    for asked in ("private", PRIVATE.hex()):
        assert await ask(http, "tiny", sdcp={"drafter": asked}) == unknown
        assert (await ask(http, "theirs", sdcp={"drafter": asked}))[0] == 200
    assert [service.models.works_for(name, private) for name in names] == [False, True]


def test_a_repository_names_its_drafter_and_the_settings_can_name_more(tmp_path):
    target, draft = (tiny_models.build(tmp_path / str(seed), seed=seed) for seed in range(2))
    built = repository.build(tmp_path / "models", Local(target=str(target), drafts=[str(draft)]))
    source = str(tmp_path / "models" / repository.TOKENIZER)
    model = model_of_settings(ApiModel(model=source, draft_digests=[PUBLIC.hex()]))
    assert {*model.drafters} == {bytes.fromhex(built.models["draft"].model), PUBLIC, LOOKUP_DIGEST}
    copy = shutil.copytree(source, tmp_path / "copy")
    copied = model_of_settings(ApiModel(model=str(copy), draft_digests=[PUBLIC.hex()]))
    assert copied.drafters == model.drafters


async def test_an_only_model_that_names_its_drafter_uses_no_other(http, backend, service):
    model = replace(service.models.by_name["tiny"], drafters=[PUBLIC])
    service.models._of_settings, service.models.by_name = [model], {"tiny": model}
    backend.verifiers += [drafter(PUBLIC, "public"), drafter(PRIVATE, "of a model to come")]
    await service.models.refresh()
    (listed,) = (await (await http.get("/v1/models")).json())["data"]
    assert list(listed["sdcp"]["drafter_names"]) == ["public"]
    assert (await ask(http, "tiny"))[0] == 200
    assert backend.last.options.drafters == [PUBLIC]
