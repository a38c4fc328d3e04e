"""Which instances the models of a local cluster get, and which models may run together."""

import shutil

import pytest

from sdcp.cluster.local.deployments import Deployed, Deployments
from sdcp.cluster.models.selection import check_models
from sdcp.cluster.settings.config import LocalModel
from sdcp.cluster.settings.loading import load_config
from sdcp.errors import UserError
from tests import tiny_models
from tests.gateway.frontend.stand_ins import OTHER_WEIGHTS, verifier


@pytest.fixture
def folders(tmp_path):
    return [tiny_models.build(tmp_path / str(seed), seed=seed) for seed in range(2)]


def deployed(target, draft="lookup", **settings):
    return Deployed(check_models(LocalModel(target=str(target), drafts=[str(draft)], **settings)))


def names(instances):
    return [instance.name for instance in instances]


def test_a_drafter_is_shared_if_it_is_the_one_asked_for_and_stays_while_it_is_needed(folders):
    (a, b), cluster = folders, Deployments()
    first, second = deployed(a, a), deployed(b, a)
    assert names(cluster.add(first)) == ["verifier-1", "drafter-1"]
    assert names(cluster.add(second)) == ["verifier-2"]
    assert names(cluster.add(deployed(b, a, draft_kv_mb=8))) == ["verifier-3", "drafter-2"]
    assert names(cluster.release(first, first.instances)) == ["verifier-1"]
    assert names(cluster.release(second, second.instances)) == ["verifier-2", "drafter-1"]


def test_a_model_can_be_added_after_an_earlier_ones_folder_is_deleted(folders):
    (cluster := Deployments()).add(deployed(folders[0]))
    shutil.rmtree(folders[0])
    assert names(cluster.add(deployed(folders[1]))) == ["verifier-2", "drafter-2"]


def test_a_model_that_cannot_be_added_takes_no_instance(folders):
    (cluster := Deployments()).add(deployed(folders[0]))
    broken = deployed(folders[1], folders[1])
    (folders[1] / "config.json").unlink()
    with pytest.raises(FileNotFoundError):
        cluster.add(broken)
    assert names(cluster.instances()) == ["verifier-1", "drafter-1"]
    assert broken not in cluster.all


@pytest.mark.parametrize(
    ("other", "can"),
    [
        (verifier(context=512), True),
        (verifier(context=128), False),
        (verifier(OTHER_WEIGHTS), False),
        (verifier(identity=OTHER_WEIGHTS), False),
        (verifier(tokenizer=OTHER_WEIGHTS), False),
    ],
)
def test_a_busy_version_is_drained_only_if_another_can_take_its_sessions(folders, other, can):
    old, new = map(deployed, folders)
    old.status, new.status = verifier(context=256), other
    assert old.can_hand_over_to(new) == can


def test_further_models_inherit_only_the_machines_settings_and_need_names_of_their_own(tmp_path):
    file = tmp_path / "cluster.toml"
    shared = '[local]\ntarget = "a"\ndevices = ["cpu"]\nprecision = "int8"\n'
    file.write_text(f'{shared}models = [{{target = "b"}}, {{target = "c", devices = ["auto"]}}]')
    saved = load_config(load_config(file).save(tmp_path / "saved.toml"))
    found = [(m.served_name, *m.devices, m.precision) for m in saved.local_models()]
    assert found == [("a", "cpu", "int8"), ("b", "cpu", "exact"), ("c", "auto", "exact")]
    file.write_text(f'{shared}models = [{{target = "b", name = "a"}}]')
    with pytest.raises(UserError, match="two models are called a"):
        load_config(file).local_models()
    file.write_text(f'{shared}models = [{{target = "b", verifier = 2}}]')
    with pytest.raises(UserError, match="Did you mean verifiers"):
        load_config(file)
