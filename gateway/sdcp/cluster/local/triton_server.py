"""Runs the tritonserver of NVIDIA's PyTriton wheel on a copy of our model repository.

The server runs the model's Python code in a second process, which Triton calls the stub.
"""

import importlib.metadata
import os
import re
import shutil
import sys
from contextlib import suppress
from functools import cache
from hashlib import sha256
from pathlib import Path

import psutil
from find_libpython import find_libpython

from sdcp.adapters.tls.files import TlsFiles
from sdcp.cluster.home import ProcessId

_STUB = "triton_python_backend_stub"
_SHARED_MEMORY = Path("/dev/shm")
# `send_heartbeat_for` depends on the layout of shared memory in this release of the wheel.
_KNOWN_WHEEL = "0.7.0"
_BLOCK_HEADER_BYTES = 16
# By default glibc hands a freed buffer of a KV page's size back to the kernel, and faulting the
# next one in costs more than the page's transfer.
_REUSE_LARGE_BUFFERS = {
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(128 << 20),
    "MALLOC_ARENA_MAX": "1",  # The other arenas ignore the trim threshold.
}
VLLM_ON_LOOPBACK = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}


def _installed(path: str) -> Path:
    return Path(str(importlib.metadata.distribution("nvidia-pytriton").locate_file(path)))


def write_backends(folder: Path) -> None:
    """Copy Triton's Python backend, together with the wheel's stub for this Python version."""
    server, backend = _installed("pytriton/tritonserver"), folder / "python"
    shutil.copytree(server / "backends" / "python", backend)
    version = f"{sys.version_info.major}.{sys.version_info.minor}"
    shutil.copy(server / "python_backend_stubs" / version / _STUB, backend)
    (backend / _STUB).chmod(0o755)


def environment() -> dict[str, str]:
    libraries = [Path(find_libpython()).parent, _installed("nvidia_pytriton.libs")]
    # A GPU's driver may be found only through the user's own list.
    inherited = filter(None, [os.environ.get("LD_LIBRARY_PATH")])
    return {
        **_REUSE_LARGE_BUFFERS,
        **VLLM_ON_LOOPBACK,
        # The stub ignores PYTHONPATH, and takes its packages from the first python3 on PATH.
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()]),
        "LD_LIBRARY_PATH": os.pathsep.join([*map(str, libraries), *inherited]),
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    }


def command(repository: Path, backends: Path, port: int, tls: TlsFiles) -> list[str]:
    return [
        str(_installed("pytriton/tritonserver/bin/tritonserver")),
        f"--model-repository={repository}",
        f"--backend-directory={backends}",
        f"--backend-config=python,shm-region-prefix-name={_shared_memory_prefix(repository)}",
        "--disable-auto-complete-config",  # Auto-completion would import the model twice.
        "--allow-http=false",
        "--allow-metrics=false",
        "--grpc-address=127.0.0.1",
        f"--grpc-port={port}",
        "--grpc-use-ssl-mutual=true",
        f"--grpc-root-cert={tls.ca}",
        f"--grpc-server-cert={tls.cert}",
        f"--grpc-server-key={tls.key}",
    ]


def model_processes(server_pid: int) -> list[ProcessId]:
    """Return a server's stubs that hold a model. Triton first runs a trial stub with none."""
    children = psutil.Process(server_pid).children()
    return [ProcessId.of(c.pid) for c in children if "/model.py" in " ".join(c.cmdline())]


def has_loaded(server_pid: int) -> bool:
    """Tell whether a Triton server has loaded its model, which it does before it listens."""
    with suppress(psutil.Error):
        connections = psutil.Process(server_pid).net_connections()
        return any(connection.status == psutil.CONN_LISTEN for connection in connections)
    return False


def model_cpu_s(server_pid: int) -> float:
    """Return the CPU time of a server's stub, and of any process that the stub started."""
    with suppress(psutil.Error):
        children = psutil.Process(server_pid).children(recursive=True)
        return sum(sum(child.cpu_times()[:4]) for child in children)
    return 0


def send_heartbeat_for(stub: ProcessId) -> None:
    """Tell a server that its stub is alive. Call this several times a second.

    While the server waits for a reply, it clears a flag in shared memory every second, and a
    thread of the stub sets it again. If one second passes without that, the server fails the
    request and frees its memory. A stub that was only paused, or swapped out, then wakes to freed
    memory and crashes. Triton has no setting for that second, so we set the flag too, and leave it
    to the watchdog to say when a stub has hung.
    """
    if not (_is_known_wheel() and (process := stub.find())):
        return
    with suppress(psutil.Error, OSError, IndexError):  # The stub may exit at any moment.
        # The stub's arguments name the region, and the block that starts with the flag. See
        # IPCControlShm and StubLauncher in triton-inference-server/python_backend, r24.10.
        arguments = process.cmdline()
        with (_SHARED_MEMORY / arguments[2].lstrip("/")).open("r+b", buffering=0) as region:
            region.seek(int(arguments[7]) + _BLOCK_HEADER_BYTES)
            region.write(b"\x01")


@cache
def _is_known_wheel() -> bool:
    return importlib.metadata.version("nvidia-pytriton") == _KNOWN_WHEEL


def remove_shared_memory(repository: Path) -> None:
    """Remove the shared memory regions that a killed Triton server has left behind."""
    for region in _SHARED_MEMORY.glob(f"{_shared_memory_prefix(repository)}*"):
        region.unlink(missing_ok=True)


def load_failure(log: str) -> str | None:
    """Pick the model's own error message out of Triton's log of a failed load."""
    found = re.search(r"failed to load '\w+' version \d+: \w+: (?:\w+: )?(.+)", log)
    return found[1].partition(r"\n")[0] if found else None


def _shared_memory_prefix(repository: Path) -> str:
    return f"sdcp_{sha256(bytes(repository)).hexdigest()[:12]}_"
