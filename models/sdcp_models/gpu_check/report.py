"""Runs the checks and the timings on each shape, and prints what they find."""

import gc
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from transformers import AutoConfig
from transformers.utils.logging import disable_progress_bar

from sdcp_models.backends.gpu.fused import FusedRunner
from sdcp_models.backends.gpu.general import GeneralRunner
from sdcp_models.backends.runner import CPU
from sdcp_models.errors import ModelError
from sdcp_models.gpu_check import speed
from sdcp_models.gpu_check.correctness import CHECKS, GPU_CHECKS
from sdcp_models.gpu_check.subject import (
    REAL_SHAPES,
    SMALL_SHAPE,
    SMALL_VLLM_SHAPE,
    Shape,
    Subject,
    random_model,
    save_checkpoint,
)
from sdcp_models.gpu_check.vllm_engine import findings
from sdcp_models.loading.load import load

CHECKPOINTS = (
    ("llama", torch.float32, FusedRunner),
    ("qwen3", torch.float16, FusedRunner),
    ("gemma", torch.bfloat16, GeneralRunner),
)
"""These small checkpoints cover what the shapes leave out: other dtypes, and the general runner."""


class Report:
    def __init__(self) -> None:
        self.passed = True

    def add(self, passed: bool, text: str) -> None:
        self.passed &= passed
        print(f"  {'ok  ' if passed else 'FAIL'}  {text}", flush=True)

    @contextmanager
    def attempt(self, name: str) -> Iterator[None]:
        """Report an exception as a failure and go on, so that one run shows every fault."""
        try:
            yield
        except Exception as error:
            self.add(False, f"{name}: {error}")
            traceback.print_exc(file=sys.stdout)


def check_all(device: torch.device) -> bool:
    """Check the native engine, and return whether every result is right. Timings fail nothing."""
    report = Report()
    if device.type != "cuda":
        _check_shape(report, SMALL_SHAPE, device, None)
        return report.passed
    bandwidth = speed.bytes_per_s(device)
    print(f"Memory bandwidth, measured: {bandwidth / 1e9:,.0f} GB/s")
    print("\nSmall checkpoints", flush=True)
    disable_progress_bar()  # type: ignore[no-untyped-call]
    for model_type, dtype, runner in CHECKPOINTS:
        claim = f"{model_type} in {dtype} loads, with the {runner.__name__}"
        with report.attempt(claim):
            check_loading(model_type, dtype, runner, str(device))
            report.add(True, claim)
    for shape in REAL_SHAPES:
        _check_shape(report, shape, device, bandwidth)
        gc.collect()
        torch.cuda.empty_cache()
    return report.passed


def check_loading(model_type: str, dtype: torch.dtype, expected: type, device: str) -> None:
    """Load a small checkpoint as a model server does, with its trial, and check its runner."""
    config = AutoConfig.for_model(model_type, **SMALL_SHAPE.settings)
    with TemporaryDirectory() as folder:
        save_checkpoint(random_model(config, dtype, CPU), folder)
        runner = load(folder, kv_mb=1, device=device).runner
    if not isinstance(runner, expected):
        raise ModelError(f"it got the {type(runner).__name__}")


def check_vllm(device: torch.device, python: Path) -> bool:
    if not python.is_file():
        print(f"\nvLLM is not checked, since there is no {python}.")
        return True
    report, runs = Report(), [(SMALL_VLLM_SHAPE, "--enforce-eager")]
    if device.type == "cuda":
        runs = [(REAL_SHAPES[0], "")]
        if torch.cuda.device_count() - device.index > 1:
            runs.append((SMALL_VLLM_SHAPE, "--tensor-parallel-size 2"))
    for shape, flags in runs:
        print(f"\n{shape.name}, on vLLM {flags}", flush=True)
        with report.attempt("vLLM"):
            for finding in findings(shape, device, python, flags):
                report.add(*finding)
    return report.passed


def _check_shape(
    report: Report, shape: Shape, device: torch.device, bandwidth: float | None
) -> None:
    print(f"\n{shape.name}", flush=True)
    with report.attempt("loading"):
        subject = Subject(shape, device)
        for check, label in (CHECKS | GPU_CHECKS if bandwidth else CHECKS).items():
            with report.attempt(check.__name__):
                found, allowed = check(subject)
                report.add(found <= allowed, f"{label} {found:.3g}, of {allowed:.3g} allowed")
        if bandwidth:
            with report.attempt("timing"):
                print_times(subject, bandwidth, speed.Workload())


def print_times(subject: Subject, bandwidth: float, workload: speed.Workload) -> None:
    read_s = subject.bytes_read / bandwidth
    print(f"  One read of the weights takes {1e3 * read_s:.2f} ms.")
    print(f"  Whole calls, for sessions of {workload.context_tokens} tokens:")
    for name, seconds in speed.decode_times(subject.model, workload):
        line = f"    {name:<36} {1e3 * seconds:7.2f} ms {seconds / read_s:6.2f} reads"
        if aim := subject.shape.aims.get(name):
            line += f"  {'meets' if seconds <= aim * read_s else 'MISSES'} the aim of {aim}"
        print(line, flush=True)
    print(f"  Prefill of {workload.prompt_tokens:,} tokens:")
    for size, seconds in speed.prefill_times(subject.model, workload):
        name, rate = f"in chunks of {size:,}", workload.prompt_tokens / seconds
        print(f"    {name:<36} {1e3 * seconds:7.2f} ms {rate:9,.0f} tokens/s", flush=True)
