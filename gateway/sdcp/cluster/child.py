"""One supervised process."""

import logging
import os
import signal
import subprocess
import time
from contextlib import suppress

import psutil

from sdcp.cluster import triton_server
from sdcp.cluster.home import Home, ProcessId
from sdcp.cluster.plan import Launch, child_environment, triton_repository
from sdcp.errors import UserError

log = logging.getLogger(__name__)

_STEADY_AFTER_S = 2
_MOST_RESTART_PAUSE_S = 10


class Child:
    def __init__(self, home: Home, launch: Launch) -> None:
        self.member = launch.member
        self._home = home
        self._launch = launch
        self._log = home.log(self.member.name)
        self._pause_s = 0.0
        self._restart_at: float | None = None

    def start(self) -> None:
        with self._log.open("ab") as output:
            self._log_start = output.tell()
            # In a group of its own: Ctrl-C reaches only us, and Triton's stub dies with it.
            self._process = subprocess.Popen(
                self._launch.command,
                env=child_environment() | self._launch.environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        self.member.process = ProcessId.of(self._process.pid)
        self._started_at = time.monotonic()
        self._restart_at = None
        self._stubs: list[ProcessId] = []

    def has_died(self) -> bool:
        if self._process.poll() is not None:
            return True
        if self.member.role != "triton":
            return False
        # The server outlives the process that holds its model, and then serves only errors.
        with suppress(psutil.NoSuchProcess):
            # Looked up once: listing a process's children reads the whole process table.
            self._stubs = self._stubs or triton_server.model_processes(self._process.pid)
        return bool(self._stubs) and not any(stub.find() for stub in self._stubs)

    def keep_running(self) -> bool:
        """Returns whether its process changed."""
        now = time.monotonic()
        if self._restart_at is None and self.has_died():
            self.reap()
            log.warning("%s %s; restarting it", self.member.name, self._ending())
            flapping = now - self._started_at < _STEADY_AFTER_S
            self._pause_s = min(2 * self._pause_s + 0.2, _MOST_RESTART_PAUSE_S) if flapping else 0
            self._restart_at = now + self._pause_s
        if self._restart_at is None or now < self._restart_at:
            return False
        self.member.restarts += 1
        self.start()
        return True

    def terminate(self) -> None:
        """A gateway then hands its sessions on."""
        self._process.terminate()

    def reap(self) -> None:
        if self.member.process is not None:
            self.member.process = None
            kill_group(self._process.pid)
            self._process.wait()
            with suppress(ChildProcessError):
                while True:
                    os.waitpid(-self._process.pid, 0)
            triton_server.remove_shared_memory(triton_repository(self._home, self.member.name))

    def start_failure(self) -> UserError:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(2)  # Triton reports the cause after its stub has gone
        self.reap()
        text = self._log.read_bytes()[self._log_start :].decode(errors="replace").strip()
        cause = triton_server.load_failure(text) or text.rpartition("\n")[2][:400]
        if self._process.returncode == -signal.SIGKILL and not triton_server.load_failure(text):
            cause = "Memory may have run out: try a smaller model or fewer instances."
        name = self.member.name
        return UserError(f"{name} {self._ending()} while starting. {cause}\nIts log is {self._log}")

    def _ending(self) -> str:
        code = self._process.returncode
        return f"was ended by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"


def kill_group(leader: int) -> None:
    with suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGKILL)
