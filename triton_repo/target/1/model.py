"""The target model: scores a draft and applies the acceptance rule."""

from sdcp_models.triton_model import EngineModel


class TritonPythonModel(EngineModel):
    is_draft = False
