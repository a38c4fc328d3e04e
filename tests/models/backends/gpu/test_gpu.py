"""All of the GPU path that runs without one. `make gpu-check` has the rest."""

import json
import os
import subprocess
import sys
import sysconfig

import numpy as np
import pytest
import torch

from sdcp_models.backends.gpu.fused import FusedRunner
from sdcp_models.backends.gpu.general import GeneralRunner
from sdcp_models.backends.gpu.loading import check_compiler
from sdcp_models.backends.gpu.memory import Memory
from sdcp_models.backends.gpu.tables import TableBuffer
from sdcp_models.backends.runner import LoadOptions, Span
from sdcp_models.errors import ModelError
from sdcp_models.gpu_check import correctness, report, speed
from sdcp_models.gpu_check.report import check_all, print_times
from sdcp_models.gpu_check.subject import REAL_SHAPES, SMALL_SHAPE, Subject
from sdcp_models.loading.load import INTERPRETER, load
from tests import tiny_models
from tests.models.backends.test_runners import assert_close, random_tokens
from tests.models.client import Client, speculate

CPU = torch.device("cpu")
GIB = 1 << 30
# The interpreter takes milliseconds for each head of each row.
SMALL = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
WINDOW = {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 0}


@pytest.mark.parametrize(
    ("architecture", "options", "runner"),
    [
        ("qwen2", SMALL | WINDOW, FusedRunner),
        ("qwen3", SMALL | {"head_dim": 24, "num_attention_heads": 3}, FusedRunner),
        ("smollm3", SMALL | {"no_rope_layer_interval": 1}, FusedRunner),
        ("gpt2", {"num_hidden_layers": 1, "num_attention_heads": 2}, GeneralRunner),
    ],
)
def test_a_ragged_batch_on_used_pages_matches_transformers(tiny, architecture, options, runner):
    folder = tiny(architecture, **options)
    model = load(folder, kv_mb=1, device=INTERPRETER)
    assert type(model.runner) is runner
    model.pool.write(range(8), np.full(8 * model.page_bytes, 255, np.uint8))  # NaN
    # The first is longer than a tile of keys, and than a group of rows.
    a, b, c = random_tokens(75, 1), random_tokens(3, 2), random_tokens(1, 3)
    pages = [4, 0, 2, 7, 6]
    assert not len(model.runner.forward([Span([*a[:70], 1, 2], 0, pages, 0)]))
    logits = model.runner.forward(
        [Span(b, 0, [5], 3), Span(a[70:], 70, pages, 5), Span(c, 0, [3], 1)]
    )
    for rows, tokens in zip(logits.split([3, 5, 1]), (b, a, c), strict=True):
        assert_close(rows, folder, tokens)


def test_speculation_is_greedy_decoding(tiny):
    target = Client(load(tiny(**SMALL), kv_mb=1, device=INTERPRETER))
    draft = tiny(noise=tiny_models.DRAFT_NOISE, **SMALL)
    drafter = Client(load(draft, kv_mb=1, device=INTERPRETER, quantize=True))
    output, accepted = speculate(target, drafter, [1, 2, 3], 14, m=3)
    tiny_models.assert_greedy(tiny(**SMALL), [1, 2, 3], output)
    assert max(accepted) > 1 > min(accepted)
    formats = [client.info()["kv_format"].rpartition("/")[0] for client in (target, drafter)]
    assert formats == ["gpu-1/float32", "gpu-1/bfloat16"]


def test_the_reduced_check_passes(capsys):
    assert check_all(CPU)
    assert capsys.readouterr().out.count("  ok  ") == len(correctness.CHECKS)


def test_a_check_that_raises_fails_and_the_next_still_runs(monkeypatch, capsys):
    monkeypatch.setattr(report, "Subject", lambda *_: None)
    monkeypatch.setattr(report, "CHECKS", {lambda _: 1 / 0: "", lambda _: (0, 0): ""})
    assert not check_all(CPU)
    printed = capsys.readouterr().out
    assert printed.index("FAIL") < printed.index("ZeroDivisionError") < printed.index("  ok  ")


def test_a_small_checkpoint_of_the_check_loads():
    report.check_loading(*report.CHECKPOINTS[-1], INTERPRETER)


