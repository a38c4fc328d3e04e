"""What can be known of the images without building them."""

import tomllib
from pathlib import Path

import pytest
import yaml

from sdcp.cluster.local.triton_server import environment
from sdcp_models.backends.vllm import child
from tests.deploy.containers import DEPLOY, ROOT, run

IMAGES = ("gateway", "triton", "vllm")
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())


def instructions(image, name):
    lines = (DEPLOY / image / "Dockerfile").read_text().replace("\\\n", "").splitlines()
    return [line.split()[1:] for line in lines if line.startswith(f"{name} ")]


def copied(image):
    local = [words for words in instructions(image, "COPY") if not words[0].startswith("--from")]
    return [ROOT / source for words in local for source in words[:-1] if source[0] != "-"]


def within(path, folders):
    return any(path.is_relative_to(folder) for folder in folders)


@pytest.mark.parametrize("image", IMAGES)
def test_the_context_holds_what_is_copied_and_no_keys(image):
    rules = (ROOT / ".dockerignore").read_text().splitlines()
    context = [ROOT / rule[1:] for rule in rules[rules.index("*") :] if rule.startswith("!")]
    assert all(source.exists() and within(source, context) for source in copied(image))
    assert not within(DEPLOY / "compose" / "state", context)


def test_the_gateway_image_copies_all_that_the_wheel_is_built_from():
    packages = [ROOT / p for p in PROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]]
    linked = [path.resolve() for p in packages for path in p.rglob("*") if path.is_symlink()]
    assert linked
    for path in [*packages, *linked, ROOT / PROJECT["project"]["readme"]]:
        assert within(path, copied("gateway"))


@pytest.mark.parametrize("image", IMAGES)
def test_the_user_is_a_number_that_kubernetes_can_tell_from_root(image):
    assert int(instructions(image, "USER")[-1][0].partition(":")[0]) > 0


def test_the_image_installs_the_vllm_that_the_engine_insists_on():
    (pin,) = (ROOT / source for source, _ in instructions("vllm", "COPY"))
    assert pin.read_text() == f"vllm=={child.VERSION}\n"
    assert pin.parent == Path(child.__file__).parent


def test_triton_is_tuned_and_pinned_as_the_local_one_is():
    variables = {word for words in instructions("triton", "ENV") for word in words}
    assert {f"{k}={v}" for k, v in environment().items() if k.startswith("MALLOC_")} <= variables
    pinned = (ROOT / "constraints.txt").read_text().replace("_", "-").splitlines()
    wanted = (DEPLOY / "triton" / "requirements.txt").read_text().splitlines()[1:]
    assert set(wanted) <= {line.partition("==")[0] for line in pinned}


@pytest.mark.parametrize("image", IMAGES)
def test_make_builds_the_image_that_the_chart_names(image):
    values = yaml.safe_load((DEPLOY / "helm/sdcp/values.yaml").read_text())
    for_vllm = yaml.safe_load((DEPLOY / "helm/vllm.yaml").read_text())["verifier"]["triton"]
    values["images"]["vllm"] = for_vllm["image"].removeprefix("registry.example/")
    chart = yaml.safe_load((DEPLOY / "helm/sdcp/Chart.yaml").read_text())
    command = run("make", "-C", ROOT, "--dry-run", f"{image}-image", MAKEFLAGS="", REGISTRY="")
    assert f"--file deploy/{image}/Dockerfile --tag {values['images'][image]} " in command
    assert chart["appVersion"] == PROJECT["project"]["version"]
