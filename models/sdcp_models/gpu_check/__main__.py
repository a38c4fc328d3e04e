"""Checks and times the GPU path on seeded random weights. It downloads nothing."""

import argparse
import os
import sys
from importlib.metadata import version
from pathlib import Path

import torch

from sdcp_models.checkpoints.engines import DEFAULT_VLLM_PYTHON


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m sdcp_models.gpu_check", description=__doc__)
    parser.add_argument("--gpu", type=int, default=0, help="the index of the GPU to check")
    parser.add_argument(
        "--vllm-python",
        type=Path,
        help="the Python that has vLLM; default: that of make install-vllm",
    )
    arguments = parser.parse_args()
    index, python = arguments.gpu, arguments.vllm_python
    if python and not python.is_file():
        parser.error(f"--vllm-python: there is no {python}")
    if count := torch.cuda.device_count():
        if not 0 <= index < count:
            parser.error(f"--gpu must be from 0 to {count - 1}")
        device = torch.device("cuda", index)
        torch.cuda.set_device(device)
        print(f"{torch.cuda.get_device_name(device)}, CUDA {torch.version.cuda}")
        print(", ".join(f"{name} {version(name)}" for name in ("torch", "triton", "transformers")))
    else:
        device = torch.device("cpu")
        os.environ["TRITON_INTERPRET"] = "1"
        print(
            "No GPU was found. This is the reduced check: a small model, with the kernels in the "
            "Triton language's interpreter.\nIt runs no CUDA graph, and measures no speed."
        )
    # This import comes late because the Triton language reads TRITON_INTERPRET as it is imported.
    from sdcp_models.gpu_check.report import check_all, check_vllm

    passed = [check_all(device), check_vllm(device, python or DEFAULT_VLLM_PYTHON)]
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