def test_the_rest_of_the_check_runs_and_a_wrong_kernel_fails_it(monkeypatch, capsys):
    subject, fill = Subject(SMALL_SHAPE, CPU), TableBuffer.fill
    assert correctness.sampling(subject) == (0, 0)
    with monkeypatch.context() as patch:
        patch.setattr(subject.runner, "_decode", lambda t: torch.zeros(len(t.tokens), 64))
        patch.setattr(subject.runner, "graphs", {})
        print_times(subject, 1e9, speed.Workload(4, (1, 2), 8, (4, 8), repeats=1))
    printed = capsys.readouterr().out
    assert all(name in printed for shape in REAL_SHAPES for name in shape.aims)

    def off_by_one(*args):
        tables = fill(*args)
        tables.positions[1:].sub_(1).clamp_(min=0)
        return tables

    monkeypatch.setattr(TableBuffer, "fill", off_by_one)
    found, allowed = correctness.batching(subject)
    assert not found <= allowed


def test_the_kernels_compile_for_sm_90(pytestconfig):
    run = subprocess.run(
        [sys.executable, "-m", "tests.models.backends.gpu.compile_kernels", "90"],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        cwd=pytestconfig.rootpath,
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stderr
    kernels = json.loads(run.stdout)
    assert {k["name"] for k in kernels} == {
        *("_store", "_attend", "_merge", "_normalize", "_gate"),
        *("_distribution", "_pick", "_pick_with_noise"),
    }
    assert {k["rows"] for k in kernels} == {8}, "a pass of another size waits for the compiler"
    assert all(k["binary_bytes"] for k in kernels)
    assert all(k["tensor_cores"] for k in kernels if k["name"] == "_attend")
    assert max(k["shared_bytes"] for k in kernels) <= 227 << 10


def test_a_pool_takes_its_share_whoever_loads_first():
    options = LoadOptions(kv_mb=0, kv_share=0.5, others_mb=4096)
    pages = [
        Memory("cuda:0", 80 * GIB, free * GIB).pool_pages(options, 16 * GIB, 2 * GIB, 1 << 20)
        for free in (64, 50, 12)
    ]
    assert pages == [29 << 10, 29 << 10, 10 << 10]


def test_what_does_not_fit_is_refused_with_the_sizes():
    memory = Memory("cuda:1", 24 * GIB, 3 * GIB)
    with pytest.raises(ModelError, match=r"16\.0 GiB .* cuda:1 has 3\.0 GiB free of 24\.0 GiB"):
        memory.check_weights(16 * GIB, 2 * GIB)
    with pytest.raises(ModelError, match=r"kv_mb is 2048, .* has room for 1024"):
        memory.pool_pages(LoadOptions(kv_mb=2048), 16 * GIB, 2 * GIB, 1 << 20)
    with pytest.raises(ModelError, match="holds the KV of only 0 tokens"):
        memory.pool_pages(LoadOptions(0, kv_share=0.5, others_mb=8000), 16 * GIB, 2 * GIB, 1 << 20)


@pytest.mark.parametrize(
    ("device", "reason"),
    [("cuda:99", "needs a CUDA build of torch|there is no cuda:99"), ("gpu", "auto, cpu, cuda or")],
)
def test_a_device_that_is_not_there_is_refused(tiny, device, reason):
    with pytest.raises(ModelError, match=reason):
        load(tiny(), kv_mb=1, device=device)


def test_a_missing_compiler_or_header_is_named(tmp_path, monkeypatch):
    for variable in ("CC", "CPATH", "C_INCLUDE_PATH"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(sysconfig, "get_path", lambda *_: str(tmp_path))
    with pytest.raises(ModelError, match="install gcc or clang"):
        check_compiler()
    (tmp_path / "clang").touch(0o755)
    with pytest.raises(ModelError, match=r"Python\.h, .*python3-dev"):
        check_compiler()
    (tmp_path / "Python.h").touch()
    check_compiler()
    monkeypatch.setenv("CC", "icc")
    with pytest.raises(ModelError, match="CC names 'icc'"):
        check_compiler()


def test_info_fails_once_the_device_does(tiny, monkeypatch):
    client = Client(load(tiny(**SMALL), kv_mb=1, device=INTERPRETER, fuse=False))
    assert client.info()["vocab"] == tiny_models.VOCAB

    def fault(_):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    monkeypatch.setattr(torch.Tensor, "item", fault)
    with pytest.raises(ModelError, match="has failed: CUDA error"):
        client.info()


@pytest.mark.parametrize("torch_sees_it", [False, True])
def test_auto_fails_with_the_cause_when_the_gpu_will_not_do(tiny, monkeypatch, torch_sees_it):
    monkeypatch.setattr("sdcp_models.loading.load.has_nvidia_driver", lambda: not torch_sees_it)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: torch_sees_it)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    cause = "(needs a CUDA build of torch|there is no cuda)"
    with pytest.raises(ModelError, match=f"{cause}.* pass --device cpu"):
        load(tiny(), kv_mb=1, device="auto")
    assert load(tiny(), kv_mb=1, device="cpu").kv_format.startswith("cpu")
