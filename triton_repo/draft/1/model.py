"""The draft model: proposes tokens, with rounded weights."""

import gc
import os
import sys
from pathlib import Path

# Triton searches this folder last, and a built repository's own copy of the package is here.
sys.path.insert(0, str(Path(__file__).parent))
# OpenMP reads this as torch loads it. By default llama.cpp's threads would spin for milliseconds
# after each pass, on cores that the other model and the gateways need.
os.environ.setdefault("GOMP_SPINCOUNT", "2000")
gc.disable()  # until the model loads: collecting takes a third of the time to import torch

from sdcp_models.triton_model import EngineModel  # noqa: E402


class TritonPythonModel(EngineModel):
    is_draft = True
