"""$SDCP_HOME: where a local cluster keeps its state, and how other commands find it."""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

import platformdirs
import psutil
from pydantic import BaseModel

from sdcp.errors import UserError


def replace_file(path: Path, text: str) -> None:
    """A reader sees the old content or the new."""
    draft = path.with_suffix(".new")
    draft.write_text(text, encoding="utf-8")
    draft.replace(path)


class ProcessId(BaseModel):
    """With its start time, so that a pid that has been reused is never signalled."""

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
    """One supervised process."""

    name: str
    role: str
    uri: str
    cert: Path
    key: Path
    metrics: str | None = None
    process: ProcessId | None = None
    restarts: int = 0


class RunState(BaseModel):
    version: Literal[1] = 1
    supervisor: ProcessId
    members: list[Member]
    waiting_for: list[str]  # empty once the cluster has answered


@dataclass(frozen=True, slots=True)
class Home:
    root: Path

    @classmethod
    def from_environment(cls) -> Self:
        root = os.environ.get("SDCP_HOME") or platformdirs.user_state_dir("sdcp")
        return cls(Path(root).expanduser().resolve())

    @property
    def run(self) -> Path:
        """Made anew at each start."""
        return self.root / "run"

    @property
    def logs(self) -> Path:
        return self.root / "logs"

    @property
    def operator_config(self) -> Path:
        return self.run / "operator.toml"

    @property
    def cache(self) -> Path:
        return self.root / "cache"

    def log(self, name: str) -> Path:
        return self.logs / f"{name}.log"

    def create(self) -> None:
        try:
            self.root.mkdir(parents=True, exist_ok=True, mode=0o700)
            self.logs.mkdir(exist_ok=True)
        except OSError as error:
            raise UserError(f"Cannot use {self.root}: {error.strerror}. Set SDCP_HOME.") from error

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        self.create()
        with (self.root / "lock").open("w") as lock:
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
            return RunState.model_validate_json((self.run / "state.json").read_bytes())
        except FileNotFoundError:
            return None

    def running_state(self) -> RunState:
        state = self.read_state()
        if state is None or state.supervisor.find() is None:
            raise UserError("No cluster is running. Start one with `sdcp up` or `make up`.")
        return state

    def write_state(self, state: RunState) -> None:
        replace_file(self.run / "state.json", state.model_dump_json(indent=1))
        targets = [
            {"targets": [member.metrics], "labels": {"instance": member.name}}
            for member in state.members
            if member.metrics
        ]
        replace_file(self.run / "prometheus-targets.json", json.dumps(targets, indent=1))

    def clear_state(self) -> None:
        (self.run / "state.json").unlink(missing_ok=True)
