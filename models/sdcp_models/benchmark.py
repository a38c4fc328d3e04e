"""Times forward passes against their limits: one read of the weights, and the matrix peak."""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import median

from sdcp_models.backends.cpu.codegen import host
from sdcp_models.backends.cpu.fused import FusedRunner
from sdcp_models.backends.cpu.roofline import Action, fastest_read, peak_multiplications, time_ms
from sdcp_models.backends.runner import LoadedModel, Span, forward_all
from sdcp_models.errors import ModelError
from sdcp_models.hardware import cpu_brand, usable_cores
from sdcp_models.interface.precision import Precision
from sdcp_models.kv.pages import pages_for
from sdcp_models.loading.load import load as load_model

_ROWS = (1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 32, 128)
_PREFILL_ROWS = 32
"""The fewest rows at which a pass is timed as a prefill, with logits for its last row only."""


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m sdcp_models.benchmark", description=__doc__)
    parser.add_argument("model", nargs="?", help="a hub name or a folder")
    arithmetic = parser.add_mutually_exclusive_group()
    arithmetic.add_argument(
        "--draft", action="store_true", help="use int8 weights, as a drafter does"
    )
    arithmetic.add_argument(
        "--precision", choices=list(map(str, Precision)), default=Precision.EXACT
    )
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--context", type=int, default=128, help="tokens before each pass")
    parser.add_argument("--seconds", type=float, default=20, help="how long to measure")
    args = parser.parse_args()
    name = args.model or f"HuggingFaceTB/SmolLM2-{'135M' if args.draft else '1.7B'}-Instruct"
    precision = Precision.INT8 if args.draft else Precision(args.precision)

    print(f"{cpu_brand()} ({host.CPU.name}), {args.threads} threads")
    started = time.perf_counter()
    try:
        model = load_model(
            name, kv_mb=2048, threads=args.threads, precision=args.precision, quantize=args.draft
        )
    except ModelError as error:
        parser.exit(1, f"{error}\n")
    size = model.weight_bytes
    print(f"{name}: {size / 1e6:,.0f} MB, loaded in {time.perf_counter() - started:.1f} s")
    if not 0 < args.context <= model.context - max(_ROWS):
        parser.error(f"--context must be from 1 to {model.context - max(_ROWS)} for this model")

    passes = _passes(model, args.context)
    with ThreadPoolExecutor(args.threads) as pool:
        read = fastest_read(size, pool, args.threads)
        peak = peak_multiplications(precision, pool, args.threads)
        # A shared machine changes speed from second to second, so time a read before each pass.
        pairs: dict[int, list[tuple[float, float]]] = {rows: [] for rows in passes}
        deadline = time.perf_counter() + args.seconds
        while not pairs[1] or time.perf_counter() < deadline:
            for rows, forward in passes.items():
                pairs[rows].append((time_ms(read), time_ms(forward)))

    reads = [read_ms for timed in pairs.values() for read_ms, _ in timed]
    print(
        f"One read of as many bytes: best {min(reads):.2f} ms ({size / min(reads) / 1e6:.0f} GB/s),"
        f" median {median(reads):.2f} ms\n"
    )
    print("rows    best ms  median ms  best / best read  median pass / read")
    for rows, timed in pairs.items():
        times = [pass_ms for _, pass_ms in timed]
        ratio = median(pass_ms / read_ms for read_ms, pass_ms in timed)
        print(
            f"{rows:4} {min(times):10.2f} {median(times):10.2f}"
            f" {min(times) / min(reads):17.2f} {ratio:19.2f}"
        )
    if isinstance(model.runner, FusedRunner):
        rate = 1e3 * max(_ROWS) / min(pass_ms for _, pass_ms in pairs[max(_ROWS)])
        share = rate * model.runner.prefill_multiplications / peak
        print(
            f"\nPrefill: {rate:.0f} tokens/s at best, which is {share:.0%} of the matrix peak of"
            f" {2 * peak / 1e9:.0f} billion operations a second"
        )


def _passes(model: LoadedModel, context: int) -> dict[int, Action]:
    tokens = [i % model.vocab for i in range(context + max(_ROWS))]
    pages = range(pages_for(len(tokens)))
    forward_all(model.logits_runner, [Span(tokens, 0, pages, 0)])
    return {
        rows: partial(
            model.logits_runner.forward,
            [Span(tokens[:rows], context, pages, rows if rows < _PREFILL_ROWS else 1)],
        )
        for rows in _ROWS
    }


if __name__ == "__main__":
    main()
