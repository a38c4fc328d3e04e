"""Runs the checks and the timings on each shape, and prints what they find."""

import gc

import torch

from sdcp_models.errors import ModelError
from sdcp_models.gpu.check import speed
from sdcp_models.gpu.check.correctness import CHECKS, GPU_CHECKS
from sdcp_models.gpu.check.subject import REAL_SHAPES, SMALL_SHAPE, Shape, Subject


def check_all(device: torch.device) -> bool:
    """Return whether every result is right. A time that misses its aim fails nothing."""
    if device.type != "cuda":
        return _check(SMALL_SHAPE, device, None)
    bandwidth = speed.bytes_per_s(device)
    print(f"Memory bandwidth, measured: {bandwidth / 1e9:,.0f} GB/s")
    passed = []
    for shape in REAL_SHAPES:
        passed.append(_check(shape, device, bandwidth))
        gc.collect()
        torch.cuda.empty_cache()
    return all(passed)


def _check(shape: Shape, device: torch.device, bandwidth: float | None) -> bool:
    print(f"\n{shape.name}", flush=True)
    try:
        subject = Subject(shape, device)
    except (ModelError, torch.OutOfMemoryError) as error:
        print(f"  FAIL  loading: {error}")
        return False
    passed = True
    for check in CHECKS + GPU_CHECKS if bandwidth else CHECKS:
        found, allowed = check(subject)
        passed &= found <= allowed
        verdict = "ok  " if found <= allowed else "FAIL"
        print(f"  {verdict}  {check.__doc__} {found:.3g}, of {allowed:.3g} allowed", flush=True)
    if bandwidth:
        print_times(subject, bandwidth, speed.Workload())
    return passed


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
