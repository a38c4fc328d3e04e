"""The folder $SDCP_HOME, where a local cluster keeps its state and other commands find it.

The supervisor lists its processes in a state file. That file can be behind, when the disk is full
or the supervisor was killed before it could write. So each process also carries a label in its
environment, by which it can be found in the kernel's process table without any file.
"""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal, Self

import platformdirs
import psutil
from pydantic import BaseModel, ValidationError

from sdcp.errors import UserError
from sdcp_models.files import atomic_write

_LABEL = "SUPERVISED_BY_SDCP"  # A name that began with SDCP_ would be read as a setting.
NO_SUPERVISOR = (
    "The cluster's supervisor has died, so nothing restarts or scales its processes. "
    "`sdcp down` stops them, and `sdcp up` replaces them."
)


def private_opener(path: str, flags: int) -> int:
    """Open a file for `open`, so that a new one can be read only by its owner."""
    return os.open(path, flags, 0o600)


def replace_file(path: Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode())


class ProcessId(BaseModel):
    """A pid with its start time, so that a pid that has been reused is never signalled."""

    pid: int
    started_after_boot_s: float

    @classmethod
    def of(cls, pid: int) -> Self:
        return cls(
            pid=pid, started_after_boot_s=psutil.Process(pid).create_time() - psutil.boot_time()
        )

    def find(self) -> psutil.Process | None:
        try:
            process = psutil.Process(self.pid)
            same = abs(self.of(self.pid).started_after_boot_s - self.started_after_boot_s) < 2
            return process if same and process.status() != psutil.STATUS_ZOMBIE else None
        except psutil.Error:
            return None


class Member(BaseModel):
    """One supervised process, as the state file lists it."""

    name: str
    role: str
    uri: str
    cert: Path
    key: Path
    metrics: str | None = None
    process: ProcessId | None = None
    restarts: int = 0

    def find(self) -> psutil.Process | None:
        return self.process.find() if self.process else None


def triton_name(gateway: str) -> str:
    """Return the name of the Triton server that serves a local verifier or drafter."""
    return gateway.replace("verifier", "triton-target").replace("drafter", "triton-draft")


class RunState(BaseModel):
    version: Literal[1] = 1
    supervisor: ProcessId
    members: list[Member]
    waiting_for: list[str]  # These members are starting. It is empty once the cluster answers.
    notes: list[str] = []  # `sdcp up` prints these once the cluster answers.


class Home:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.logs = root / "logs"
        self.etcd = root / "etcd"
        self.certs = root / "certs"
        self.cache = root / "cache"
        self.start_cache = root / "start-cache"
        self.saved_models = root / "models.json"
        self.run = root / "run"  # This folder is made anew at each start.
        self.operator_config = self.run / "operator.toml"
        self.control_file = self.run / "scale.json"
        self.state_file = self.run / "state.json"

    @classmethod
    def from_environment(cls) -> Self:
        root = os.environ.get("SDCP_HOME") or platformdirs.user_state_dir("sdcp")
        return cls(Path(root).expanduser().resolve())

    def log(self, name: str) -> Path:
        return self.logs / f"{name}.log"

    def triton_repository(self, name: str) -> Path:
        return self.run / name

    def create(self) -> None:
        """Make the private folders. An existing root keeps its mode, as it may have other uses."""
        try:
            self.root.mkdir(parents=True, exist_ok=True, mode=0o700)
            for folder in (self.etcd, self.certs, self.cache, self.start_cache, self.logs):
                folder.mkdir(exist_ok=True, mode=0o700)
                folder.chmod(0o700)  # An existing folder may be readable by others.
        except OSError as error:
            raise UserError(f"Cannot use {self.root}: {error.strerror}. Set SDCP_HOME.") from error

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        self.create()
        with open(self.root / "lock", "w", encoding="utf-8", opener=private_opener) as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UserError(
                    "A cluster is already running. Stop it with `sdcp down`, or set SDCP_HOME "
                    "and --port to start another."
                ) from None
            yield

    def read_state(self) -> RunState | None:
        try:
            return RunState.model_validate_json(self.state_file.read_bytes())
        except (FileNotFoundError, ValidationError):
            return None

    def running_state(self) -> RunState:
        if (state := self.live_state()) is None:
            raise UserError("No cluster is running. Start one with `sdcp up` or `make up`.")
        return state

    def live_state(self) -> RunState | None:
        """Return the cluster's state with current pids, or None if none of its processes runs."""
        if (state := self.read_state()) is None:
            return None
        if gone := {member.name: member for member in state.members if not member.find()}:
            for name, process in self.labelled_processes():
                with suppress(ProcessLookupError):
                    # A member leads its session. The processes that it starts inherit its label.
                    if name in gone and os.getsid(process.pid) == process.pid:
                        gone[name].process = process
        is_running = state.supervisor.find() or any(member.find() for member in state.members)
        return state if is_running else None

    def process_label(self, member: str) -> dict[str, str]:
        """Return the environment variable that marks a process as this cluster's."""
        return {_LABEL: str(self.run / member)}

    def labelled_processes(self) -> Iterator[tuple[str, ProcessId]]:
        """Yield each process that a supervisor of this home started, with its member's name."""
        for pid in psutil.pids():
            with suppress(psutil.Error, OSError):
                label = Path(psutil.Process(pid).environ().get(_LABEL, ""))
                if label.parent == self.run:
                    yield label.name, ProcessId.of(pid)

    def write_state(self, state: RunState) -> None:
        """Write the state file, after Prometheus's list of targets so that the list never lags."""
        targets = [
            {"targets": [member.metrics], "labels": {"instance": member.name}}
            for member in state.members
            if member.metrics
        ]
        replace_file(self.run / "prometheus-targets.json", json.dumps(targets, indent=1))
        replace_file(self.state_file, state.model_dump_json(indent=1))
