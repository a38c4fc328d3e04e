"""The start-up trial, against stand-in runners whose faults are known."""

from copy import deepcopy
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM

from sdcp_models.backends.trial import Trial, in_float32, stock_logits
from sdcp_models.errors import ModelError
from sdcp_models.kv.pages import PAGE_TOKENS
from tests.tiny_models import VOCAB

CPU = torch.device("cpu")


class Recomputing:
    """Keeps tokens where a real runner keeps their KV, and runs the whole sequence each time."""

    def __init__(self, model):
        self.model, self.slots = model, {}

    def forward(self, spans):
        [span] = spans
        end = span.start + len(span.tokens)
        slots = [(span.pages[at // PAGE_TOKENS], at % PAGE_TOKENS) for at in range(end)]
        self.slots.update(zip(slots[span.start :], span.tokens, strict=True))
        return stock_logits(self.model, [self.slots[s] for s in slots], CPU, span.logit_rows)


class OnePage(Recomputing):
    def forward(self, spans):
        return super().forward([replace(span, pages=span.pages[:1] * 2) for span in spans])


def read(folder, dtype=torch.bfloat16, attention="eager"):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, attn_implementation=attention)


def test_sound_runners_pass_however_far_16_bits_stray(tiny):
    """Large queries make attention sharp, so that rounding its scores to bf16 matters."""
    model, other = read(tiny()), read(tiny(), attention="sdpa")
    for layer in [*model.model.layers, *other.model.layers]:
        layer.self_attn.q_proj.weight.data *= 128
    wide, tokens = deepcopy(model).float(), list(range(20))
    exact = stock_logits(wide, tokens, CPU)
    assert (stock_logits(model, tokens, CPU) - exact).abs().max() > 0.1 * exact.abs().max()
    fused = Recomputing(wide)
    assert Trial(model, VOCAB, CPU, 1e-3).choose(Recomputing(other), lambda: fused, 256) is fused


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_runner_that_goes_wrong_on_the_second_page_is_refused(tiny, dtype):
    model = read(tiny(), dtype)
    trial = Trial(model, VOCAB, CPU, 1e-3)
    with pytest.raises(ModelError, match="differ from those of transformers"):
        trial.choose(OnePage(model), None, 256)
    assert trial.choose(OnePage(model), None, PAGE_TOKENS), "a pool of one page has no second"


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "mixtral"])
def test_widening_gives_float32_results_and_leaves_the_model_as_it_was(tiny, architecture):
    model = read(tiny(architecture, tie_word_embeddings=True))
    before = {name: (id(p), p.dtype) for name, p in model.named_parameters()}
    with in_float32(model):
        logits = stock_logits(model, [1, 2, 3], CPU)
    assert {name: (id(p), p.dtype) for name, p in model.named_parameters()} == before
    torch.testing.assert_close(logits, stock_logits(model.float(), [1, 2, 3], CPU))
