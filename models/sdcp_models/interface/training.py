"""What `sdcp draft train` hands to the process that trains, which alone imports torch."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from sdcp_models.interface.precision import Precision

WORK_FOLDER = "training"
"""The folder for a training run's files. It is inside the model's, which may be a volume."""
JOB_FILE = "job.json"
ANSWERS_FOLDER = "answers"
STATE_FILE = "state.pt"


class TrainingData(BaseModel):
    """The inputs that determine the target's answers in a training run."""

    target: str
    """The digest of the target's weights."""
    precision: Precision
    max_tokens: int
    stop: list[int]
    prompts: list[list[int]]
    held_out: int
    """The number of leading prompts that are kept for the report, and never trained on."""


class TrainingJob(BaseModel):
    version: Literal[1] = 1
    data: TrainingData
    prompts_digest: str
    """The digest of the prompts' text, whose tokens change daily if the template has the date."""
    draft_digest: str
    target: Path
    draft: Path
    device: str
    minutes: float
