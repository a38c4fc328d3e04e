"""Decides whether to use llama.cpp's CPU kernels for repacked weights.

They can be three times as fast. But for some types of weights, their logits depend on the size of
the batch, and some compilers build them so that they crash. So a child process tries them.
"""

import logging
import sys
from pathlib import Path

import numpy as np

from sdcp_models.backends.llamacpp.context import Context
from sdcp_models.backends.llamacpp.library import load_model
from sdcp_models.backends.llamacpp.settings import Flags, context_parameters, model_parameters
from sdcp_models.backends.runner import LoadOptions, Span
from sdcp_models.checkpoints.derived import run_module

_log = logging.getLogger(__name__)
_TEXT = list(range(40, 49))


def is_harmless(file: Path, options: LoadOptions) -> bool:
    trial = run_module(__name__, file, str(options.threads))
    if trial.returncode:
        _log.warning("The weights are not repacked: a trial exited with %d.", trial.returncode)
        return False
    # A drafter's logits need not be the same in every batch. A target's must be, to the bit: in a
    # longer text, a difference in the last bit makes some layer round its inputs the other way.
    return options.quantize or float(trial.stdout) == 0


def _largest_difference(file: Path, threads: int) -> float:
    """Compare a text's logits from one pass with those from a pass for each token."""
    flags, options = Flags().parse_args(["--repack"]), LoadOptions(0, threads=threads, device="cpu")
    model = load_model(file, model_parameters(flags, options.device))
    context = Context(model, context_parameters(flags, options))
    together = context.decode([Span(_TEXT, 0, [], len(_TEXT))], [0])
    apart = [context.decode([Span([token], at, [], 1)], [1]) for at, token in enumerate(_TEXT)]
    return float(np.abs(together - np.concatenate(apart)).max())


if __name__ == "__main__":
    print(_largest_difference(Path(sys.argv[1]), int(sys.argv[2])))
