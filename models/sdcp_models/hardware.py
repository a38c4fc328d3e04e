"""This machine's CPU, GPUs and free memory. Gateways may import this module."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

_ROOT = Path("/")
_NO_AVX_IN_NUMBA = ("corei7-avx", "core-avx-i", "sandybridge", "ivybridge", "nocona")
"""Numba generates no AVX instructions for these CPUs, unless NUMBA_ENABLE_AVX is set."""
# Each version of cgroups has a line in /proc/self/cgroup, a folder, and files for limit and usage.
_CGROUPS = (
    (r"^0::/(.*)", "sys/fs/cgroup", "memory.max", "memory.current"),
    (
        r"^\d+:memory:/(.*)",
        "sys/fs/cgroup/memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
    ),
)


@dataclass(frozen=True, slots=True)
class Cpu:
    """A CPU's name and instruction set extensions, as LLVM spells them."""

    name: str
    features: frozenset[str]

    @property
    def has_bf16(self) -> bool:
        return "avx512bf16" in self.features

    @property
    def has_vnni(self) -> bool:
        """Whether the CPU's widest vectors have a dot product of 8-bit integers."""
        return ("avx512vnni" if "avx512f" in self.features else "avxvnni") in self.features


def detect_cpu() -> Cpu:
    """Return the CPU that Numba compiles for, under Numba's own environment variables.

    A kernel that used an instruction which Numba has turned off would not compile.
    """
    from llvmlite import binding as llvm  # It is installed only where models run.

    name = os.getenv("NUMBA_CPU_NAME", llvm.get_host_cpu_name())
    listed = os.getenv("NUMBA_CPU_FEATURES", "" if name.lower() == "generic" else None)
    if listed is None:
        listed = ""
        with suppress(RuntimeError):  # LLVM cannot list the features of every architecture.
            listed = llvm.get_host_cpu_features().flatten()
        if not int(os.getenv("NUMBA_ENABLE_AVX", name not in _NO_AVX_IN_NUMBA)):
            listed = listed.replace("+avx", "-avx")
    return Cpu(name, frozenset(re.findall(r"\+([^,]+)", listed)))


def cpu_brand() -> str:
    found = re.search(r"^model name\s*: (.*)", (_ROOT / "proc/cpuinfo").read_text(), re.MULTILINE)
    return found[1].strip() if found else "CPU"


def usable_cores() -> int:
    return len(os.sched_getaffinity(0))


def has_nvidia_driver() -> bool:
    """Whether the machine has a GPU that the user has not hidden from this process."""
    return Path("/dev/nvidiactl").exists() and os.getenv("CUDA_VISIBLE_DEVICES") not in ("", "-1")


def gpu_index(device: str) -> int:
    """Return the N of "cuda:N", or 0 for a device that names no index."""
    return int(device.partition(":")[2] or 0)


def free_bytes() -> int:
    """Return the memory that this process can still take, within the limits of its cgroups."""
    available = _sum_of("MemAvailable:", (_ROOT / "proc/meminfo").read_text("ascii")) << 10
    return min([available, *_room_in_cgroups()])


def _room_in_cgroups() -> Iterator[int]:
    memberships = (_ROOT / "proc/self/cgroup").read_text("utf-8")
    for line, mount, limit, usage in _CGROUPS:
        for own in map(Path, re.findall(line, memberships, re.MULTILINE)):
            for folder in (_ROOT / mount / group for group in (own, *own.parents)):
                with suppress(OSError, ValueError):  # No such file, or "max", means no limit.
                    room = int((folder / limit).read_bytes()) - int((folder / usage).read_bytes())
                    # The usage counts cached files, which the kernel gives up on demand.
                    stat = (folder / "memory.stat").read_text("ascii")
                    total = "total_" if "total_active_file" in stat else ""
                    yield room + _sum_of(f"{total}(?:in)?active_file", stat)


def _sum_of(name: str, table: str) -> int:
    return sum(map(int, re.findall(rf"^{name} +(\d+)", table, re.MULTILINE)))
