"""Which model a front end's settings name."""

import json
import shutil
from hashlib import sha256

import pytest

from sdcp.app.model_loading import model_of_catalogue, model_of_settings
from sdcp.cluster.admin.models import describe_models
from sdcp.cluster.models import repository
from sdcp.cluster.models.digests import named_model
from sdcp.cluster.settings.config import Api, Local
from sdcp.errors import UserError
from sdcp.protocol.stored.catalogue import Catalogue, Version
from sdcp_models.checkpoints.configuration import configuration_digest
from sdcp_models.checkpoints.locating import find_checkpoint
from tests import tiny_models
from tests.gateway.frontend.stand_ins import OTHER_WEIGHTS, running


def named(folder, **settings):
    return named_model(Api(**settings), find_checkpoint(str(folder), weights=False))


def build(model, folder, **settings):
    repository.build(folder, Local(target=str(model), drafts=["lookup"], **settings))
    return folder / repository.TOKENIZER


def verifier_of(folder, arithmetic="native cpu exact", **facts):
    checkpoint = find_checkpoint(str(folder))
    own = {"model": checkpoint.weights_digest(), "tokenizer": checkpoint.tokenizer_digest()}
    own["configuration"] = configuration_digest(checkpoint)
    return running(arithmetic, **{k: bytes.fromhex(v) for k, v in own.items()} | facts)


@pytest.fixture
def model(tmp_path):
    return tiny_models.build(tmp_path / "model")


def test_the_digest_comes_from_the_setting_the_build_or_the_weights(model, tmp_path):
    digest = sha256((model / "model.safetensors").read_bytes()).digest()
    built = build(model, tmp_path / "built")
    copy = shutil.copytree(built, tmp_path / "copy")
    found = [named(model), named(model, name="mine"), named(built), named(copy)]
    assert {wanted.digest for wanted in found} == {digest}
    for folder in (model, copy):
        assert named(folder, model_digest="AB" * 32).digest == b"\xab" * 32


def test_a_manifest_without_the_optional_members_still_names_its_model(model, tmp_path):
    built, manifest = build(model, tmp_path / "built"), tmp_path / "built/manifest.json"
    (built / "sdcp-model.json").unlink()
    stored = json.loads(manifest.read_text())
    del stored["models"]["target"]["arithmetic"], stored["models"]["target"]["configuration"]
    manifest.write_text(json.dumps(stored))
    assert named(built).admits(verifier_of(model))


def test_a_front_end_never_takes_whichever_weights_are_up(model):
    stranger = verifier_of(model, model=OTHER_WEIGHTS)
    tracker = model_of_settings(Api(model=str(model), name="mine")).target
    tracker.observe([stranger])
    assert not tracker.ready
    (model / "model.safetensors").unlink()
    with pytest.raises(UserError, match=r"has no model\.safetensors\. Set api\.model_digest"):
        model_of_settings(Api(model=str(model)))


def test_repositories_of_the_same_weights_name_only_their_own_verifiers(model, tmp_path):
    other = tiny_models.reconfigured(model, tmp_path / "other", rope_theta=50)
    cases = [
        (model, {"devices": ["cpu"]}, "native cpu exact"),
        (other, {"devices": ["cpu"]}, "native cpu exact"),
        (model, {"devices": ["cuda"]}, "native gpu bfloat16"),
        (model, {"engine": "vllm"}, "vllm gpu bfloat16"),
    ]
    verifiers = [verifier_of(folder, arithmetic) for folder, _, arithmetic in cases]
    for number, (folder, settings, _) in enumerate(cases):
        wanted = named(build(folder, tmp_path / str(number), **settings))
        assert list(filter(wanted.admits, verifiers)) == [verifiers[number]]


def test_a_stored_digest_of_the_weights_stands_for_its_folders_configuration(model, tmp_path):
    own = verifier_of(model)
    both = [verifier_of(tiny_models.reconfigured(model, tmp_path / "other", rope_theta=50)), own]
    version = Version(model=own.model, tokenizer=own.tokenizer, source=str(model), created=1)
    api = Api(model=str(model), model_digest=own.model.hex())
    for served in (model_of_catalogue("stored", version), model_of_settings(api)):
        served.target.observe(both)
        assert served.target.require().identity == own.identity
    rows = describe_models(api, Catalogue().with_version("stored", version), both)
    assert [(row["name"], bytes.fromhex(row["identity"])) for row in rows] == [
        (str(model), own.identity),
        ("stored", own.identity),
        (None, both[0].identity),
    ]
