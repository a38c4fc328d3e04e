"""The Triton language builds a small C module to launch its kernels, when they first run."""

import os
import shutil
import sysconfig
from pathlib import Path

import triton

from sdcp_models.errors import ModelError


def check_compiler() -> None:
    """Say what that build lacks now, because its own error comes late and names no remedy."""
    if triton.knobs.build.impl:  # The host program has supplied its own way to build.
        return
    need = "the GPU's kernels need a C compiler"
    if (named := os.environ.get("CC")) is not None:
        if not shutil.which(named):
            raise ModelError(f"{need}, and CC names {named!r}, which is not a program")
    elif not (shutil.which("gcc") or shutil.which("clang")):
        raise ModelError(f"{need}; install gcc or clang, or name one in CC")
    # This is where the Triton language looks, and then where the compiler itself does.
    folders = [sysconfig.get_path("include", "posix_prefix")]
    for variable in ("CPATH", "C_INCLUDE_PATH"):
        folders += filter(None, os.environ.get(variable, "").split(os.pathsep))
    if not any(Path(folder, "Python.h").is_file() for folder in folders):
        raise ModelError(
            f"the GPU's kernels need Python.h, which is not in {folders[0]}; "
            "install Python's headers (python3-dev on Debian and Ubuntu)"
        )
