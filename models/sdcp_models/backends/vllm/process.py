"""The child process in which vLLM runs. `child.py` is its other end."""

import os
import socket
import subprocess
from collections.abc import Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from sdcp_models.backends.vllm.messages import Facts, Wishes
from sdcp_models.checkpoints.engines import vllm_is_missing
from sdcp_models.errors import ModelError

_PACKAGE = Path(__file__).parents[2]
_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # The child drives the engine core itself.
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
}


class VllmProcess:
    def __init__(self, python: Path, environment: Mapping[str, str], wishes: Wishes) -> None:
        if not python.is_file():
            raise ModelError(vllm_is_missing(python))
        # vLLM compiles kernels with the programs of its own environment.
        path = os.pathsep.join([str(python.parent), *os.get_exec_path()])
        # The folder around our package may hold libraries that would hide vLLM's own versions.
        self._imports = TemporaryDirectory(prefix="sdcp-vllm-")
        Path(self._imports.name, _PACKAGE.name).symlink_to(_PACKAGE)
        imports = os.pathsep.join(filter(None, [self._imports.name, os.getenv("PYTHONPATH")]))
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [python, "-P", "-m", f"{__package__}.child", str(theirs.fileno())],
                env={
                    **os.environ,
                    **_ENVIRONMENT,
                    **environment,
                    "PATH": path,
                    "PYTHONPATH": imports,
                },
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )
        self._connection = Connection(ours.detach())
        self._failure: str | None = None
        self.released: list[str] = []
        """The sessions that have ended since the last call, which tells the child of them."""
        self.facts: Facts = self._exchange(wishes)

    def call(self, method: str, *arguments: Any) -> Any:
        """Call a method of the child. After one failure all calls fail, until Triton restarts."""
        released, self.released = self.released, []
        return self._exchange((method, arguments, released))

    def close(self) -> None:
        self._connection.close()
        self._process.kill()
        self._process.wait()
        self._imports.cleanup()

    def _exchange(self, message: Any) -> Any:
        if self._failure is None:
            try:
                self._connection.send(message)
                self._failure, result = self._connection.recv()
            except (EOFError, OSError):
                self._failure = "vLLM's process has died"
            if self._failure is None:
                return result
            self.close()
        raise ModelError(self._failure)
