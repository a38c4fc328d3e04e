"""Compiles for a GPU, without one, every launch of sampling and of some real shapes' layers."""

import json
import sys
from itertools import product

import torch
import triton
from triton.backends.compiler import GPUTarget

from sdcp_models.backends.gpu.attention import Rotation, attend, group_rows
from sdcp_models.backends.gpu.kernels import gate, normalize
from sdcp_models.backends.gpu.pool import Pool
from sdcp_models.backends.gpu.tables import TableBuffer
from sdcp_models.backends.transformers_model import AttentionLayer
from sdcp_models.sampling import gpu_kernels

CPU = torch.device("cpu")
SHAPES = {
    "llama": (AttentionLayer(32, 8, 128, 0.1, 0), torch.bfloat16, "rotary"),
    "qwen3": (AttentionLayer(9, 3, 64, 0.1, 4096), torch.float16, "norms"),
    "gemma": (AttentionLayer(8, 1, 256, 0.1, 0), torch.bfloat16, None),
}


class NoDevice:
    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", int(sys.argv[1]), 32)


def launch_a_layer(layer, dtype, turns, rows):
    width = layer.head_width
    pool = Pool([layer], 2, dtype, CPU)
    tables = TableBuffer(2, group_rows([layer]), CPU).fill([], rows)
    rotation = Rotation(
        torch.empty(4, width) if turns else None,
        torch.empty(2 * width, dtype=dtype) if turns == "norms" else None,
    )
    projected = torch.empty(rows, (layer.heads + 2 * layer.kv_heads) * width)
    attend(layer, projected if turns else projected.to(dtype), pool.of_layer[0], tables, rotation)
    hidden = torch.empty(rows, 4096)
    for change in (None, hidden):
        normalize(hidden, change, torch.empty(4096, dtype=dtype), 1e-5)
    gate(hidden, dtype)


def launch_sampling(rows):
    if rows == 8:
        gpu_kernels.compile_now(CPU)
        return
    logits = torch.empty(rows + 1, 49_155)[1:, :49_152]
    probs = gpu_kernels.distributions(logits, torch.empty(rows, 3))
    gpu_kernels.pick(probs, torch.empty(rows, dtype=torch.float64))
    gpu_kernels.pick_with_noise(probs, torch.empty(rows, dtype=torch.long))


def main():
    compiled, launch = {}, triton.JITFunction.run

    def compile_only(self, *args, warmup, **options):
        kernel = launch(self, *args, warmup=True, **options)
        compiled.setdefault(
            kernel.hash,
            {
                "name": kernel.name,
                "rows": rows,
                "shared_bytes": kernel.metadata.shared,
                "binary_bytes": len(kernel.asm["cubin"]),
                "tensor_cores": "mma" in kernel.asm["ptx"],
            },
        )

    triton.runtime.driver.set_active(NoDevice())
    triton.JITFunction.run = compile_only
    for rows, shape in product([8, 1, 33, 300], SHAPES.values()):
        launch_a_layer(*shape, rows)
        launch_sampling(rows)
    print(json.dumps(list(compiled.values())))


if __name__ == "__main__":
    main()
