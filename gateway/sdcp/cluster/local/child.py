"""One supervised process: how it is started, found to have failed, and started again."""

import asyncio
import logging
import os
import signal
import subprocess
import time
from contextlib import nullcontext, suppress
from pathlib import Path

import psutil

from sdcp.cluster.home import Home, ProcessId, private_opener
from sdcp.cluster.local import triton_server
from sdcp.cluster.local.logs import paused, rotate_if_full
from sdcp.cluster.local.plan import Launch, child_environment
from sdcp.errors import UserError

log = logging.getLogger(__name__)

_STEADY_AFTER_S = 2
_MAX_RESTART_DELAY_S = 10


class Child:
    def __init__(self, home: Home, launch: Launch) -> None:
        self.member = launch.member
        self._home = home
        self._launch = launch
        self._log = home.log(self.member.name)
        self._restart_delay_s = 0.0
        self._restart_at: float | None = None
        self._stubs: list[ProcessId] = []
        self._hang: asyncio.Task[str] | None = None

    def start(self) -> None:
        environment = self._launch.environment | self._home.process_label(self.member.name)
        self._process, self._log_start = spawn(self._launch.command, environment, self._log)
        self.member.process = ProcessId.of(self._process.pid)
        self._started_at = time.monotonic()
        self._restart_at = None
        if watchdog := self._launch.watchdog:
            self._hang = asyncio.create_task(watchdog.wait_for_hang(self._process.pid))

    def failure(self) -> str | None:
        """Return why the process has failed, such as "exited with 1", or None if it works."""
        if (code := self._process.poll()) is not None:
            names = {-number: number.name for number in signal.Signals}
            ended_by = names.get(code, f"signal {-code}")
            return f"exited with {code}" if code >= 0 else f"was ended by {ended_by}"
        if self._hang and self._hang.done():
            return self._hang.result()
        if self.member.role == "triton" and not self._stubs:
            # Triton's Python stubs are looked up once, because that reads every process.
            with suppress(psutil.NoSuchProcess):
                self._stubs = triton_server.model_processes(self._process.pid)
        # A Triton server outlives the process that holds its model, and then serves only errors.
        if self._stubs and not any(stub.find() for stub in self._stubs):
            return "lost its Python process"
        return None

    def send_heartbeats(self) -> None:
        for stub in self._stubs:
            triton_server.send_heartbeat_for(stub)

    def rotate_log(self) -> None:
        is_running = self._process.poll() is None
        rotate_if_full(self._log, paused(self._process.pid) if is_running else nullcontext())

    def restart_if_failed(self) -> None:
        """Restart the process if it has failed, with a growing delay if it keeps failing."""
        now = time.monotonic()
        if self._restart_at is None and (reason := self.failure()):
            log.warning("%s %s; restarting it", self.member.name, reason)
            self.reap()
            longer_s = min(2 * self._restart_delay_s + 0.2, _MAX_RESTART_DELAY_S)
            self._restart_delay_s = longer_s if now - self._started_at < _STEADY_AFTER_S else 0
            self._restart_at = now + self._restart_delay_s
        if self._restart_at is not None and now >= self._restart_at:
            try:
                self.start()
                self.member.restarts += 1
            except OSError as error:
                log.warning("%s could not be started: %s", self.member.name, error)
                self._restart_at = now + _STEADY_AFTER_S

    def terminate(self) -> None:
        """Ask the process to stop. A gateway first hands its sessions to others."""
        self._process.terminate()

    def reap(self) -> None:
        """Kill the whole process group, and wait until it is gone."""
        if self._hang:
            self._hang.cancel()
        self._hang, self._stubs = None, []
        if self.member.process is not None:
            self.member.process = None
            kill_group(self._process.pid)
            self._process.wait()
            with suppress(ChildProcessError):
                while True:
                    os.waitpid(-self._process.pid, 0)
            triton_server.remove_shared_memory(self._home.triton_repository(self.member.name))

    def start_failure(self) -> UserError:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(2)  # Triton reports the cause after its stub has gone.
        reason, hung = self.failure(), self._hang and self._hang.done()
        self.reap()
        text = self._log.read_bytes()[self._log_start :].decode(errors="replace").strip()
        cause = triton_server.load_failure(text)
        if not cause and self._process.returncode == -signal.SIGKILL and not hung:
            cause = "Memory may have run out: try a smaller model or fewer instances."
        cause = cause or text.rpartition("\n")[2][:400]
        name = self.member.name
        return UserError(f"{name} {reason} while starting. {cause}\nIts log is {self._log}")


def spawn(
    command: list[str], environment: dict[str, str], log: Path
) -> tuple[subprocess.Popen[bytes], int]:
    """Start a process that appends to a log. Return it, and the offset where its output begins."""
    with open(log, "ab", opener=private_opener) as output:
        log_start = output.tell()
        # With a process group of its own, the process gets no Ctrl-C that was meant for us, and
        # one signal ends a Triton server together with its stub.
        process = subprocess.Popen(
            command,
            env=child_environment() | environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    return process, log_start


def kill_group(leader: int) -> None:
    with suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGKILL)
