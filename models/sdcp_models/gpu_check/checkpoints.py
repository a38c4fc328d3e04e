"""Loads small checkpoints from disk, the way that a model server does.

Loading ends with the start-up trial, which compares the runner with transformers. So these cover
what the large shapes leave out: the other number types, and the general runner.
"""

from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import AutoConfig

from sdcp_models.backends.gpu.fused import FusedRunner
from sdcp_models.backends.gpu.general import GeneralRunner
from sdcp_models.errors import ModelError
from sdcp_models.gpu_check.subject import SMALL_SHAPE, random_model
from sdcp_models.loading.load import load


def save_checkpoint(model: Any, folder: str) -> None:
    model.save_pretrained(folder)
    tokenizer = Tokenizer(WordLevel({str(i): i for i in range(model.config.vocab_size)}, "0"))
    tokenizer.save(str(Path(folder, "tokenizer.json")))


@dataclass(frozen=True, slots=True)
class SmallCheckpoint:
    model_type: str
    dtype: torch.dtype
    runner: type

    def __str__(self) -> str:
        return f"{self.model_type} in {self.dtype} loads, with the {self.runner.__name__}"

    def check(self, device: str) -> None:
        """Raise ModelError unless the checkpoint loads and gets the runner that it should."""
        config = AutoConfig.for_model(self.model_type, **SMALL_SHAPE.settings)
        with TemporaryDirectory() as folder:
            save_checkpoint(random_model(config, self.dtype, torch.device("cpu")), folder)
            runner = load(folder, kv_mb=1, device=device).runner
        if not isinstance(runner, self.runner):
            raise ModelError(f"it got the {type(runner).__name__}")


CHECKPOINTS = (
    SmallCheckpoint("llama", torch.float32, FusedRunner),
    SmallCheckpoint("qwen3", torch.float16, FusedRunner),
    SmallCheckpoint("gemma", torch.bfloat16, GeneralRunner),
)
