"""Runs many seeds on every core, or replays one with its log."""

import argparse
import multiprocessing
import sys
import traceback

from rich.progress import track

from tests.simulation.scenario import simulate


def failure_of(seed):
    try:
        simulate(seed)
    except Exception as error:
        return "".join(traceback.format_exception_only(error)).strip()
    return None


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    parser.add_argument("--seeds", type=int, default=10_000, help="how many to run")
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--jobs", type=int, help="default: one for each core")
    parser.add_argument("--seed", type=int, help="replay this one")
    options = parser.parse_args()
    if options.seed is not None:
        print(f"trace {simulate(options.seed, verbose=True):08x}")
        return 0
    failed = 0
    with multiprocessing.Pool(options.jobs, maxtasksperchild=50) as pool:
        seeds = range(options.first, options.first + options.seeds)
        for failure in track(pool.imap(failure_of, seeds, 10), "Simulating", options.seeds):
            if failure:
                failed += 1
                print(failure, flush=True)
    print(f"{options.seeds - failed} seeds passed, {failed} failed")
    return min(failed, 1)


if __name__ == "__main__":
    sys.exit(main())
