"""The draft model: proposes tokens, with rounded weights."""

import gc
import sys
from pathlib import Path

# Triton searches this folder last, and a built repository's own copy of the package is here.
sys.path.insert(0, str(Path(__file__).parent))
gc.disable()  # until the model loads: collecting takes a third of the time to import torch

from sdcp_models.triton_model import EngineModel  # noqa: E402


class TritonPythonModel(EngineModel):
    is_draft = True
