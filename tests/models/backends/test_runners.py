"""Logits from both runners against stock transformers."""

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from sdcp_models.backends.cpu.codegen.layout import MAX_PASS_ROWS
from sdcp_models.backends.cpu.fused import FusedRunner
from sdcp_models.backends.cpu.general import GeneralRunner
from sdcp_models.backends.cpu.weights.rounded_matrix import Int8Matrix
from sdcp_models.backends.runner import Span, forward_all
from sdcp_models.checkpoints.locating import find_checkpoint
from sdcp_models.errors import ModelError
from sdcp_models.interface.precision import Precision
from sdcp_models.loading.load import load
from tests import tiny_models
from tests.models.client import Client, speculate

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOLERANCE = 1e-3

LLAMA_SHAPED = {
    "llama": ("llama", {}),
    "llama-bf16-tied": ("llama", {"dtype": torch.bfloat16, "tie_word_embeddings": True}),
    "llama-fp16-biases": ("llama", {"dtype": torch.float16, "mlp_bias": True}),
    "llama-wide-heads": ("llama", {"head_dim": 48, "intermediate_size": 75}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2}),
    "mistral-window": ("mistral", {"sliding_window": 8}),
}
OTHERS = {
    "gpt2": ("gpt2", {}),
    "gpt2-tied": ("gpt2", {"tie_word_embeddings": True, "scale_attn_by_inverse_layer_idx": True}),
    "llama-narrow-heads": ("llama", {"head_dim": 10}),
    "gemma-tied": ("gemma", {"head_dim": 16, "tie_word_embeddings": True}),
    "gpt_neox": ("gpt_neox", {}),
    "mixtral": ("mixtral", {"num_local_experts": 3}),
}


def random_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(256, size=count).tolist()


def logits_of(model, tokens, start=0, pages=range(40)):
    return forward_all(model.runner, [Span(tokens, start, pages, len(tokens))])


def assert_close(logits, folder, tokens):
    expected = tiny_models.reference_logits(folder, tokens)[-len(logits) :]
    np.testing.assert_allclose(logits, expected, rtol=0, atol=TOLERANCE)


@pytest.mark.parametrize(
    ("name", "fuse"),
    [(name, True) for name in LLAMA_SHAPED | OTHERS] + [(name, False) for name in LLAMA_SHAPED],
)
def test_a_ragged_batch_matches_transformers(tiny, name, fuse):
    architecture, options = (LLAMA_SHAPED | OTHERS)[name]
    folder = tiny(architecture, **options)
    model = load(folder, kv_mb=1, fuse=fuse)
    assert type(model.runner) is (FusedRunner if fuse and name in LLAMA_SHAPED else GeneralRunner)
    a, b, c = random_tokens(40, 1), random_tokens(19, 2), random_tokens(1, 3)
    assert not len(model.runner.forward([Span(a[:35], 0, [4, 0, 2], 0)]))
    logits = model.runner.forward(
        [Span(b, 0, [5, 1], 3), Span(a[35:], 35, [4, 0, 2], 5), Span(c, 0, [3], 1)]
    )
    for rows, tokens in zip(logits.split([3, 5, 1]), (b, a, c), strict=True):
        assert_close(rows, folder, tokens)


@pytest.mark.parametrize("precision", ["bf16", "int8"])
@pytest.mark.parametrize("name", LLAMA_SHAPED | OTHERS)
def test_a_lower_precision_stays_near_transformers(tiny, name, precision):
    architecture, options = (LLAMA_SHAPED | OTHERS)[name]
    folder, tokens = tiny(architecture, **options), random_tokens(40)
    model = load(folder, kv_mb=1, precision=precision)
    assert type(model.runner) is (FusedRunner if name in LLAMA_SHAPED else GeneralRunner)
    expected = tiny_models.reference_logits(folder, tokens)
    assert 0 < (logits_of(model, tokens) - expected).abs().median() < 0.03 * expected.std()


@pytest.fixture(scope="module")
def smollm():
    return load(SMOLLM, kv_mb=64)


@pytest.mark.parametrize("precision", Precision)
def test_logits_are_the_same_in_passes_of_any_size(smollm, precision):
    model = smollm if precision == Precision.EXACT else load(SMOLLM, kv_mb=16, precision=precision)
    tokens = random_tokens(64)
    whole = logits_of(model, tokens)
    for rows in (1, 5, 33):
        parts = [logits_of(model, tokens[start:][:rows], start) for start in range(0, 64, rows)]
        np.testing.assert_array_equal(torch.cat(parts), whole)


def test_a_product_that_is_wrong_on_this_cpu_refuses_the_model(tiny, monkeypatch):
    right = Int8Matrix.multiply
    monkeypatch.setattr(Int8Matrix, "multiply", lambda *args: 0.9 * right(*args))
    with pytest.raises(ModelError, match="int8 kernels multiply wrongly"):
        load(tiny(), kv_mb=1, precision="int8")


def test_each_precision_is_a_model_with_pages_of_its_own(tiny):
    exact, *_ = models = [load(tiny(), kv_mb=1, precision=precision) for precision in Precision]
    assert exact.weights_digest == find_checkpoint(tiny()).weights_digest()
    assert len({m.weights_digest for m in models}) == len({m.kv_format for m in models}) == 3
    assert [model.pages_total // exact.pages_total for model in models] == [1, 2, 2]


@pytest.mark.parametrize("fuse", [True, False])
def test_rollback_under_a_sliding_window(tiny, fuse):
    folder = tiny("qwen2", use_sliding_window=True, sliding_window=8, max_window_layers=1)
    model = load(folder, kv_mb=1, fuse=fuse)
    prompt = random_tokens(12)
    logits_of(model, [*prompt, 1, 2, 3, 4])
    assert_close(logits_of(model, [9, 8], start=13), folder, [*prompt, 1, 9, 8])


def test_spans_longer_than_a_pass_are_split(tiny):
    folder = tiny(context=640)
    model = load(folder, kv_mb=2)
    a, b = random_tokens(2 * MAX_PASS_ROWS + 3, 1), random_tokens(MAX_PASS_ROWS - 3, 2)
    logits = forward_all(model.runner, [Span(a, 0, range(40), 7), Span(b, 0, range(40, 60), 2)])
    assert_close(logits[:7], folder, a)
    assert_close(logits[7:], folder, b)


@pytest.mark.parametrize("threads", [1, 5])
def test_fused_logits_depend_on_neither_batch_nor_threads(smollm, threads):
    tokens = random_tokens(45)
    whole = logits_of(smollm, tokens)
    other = load(SMOLLM, kv_mb=64, threads=threads)
    for start, stop in [(0, 17), (17, 18), (18, 23), (23, 25), (25, 45)]:
        spans = [Span([7] * 3, 0, [9], 0), Span(tokens[start:stop], start, [2, 1, 0], stop - start)]
        np.testing.assert_array_equal(other.runner.forward(spans), whole[start:stop])


def test_a_real_model_with_its_int8_twin_as_drafter(smollm):
    drafter = load(SMOLLM, kv_mb=64, quantize=True)
    assert type(smollm.runner) is type(drafter.runner) is FusedRunner
    messages = [{"role": "user", "content": "Why is the sky blue?"}]
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    output, accepted = speculate(Client(smollm), Client(drafter), prompt, 48, m=4)
    tiny_models.assert_greedy(SMOLLM, prompt, output)
    assert_close(logits_of(smollm, prompt + output), SMOLLM, prompt + output)
    assert np.mean(accepted) > 3
