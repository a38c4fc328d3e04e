"""The child process in which vLLM runs. `worker.py` is its other end."""

import os
import socket
import subprocess
from collections.abc import Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from sdcp_models.checkpoints.engines import vllm_is_missing
from sdcp_models.errors import ModelError

_SCRIPT = Path(__file__).with_name("worker.py")
_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    # In the worker's own process, the engine core takes all of a call's requests in one batch.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
}


class VllmProcess:
    def __init__(self, python: Path, environment: Mapping[str, str], *start: Any) -> None:
        if not python.is_file():
            raise ModelError(vllm_is_missing(python))
        # vLLM compiles kernels with the programs of its own environment.
        path = os.pathsep.join([str(python.parent), *os.get_exec_path()])
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [python, "-P", _SCRIPT, str(theirs.fileno())],
                env={**os.environ, **_ENVIRONMENT, **environment, "PATH": path},
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )
        self._connection = Connection(ours.detach())
        self._failure: str | None = None
        self.facts: dict[str, Any] = self._exchange(start)

    def call(self, method: str, *arguments: Any) -> Any:
        """Call a method of the worker. After one failure all calls fail, until Triton restarts."""
        return self._exchange((method, arguments))

    def close(self) -> None:
        self._connection.close()
        self._process.kill()
        self._process.wait()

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
