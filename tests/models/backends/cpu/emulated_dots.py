"""A pytest plugin that runs the code for bfloat16 dot products on any CPU.

The instruction is spelled out in plain IR, as Intel's manual defines it.
"""

from sdcp_models.backends.cpu.codegen import host

host.HAS_BF16 = True

from sdcp_models.backends.cpu.codegen import dots  # noqa: E402
from sdcp_models.backends.cpu.codegen.intrinsics import emit_fma  # noqa: E402
from sdcp_models.backends.cpu.codegen.tile import emit_split  # noqa: E402


def vdpbf16ps(builder, sums, weights, x):
    a, b = emit_split(builder, weights), emit_split(builder, x)
    return emit_fma(builder, a[0], b[0], emit_fma(builder, a[1], b[1], sums))


dots.emit_bfloat16_dot = vdpbf16ps
