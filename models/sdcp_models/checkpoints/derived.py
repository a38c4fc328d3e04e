"""Folders that we make from a user's files, so that every model looks like an ordinary checkpoint.

They are in the Hugging Face cache, and are made again if they are deleted.
"""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from tempfile import TemporaryDirectory

from huggingface_hub import cached_assets_path

from sdcp_models.errors import first_line

_PACKAGE_PARENT = Path(__file__).parents[2]


def file_state(file: Path) -> list[int]:
    """Return numbers that change when the file is written or replaced, even if it is backdated."""
    status = file.stat()
    return [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def derived_path(kind: str, version: int, sources: Iterable[Path]) -> Path:
    """Name the folder to derive from `sources`. The name changes when any of them does."""
    files = [(str(file), *file_state(file)) for file in sources]
    key = json.dumps([version, *files])
    return cached_assets_path("sdcp", kind) / sha256(key.encode()).hexdigest()[:32]


def make_once(folder: Path, fill: Callable[[Path], None]) -> Path:
    """Create the folder with `fill`, unless it exists. It appears whole or not at all."""
    if not folder.is_dir():
        with TemporaryDirectory(dir=folder.parent) as scratch:
            (staging := Path(scratch, "model")).mkdir()
            fill(staging)
            with suppress(OSError):  # Another process may have made it meanwhile.
                staging.rename(folder)
    return folder


def run_module(name: str, *arguments: str | Path) -> subprocess.CompletedProcess[str]:
    """Run a module in a child process, for work that imports torch or may crash on a bad file."""
    # A built model repository has its own copy of this package.
    search = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(_PACKAGE_PARENT)]))
    return subprocess.run(
        [sys.executable, "-P", "-m", name, *arguments],
        env=os.environ | {"PYTHONPATH": search},
        capture_output=True,
        text=True,
        errors="replace",
    )


def module_main(work: Callable[..., None]) -> None:
    """In a process that `run_module` started, call `work` with its paths, and print any error."""
    try:
        work(*map(Path, sys.argv[1:]))
    except Exception as error:  # transformers and PEFT report a bad file with many kinds.
        print(first_line(error))
        sys.exit(1)
