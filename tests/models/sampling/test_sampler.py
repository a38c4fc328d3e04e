"""The package's entry point, on bare logits with no engine."""

import subprocess
import sys

import numpy as np
import pytest
import torch
import triton

from sdcp_models.errors import BAD_LOGITS
from sdcp_models.interface.messages import (
    ACCEPT_ALL,
    GREEDY,
    NO_TOKEN_LEFT,
    SAMPLING,
    SHARED_NOISE,
    ProcessorParams,
    Refusal,
    SamplingParams,
    SparseRows,
    VerifyReply,
)
from sdcp_models.sampling import gpu_kernels, profiles
from sdcp_models.sampling.grammar.threads import MaskThreads
from sdcp_models.sampling.processors import Prepared, Processor
from sdcp_models.sampling.rows import DraftRows, VerifyRows
from sdcp_models.sampling.sampler import fetch, sample

FAVOURS = torch.tensor([[0.6, 0.3, 0.1], [0.1, 0.6, 0.3], [0.3, 0.1, 0.6]]).log()
"""Row t favours token t."""


def run(logits, *batch):
    fetch([sample(logits, batch)], logits.device)
    return batch


def banning(*tokens):
    params = ProcessorParams(bias=[(token, -100) for token in tokens])
    return Processor(Prepared(params), [], 3, MaskThreads()).edits([], [])


def test_one_call_serves_sequences_of_every_kind():
    logits = FAVOURS[[0, 1, 2, 0, 1, 2, 0, 1, 1, 2]]
    before, q = logits.clone(), SparseRows.one_hot([1])
    greedy, sampled, draft, banned, noisy = run(
        logits,
        VerifyRows(GREEDY, [0, 2]),
        VerifyRows(SAMPLING, [1], draws=[0, 0.95], accept_draws=[0.29], q=q),
        DraftRows(GREEDY, [2, 1]),
        VerifyRows(GREEDY, [], edits=banning(1), logprobs=0),
        DraftRows(SHARED_NOISE, [], SamplingParams(top_k=1), noise_keys=[2**64 - 1]),
    )
    assert (greedy.verdict, sampled.verdict) == (VerifyReply(1, 1), VerifyReply(1, 2))
    assert [drafted.token for drafted in draft.tokens] == [2, 0]
    assert [drafted.confidence for drafted in draft.tokens] == pytest.approx([0.6, 0.6])
    assert banned.verdict == VerifyReply(0, 2, [2], [pytest.approx(np.log(0.3))])
    assert [drafted.token for drafted in noisy.tokens] == [2]
    assert torch.equal(logits, before)


def test_an_empty_row_is_blamed_on_processors_only_in_a_sequence_that_has_them():
    logits = torch.stack([FAVOURS[0], torch.full((3,), -torch.inf)])
    banned, draft = run(
        logits, VerifyRows(GREEDY, [], edits=banning(0, 1, 2)), DraftRows(GREEDY, [])
    )
    assert banned.verdict.code == NO_TOKEN_LEFT
    assert not draft.tokens[0].is_usable
    assert run(logits, VerifyRows(GREEDY, [0]))[0].verdict == Refusal(BAD_LOGITS)


@pytest.mark.parametrize("rule", [GREEDY, SAMPLING, SHARED_NOISE, ACCEPT_ALL])
def test_sampling_needs_no_value_from_the_device(rule, monkeypatch):
    """Tensors on the meta device have none, so whatever would wait for a GPU raises."""
    monkeypatch.setattr(triton.KernelInterface, "__getitem__", lambda *_: lambda *_, **__: None)
    monkeypatch.setattr(profiles, "kernels_for", lambda _: gpu_kernels)
    random = {"draws": [0.5] * 2, "noise_keys": [1, 2]}
    judging = random | {"accept_draws": [0.5], "q": SparseRows.one_hot([1])}
    kinds = SamplingParams(), SamplingParams(top_k=50, top_p=0.9), SamplingParams(temperature=0)
    batch = [VerifyRows(rule, [1], p, **judging, logprobs=k) for p in kinds for k in (None, 2)]
    if rule != ACCEPT_ALL:
        batch += [DraftRows(rule, [1], p, **random) for p in kinds]
    samples = sample(torch.empty(2 * len(batch), 300, device="meta"), batch)
    assert samples.last_tokens([batch[4], batch[1]]).shape == (2,)


def test_importing_it_loads_no_engine_backend_or_model_library():
    code = "import sys, sdcp_models.sampling.sampler; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    ours = {name.split(".")[1] for name in loaded if name.startswith("sdcp_models.")}
    assert ours == {"sampling", "interface", "errors", "device_copies"}
    assert not {"sdcp", "numba", "transformers", "triton"} & set(loaded)
