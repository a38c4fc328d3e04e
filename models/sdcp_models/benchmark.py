"""Times forward passes against their floor, one plain read of the weights."""

import argparse
import gc
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path

import numba

from sdcp_models.cpu import host
from sdcp_models.cpu.intrinsics import LINE_BYTES, floats, lane_sum, load, prefetch, splat
from sdcp_models.cpu.layout import allocate
from sdcp_models.errors import ModelError
from sdcp_models.loading import load as load_model
from sdcp_models.runner import LoadedModel, Span, forward_all
from sdcp_models.sessions import pages_for

_ROWS = (1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 32, 128)
_PREFILL_ROWS = 32
"""From here on a pass is a prefill, with logits for its last row only."""
_SECONDS_EACH = 1.0


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m sdcp_models.benchmark", description=__doc__)
    parser.add_argument("model", nargs="?", help="a hub name or a folder")
    parser.add_argument("--draft", action="store_true", help="use int8 weights, as a drafter does")
    parser.add_argument("--threads", type=int, default=host.usable_cores())
    parser.add_argument("--context", type=int, default=128, help="tokens before each pass")
    args = parser.parse_args()
    name = args.model or f"HuggingFaceTB/SmolLM2-{'135M' if args.draft else '1.7B'}-Instruct"

    print(f"{_cpu_description()}, {args.threads} threads")
    started = time.perf_counter()
    try:
        model = load_model(name, kv_mb=2048, threads=args.threads, quantize=args.draft)
    except ModelError as error:
        parser.exit(1, f"{error}\n")
    size = model.weight_bytes
    print(f"{name}: {size / 1e6:,.0f} MB, loaded in {time.perf_counter() - started:.1f} s")
    if not 0 < args.context <= model.context - max(_ROWS):
        parser.error(f"--context must be from 1 to {model.context - max(_ROWS)} for this model")
    passes = _time_passes(model, args.context)
    del model
    gc.collect()

    floor = _best_read_ms(size, args.threads)
    print(f"One read of as many bytes: {floor:.2f} ms ({size / floor / 1e6:.1f} GB/s)\n")
    print("rows    best ms  median ms  best / read   rows/s")
    for rows, times in passes.items():
        best, median = min(times), statistics.median(times)
        print(f"{rows:4} {best:10.2f} {median:10.2f} {best / floor:12.2f} {rows / best * 1e3:8.0f}")


def _time_passes(model: LoadedModel, context: int) -> dict[int, list[float]]:
    tokens = [i % model.vocab for i in range(context + max(_ROWS))]
    pages = range(pages_for(len(tokens)))
    forward_all(model.runner, [Span(tokens, 0, pages, 0)])
    times = {}
    for rows in _ROWS:
        span = Span(tokens[:rows], context, pages, rows if rows < _PREFILL_ROWS else 1)
        times[rows] = _times_ms(partial(model.runner.forward, [span]), _SECONDS_EACH)
    return times


def _times_ms(action: Callable[[], object], seconds: float) -> list[float]:
    times: list[float] = []
    while len(times) < 3 or sum(times) < 1e3 * seconds:
        started = time.perf_counter()
        action()
        times.append(1e3 * (time.perf_counter() - started))
    return times


def _read(address: int, size: int, streams: int, ahead: int) -> float:
    """Add up `size` bytes, walking `streams` parts of them at once."""
    even = odd = splat(0)
    part = size // streams // (2 * LINE_BYTES) * (2 * LINE_BYTES)
    for offset in range(0, part, 2 * LINE_BYTES):
        for stream in range(streams):
            line = address + stream * part + offset
            if ahead:
                prefetch(line + ahead)
                prefetch(line + ahead + LINE_BYTES)
            even = even + load(floats(line), 0)
            odd = odd + load(floats(line + LINE_BYTES), 0)
    return float(lane_sum(even + odd))


def _best_read_ms(size: int, threads: int) -> float:
    """The fastest of several access patterns, on huge pages, with every thread."""
    memory = allocate(size)
    memory.fill(1)
    read = numba.njit(nogil=True)(_read)
    share = size // threads // LINE_BYTES * LINE_BYTES
    starts = [memory.ctypes.data + thread * share for thread in range(threads)]
    with ThreadPoolExecutor(threads) as pool:

        def read_all(streams: int, ahead: int) -> None:
            list(pool.map(lambda start: read(start, share, streams, ahead), starts))

        return min(
            min(_times_ms(partial(read_all, streams, ahead), _SECONDS_EACH / 4))
            for streams, ahead in product((1, 2, 4, 16), (0, 1024, 4096))
        )


def _cpu_description() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return f"{next(names, 'CPU')} ({host.CPU_NAME})"


if __name__ == "__main__":
    main()
