"""The earlier releases whose stored data this checkout must open, from the repository's history.

Each release gets a virtual environment of its own, because PYTHONPATH would not reach all of its
processes: Triton's Python stub ignores it, and takes its packages from the first python3 on PATH.
That environment installs nothing. It names the release's sources and then this environment's
packages in a .pth file, and Python does not follow the .pth files of a folder named in that way,
so this checkout's editable install stays out of sight.

The release's code is changed in one way: each package keeps its `__init__.py` open once it is
imported, so that a test can see from outside which processes run it.
"""

import fcntl
import shutil
import subprocess
import sysconfig
import venv
from hashlib import sha256
from pathlib import Path

import psutil

COMMIT = "c9a8b0a"
LATER_COMMIT = "cd27d7f"
CHECKOUT = Path(__file__).resolve().parents[2]
_KEEP_OPEN = '__import__("os").open(__file__, 0)  # This copy is from an earlier release.\n'


def release_python(commit: str) -> Path:
    """Return an interpreter that imports `sdcp` and `sdcp_models` from the release."""
    release = CHECKOUT / "build" / f"release-{commit}"
    environment = release / ".venv"
    path_file = Path(sysconfig.get_path("purelib", "venv", {"base": environment})) / "release.pth"
    recipe = f"# {sha256(Path(__file__).read_bytes()).hexdigest()}"
    paths = f"{recipe}\n{release}/gateway\n{release}/models\n{sysconfig.get_path('purelib')}\n"
    release.parent.mkdir(exist_ok=True)
    with release.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        # The file is written last, so a folder that is half made, moved or outdated is made again.
        if not path_file.exists() or path_file.read_text() != paths:
            shutil.rmtree(release, ignore_errors=True)
            _unpack_sources(commit, release)
            venv.create(environment, symlinks=True)
            path_file.write_text(paths)
    return environment / "bin" / "python"


def runs_the_release(pid: int) -> bool:
    """Whether the process has imported a package of the release, or a copy of one."""
    files = [Path(file.path) for file in psutil.Process(pid).open_files()]
    return any(file.name == "__init__.py" and _KEEP_OPEN in file.read_text() for file in files)


def _unpack_sources(commit, release):
    archive = subprocess.run(["git", "archive", commit], cwd=CHECKOUT, capture_output=True)
    if archive.returncode:
        raise RuntimeError(
            f"The earlier release is commit {commit}, which git cannot find in {CHECKOUT} "
            f"({archive.stderr.decode().strip()}). In a shallow clone, fetch it with "
            "`git fetch --unshallow`. Without a clone, make one with `git clone`."
        )
    release.mkdir()
    subprocess.run(["tar", "-x", "-C", release], input=archive.stdout, check=True)
    for package in ("gateway/sdcp", "models/sdcp_models"):
        with (release / package / "__init__.py").open("a") as source:
            source.write(_KEEP_OPEN)
