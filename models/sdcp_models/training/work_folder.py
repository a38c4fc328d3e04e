"""A training run's progress, kept on disk so that the same command can resume it."""

import json
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from sdcp_models.files import atomic_write
from sdcp_models.interface.training import ANSWERS_FOLDER, STATE_FILE
from sdcp_models.training.answers import Answer


@dataclass(slots=True)
class Position:
    """How far the fine-tuning has come."""

    answers_seen: int = 0
    seconds: float = 0


class WorkFolder:
    def __init__(self, folder: Path) -> None:
        self._answers = folder / ANSWERS_FOLDER
        self._state = folder / STATE_FILE
        self._answers.mkdir(exist_ok=True)
        stored = [json.loads(file.read_bytes()) for file in self._answers.glob("*.json")]
        self.answers = {item["answer"]["index"]: Answer(**item["answer"]) for item in stored}
        self.answering_s: float = max((item["seconds"] for item in stored), default=0)
        """The seconds that the target had spent answering prompts, as of its latest answer."""
        self._started = time.monotonic() - self.answering_s

    def elapsed_s(self) -> float:
        """Return the time since the run began, less any time for which it was stopped."""
        return time.monotonic() - self._started

    def add(self, answer: Answer) -> None:
        self.answers[answer.index], self.answering_s = answer, self.elapsed_s()
        item = {"answer": asdict(answer), "seconds": self.answering_s}
        with atomic_write(self._answers / f"{answer.index}.json") as file:
            file.write(json.dumps(item).encode())

    @property
    def has_state(self) -> bool:
        return self._state.exists()

    def save_state(self, student: dict[str, Any], position: Position) -> None:
        with atomic_write(self._state) as file:
            torch.save({"student": student, "position": asdict(position)}, file)

    def load_state(self) -> tuple[dict[str, Any], Position]:
        state = torch.load(self._state, map_location="cpu", weights_only=True)
        return state["student"], Position(**state["position"])
