"""A Triton model that runs the real engine over a runner that computes nothing.

It imports whichever `sdcp_models` its Triton server finds, so the same file serves this checkout
and the earlier release, and each speaks its own wire format.
"""

import torch

from sdcp_models import triton_model
from sdcp_models.backends.runner import LoadedModel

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


def load(*_, **__):
    torch.set_num_threads(1)
    return LoadedModel(
        runner=EmptyRunner(),
        pool=None,
        device=torch.device("cpu"),
        runs_ahead=False,
        vocab=VOCAB,
        context=1 << 16,
        pages_total=1 << 16,
        weight_bytes=0,
        page_bytes=1,
        kv_format="empty",
        weights_digest="00" * 32,
        tokenizer_digest="00" * 32,
    )


triton_model.load = load


class TritonPythonModel(triton_model.EngineModel):
    is_draft = False
