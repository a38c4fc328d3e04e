"""What is particular to vLLM."""

from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from sdcp_models.backends.runner import Span
from sdcp_models.backends.vllm.runner import VllmRunner
from sdcp_models.backends.vllm.worker import Wishes
from sdcp_models.errors import ModelError
from sdcp_models.gpu_check.report import check_vllm
from sdcp_models.interface.messages import GREEDY, VerifyRequest
from sdcp_models.loading.load import load
from tests import tiny_models
from tests.engines import models
from tests.models.client import Client, speculate

pytestmark = pytest.mark.xdist_group("vllm")


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ("--no-such-flag", "unrecognized arguments: --no-such-flag"),
        ("--logprobs_mode raw_logprobs", "--logprobs-mode cannot be set"),
        ("--distributed-executor-backend ray", "a local cluster stays on loopback"),
    ],
)
def test_a_flag_that_cannot_be_honoured_is_refused_by_name(tiny, arguments, reason):
    with pytest.raises(ModelError, match=reason):
        load(str(tiny()), kv_mb=8, **models.VLLM | {"engine_args": arguments})


def test_another_version_is_refused(tiny, tmp_path, monkeypatch):
    (tmp_path / "vllm.py").write_text("__version__ = '0.35.0+cu130'")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(ModelError, match=r"needs vLLM 0\.36\.0 or 0\.32\.0, and .* has 0\.35\.0"):
        load(str(tiny()), kv_mb=8, **models.VLLM)


def test_the_pinned_release_starts_and_gives_the_targets_text(tiny):
    """The other tests run an earlier release, which has a build for CPUs."""
    folder, prompt = tiny(), list(range(30, 58))  # The answer crosses into a second block.
    pinned = models.VLLM | {"vllm_python": f"{models.VLLM_PYTHON}-pinned"}
    model = load(str(folder), kv_mb=8, **pinned)
    with closing(model.runner.process):
        output, accepted = speculate(Client(model), Client(load(str(folder), kv_mb=8)), prompt, 12)
        model.check()
    tiny_models.assert_greedy(folder, prompt, output)
    assert max(accepted) == 4
    assert model.runner.process.facts["pool_tokens"] == 8192
    assert model.arithmetic == ("vllm", "cpu", "float32", "unquantised")


def test_plain_steps_go_on_when_open_requests_hold_every_block(tiny):
    with closing(load(str(tiny()), kv_mb=1, **models.VLLM).runner.process) as process:
        block = process.facts["block_tokens"]
        sessions = process.facts["pool_tokens"] // block - 1  # vLLM keeps one block for itself.

        def ask(length, new):
            texts = [np.full(length, token, np.int32).tobytes() for token in range(sessions)]
            return process.call("forward", *((text, new, "salt", 1, 4) for text in texts))[0]

        ask(block, block)
        assert [len(ids) for ids, _ in ask(block + 1, 1)] == [16] * sessions


def test_the_pools_share_is_of_what_the_weights_and_other_models_leave():
    wishes = Wishes("cuda", True, pool_bytes=1, pool_share=0.5, weight_bytes=40, others_bytes=20)
    assert wishes.memory_flags(gpu_bytes=100) == {"gpu_memory_utilization": 0.6}
    assert wishes.memory_flags(gpu_bytes=None) == {"kv_cache_memory_bytes": 1}


TIES = [0] * 20 + [5] * 20 + [0] * 20
BEST_ARE_PADDING = [0] * 20 + [5] + [0] * 19 + list(range(9, 29))


@pytest.mark.parametrize("logits", [TIES, BEST_ARE_PADDING])
def test_a_row_whose_best_token_may_be_hidden_is_fetched_whole(logits):
    """The child process is replaced here, so that the row can be chosen."""
    row = np.array(logits, np.float32)

    def call(_, question):
        ids = row.argsort(kind="stable")[::-1][: None if question[-1] < 0 else question[-1]]
        return [(ids.astype(np.int32).tobytes(), row[ids].tobytes())], 1

    runner = VllmRunner(SimpleNamespace(call=call), pages_total=1, vocab=40, max_rows=16)
    request = VerifyRequest("s", 0, "", [1], draft=[], rule=GREEDY)
    assert runner.forward([Span([1], 0, [0], 1, request=request)])[0, :40].argmax() == 20


def test_a_model_whose_best_logits_are_all_padding_decodes_its_own_text(tiny):
    folder, prompt = tiny(padded_vocab=320), list(range(30, 50))
    model = load(str(folder), kv_mb=8, **models.VLLM)
    with closing(model.runner.process):
        client = Client(model)
        output, accepted = speculate(client, Client(load(str(folder), kv_mb=8)), prompt, 20)
    tiny_models.assert_greedy(folder, prompt, output)
    assert max(accepted) == 4


def test_the_gpu_check_passes_on_vllm(capsys):
    assert check_vllm(torch.device("cpu"), models.VLLM_PYTHON)
    assert capsys.readouterr().out.count("  ok  ") == 5
