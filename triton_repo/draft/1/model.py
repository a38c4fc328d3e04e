"""The draft model: proposes tokens, with rounded weights."""

from sdcp_models.triton_model import EngineModel


class TritonPythonModel(EngineModel):
    is_draft = True
