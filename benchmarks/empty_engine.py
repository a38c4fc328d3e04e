"""A Triton model that runs the real engine over a runner that computes nothing."""

import torch

from sdcp_models import triton_model
from sdcp_models.backends.runner import LoadedModel
from sdcp_models.engine.engine import Engine

VOCAB = 64
FAVOURITE = 7
"""The token that has the largest logit at every position."""


class EmptyRunner:
    max_rows = 1 << 16

    def __init__(self):
        self._logits = torch.zeros(self.max_rows, VOCAB)
        self._logits[:, FAVOURITE] = 1

    def forward(self, spans, drawn=None):
        return self._logits[: sum(span.logit_rows for span in spans)]


def start_engine(*_, **__):
    torch.set_num_threads(1)
    model = LoadedModel(
        runner=EmptyRunner(),
        pool=None,
        vocab=VOCAB,
        context=1 << 16,
        pages_total=1 << 16,
        weight_bytes=0,
        page_bytes=1,
        kv_format="empty",
        weights_digest="00" * 32,
        tokenizer_digest="00" * 32,
    )
    return Engine(model)


triton_model.start_engine = start_engine


class TritonPythonModel(triton_model.EngineModel):
    is_draft = False
