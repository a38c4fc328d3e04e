"""Checks for the C compiler with which the Triton language builds its kernels' launcher."""

import os
import shutil
import sysconfig
from pathlib import Path

import triton

from sdcp_models.errors import ModelError


def check_compiler() -> None:
    """Raise if a C compiler or Python.h is missing. Triton's own error is late and unhelpful."""
    if triton.knobs.build.impl:  # The host program has supplied its own way to build.
        return
    need = "the GPU's kernels need a C compiler"
    if (named := os.environ.get("CC")) is not None:
        if not shutil.which(named):
            raise ModelError(f"{need}, and CC names {named!r}, which is not a program")
    elif not (shutil.which("gcc") or shutil.which("clang")):
        raise ModelError(f"{need}; install gcc or clang, or name one in CC")
    # The Triton language looks for headers in the first folder, and the compiler in the others.
    folders = [sysconfig.get_path("include", "posix_prefix")]
    for variable in ("CPATH", "C_INCLUDE_PATH"):
        folders += filter(None, os.environ.get(variable, "").split(os.pathsep))
    if not any(Path(folder, "Python.h").is_file() for folder in folders):
        raise ModelError(
            f"the GPU's kernels need Python.h, which is not in {folders[0]}; "
            "install Python's headers (python3-dev on Debian and Ubuntu)"
        )
