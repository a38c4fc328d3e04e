"""What `sdcp repo build` writes, and what it refuses. test_fleet.py serves such a repository."""

import json
import re
import shutil
import sys
from importlib.metadata import packages_distributions

import pytest

from sdcp.cluster.doctor.triton import check_repository
from sdcp.cluster.models import repository
from sdcp.cluster.settings.config import Local
from sdcp.errors import UserError
from sdcp_models.checkpoints.locating import find_checkpoint
from sdcp_models.interface.precision import Precision


@pytest.fixture
def model(tmp_path):
    """In two shards, and all links, as in the hub's cache."""
    shards = {"b": "model-2.safetensors", "a": "model-1.safetensors"}
    files = {
        "config.json": "{}",
        "tokenizer.json": "{}",
        **{name: name for name in shards.values()},
    }
    files["model.safetensors.index.json"] = json.dumps({"weight_map": shards})
    folder = tmp_path / "model"
    folder.mkdir()
    for name, text in files.items():
        (tmp_path / f"blob-{name}").write_text(text)
        (folder / name).symlink_to(tmp_path / f"blob-{name}")
    return folder


async def test_a_repository_holds_all_that_it_needs(model, tmp_path):
    folder = tmp_path / "built"
    manifest = repository.build(
        folder, Local(target=str(model), drafts=["lookup"], devices=["cuda:1"])
    )
    assert {p.name for p in folder.iterdir()} == {"target", "manifest.json", "requirements.txt"}
    assert not any(path.is_symlink() for path in folder.rglob("*"))
    config = (folder / "target/config.pbtxt").read_text()
    assert ("cuda:1" in config, str(tmp_path) in config) == (True, False)
    assert manifest.models["target"].model == find_checkpoint(str(model)).weights_digest()

    code = "".join(file.read_text() for file in folder.rglob("*.py"))
    imported = set(re.findall(r"^\s*(?:from|import) (\w+)[\w.]*(?:$| import | as )", code, re.M))
    imported -= {*sys.stdlib_module_names, "sdcp_models", "triton_python_backend_utils"}
    imported -= {"vllm", "llama_cpp"}  # The native engine imports neither.
    imported -= {"peft"}  # An adapter is merged when the repository is built.
    needed = {packages_distributions()[name][0].replace("_", "-") for name in imported}
    assert needed == set(re.findall(r"^[\w-]+", (folder / "requirements.txt").read_text(), re.M))

    (folder / "target/1/checkpoint/model-2.safetensors").write_text("cut sh")
    finding = (await check_repository(folder, {})).findings[0]
    assert (finding.level, "checkpoint/model-2.safetensors" in finding.text) == ("FAULT", True)


def test_a_precision_is_in_the_targets_parameters_and_digest(model, tmp_path):
    folder = tmp_path / "built"
    models = repository.build(
        folder,
        Local(target=str(model), drafts=[str(model)], devices=["auto"], precision=Precision.INT8),
    ).models
    assert models["target"].model == Precision.INT8.model_digest(models["draft"].model)
    configs = [(folder / name / "config.pbtxt").read_text() for name in ("target", "draft")]
    assert [('"int8"' in text, '"cpu"' in text) for text in configs] == [
        (True, True),
        (False, False),
    ]


def test_a_build_keeps_what_is_there(model, tmp_path):
    folder = tmp_path / "built"
    (folder / "resnet").mkdir(parents=True)
    (folder / "requirements.txt").write_text("mine")
    with pytest.raises(UserError, match=r"requirements\.txt is in the way"):
        repository.build(folder, Local(target=str(model), drafts=[str(model)], devices=["cpu"]))
    (folder / "requirements.txt").rename(folder / "resnet/kept")
    repository.build(folder, Local(target=str(model), drafts=[str(model)], devices=["cpu"]))
    assert (folder / "resnet/kept").read_text() == "mine"


@pytest.mark.parametrize(
    ("file", "text", "words"),
    [
        ("tokenizer.json", "{ }", "tokenizer.json is damaged"),
        ("model.safetensors.index.json", '{"weight_map": {"a": "gone"}}', "has no gone"),
        ("model.safetensors.index.json", "[", "is damaged"),
    ],
)
def test_a_refused_build_leaves_nothing(model, tmp_path, file, text, words):
    draft = shutil.copytree(model, tmp_path / "draft")
    (draft / file).write_text(text)
    with pytest.raises(UserError, match=words):
        repository.build(
            tmp_path / "built", Local(target=str(model), drafts=[str(draft)], devices=["cpu"])
        )
    assert not list(tmp_path.glob("built/*"))
