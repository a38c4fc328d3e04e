"""The draft model: proposes tokens, with int8 weights."""

from sdcp_models.triton_model import EngineModel


class TritonPythonModel(EngineModel):
    is_draft = True
