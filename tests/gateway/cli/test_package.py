"""The wheel and the sdist, and the command's own options."""

import re
import sys
import tarfile
import tomllib
from zipfile import ZipFile

import pytest

from sdcp.cli.main import COMMANDS
from tests.deploy.containers import ROOT, attempt, run

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def test_a_wheel_built_from_the_sdist_is_whole_and_needs_no_torch(tmp_path):
    def build(source, target):
        run("env", "-C", source, "hatchling", "build", "--target", target, "--directory", tmp_path)

    build(ROOT, "sdist")
    with tarfile.open(next(tmp_path.glob("*.tar.gz"))) as sdist:
        sdist.extractall(tmp_path / "unpacked", filter="data")
    (source,) = (tmp_path / "unpacked").iterdir()
    assert (source / "triton_repo/target/config.pbtxt").is_file()
    build(source, "wheel")

    wheel = ZipFile(next(tmp_path.glob("*.whl")))
    info = f"sdcp-{PROJECT['version']}.dist-info"
    places = {"gateway": "", "models": "", "triton_repo": "sdcp/cluster/models/triton_repo/"}
    expected = {
        prefix + str(file.relative_to(ROOT / folder))
        for folder, prefix in places.items()
        for file in (ROOT / folder).rglob("*.*")
        if "__pycache__" not in file.parts
    }
    assert {name for name in wheel.namelist() if not name.startswith(info)} == expected
    assert "Apache License" in wheel.read(f"{info}/licenses/LICENSE").decode()
    metadata = wheel.read(f"{info}/METADATA").decode()
    always = re.findall(r"^Requires-Dist: ([\w-]+)[^;\n]*$", metadata, re.M)
    assert "pyvoy" in always
    assert not {"torch", "numba", "nvidia-pytriton"} & set(always)


def test_version():
    assert run(sys.executable, "-m", "sdcp", "--version") == f"sdcp {PROJECT['version']}\n"


def test_a_misspelt_command_gets_a_suggestion():
    assert "'status'" in attempt("sdcp", "statsu").stderr


@pytest.mark.parametrize(
    ("typed", "offered"),
    [("sdcp ", COMMANDS), ("sdcp up --ver", ["--verifiers"]), ("sdcp serve r", ["router"])],
)
def test_completion(typed, offered):
    words = {"COMP_WORDS": typed, "COMP_CWORD": str(typed.count(" "))}
    assert sorted(run("sdcp", _SDCP_COMPLETE="complete_bash", **words).split()) == sorted(offered)
