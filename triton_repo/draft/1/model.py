"""The draft model: proposes tokens, with rounded weights."""

import sys
from pathlib import Path

# Triton searches this folder last, and a built repository's own copy of the package is here.
sys.path.insert(0, str(Path(__file__).parent))

from sdcp_models.triton_model import EngineModel


class TritonPythonModel(EngineModel):
    is_draft = True
