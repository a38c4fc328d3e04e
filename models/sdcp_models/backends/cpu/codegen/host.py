"""What the CPU being compiled for can do, and the tile sizes that follow from it."""

import os
import platform

from numba.core.registry import cpu_target

# Numba's own view, so that NUMBA_CPU_NAME and NUMBA_CPU_FEATURES steer the tiles too.
_, CPU_NAME, _features = cpu_target.target_context.codegen().magic_tuple()
FEATURES = set(_features.split(","))

IS_X86 = platform.machine().lower() in ("x86_64", "amd64")
CONVERTS_HALVES = not IS_X86 or "+f16c" in FEATURES
# Elsewhere, restoring 12-bit weights would take more instructions and registers than are spare.
NARROWS_WEIGHTS = "+avx512f" in FEATURES
# Dot products of bfloat16 pairs and of four 8-bit integers, on the CPU's widest vectors.
HAS_BF16 = "+avx512bf16" in FEATURES
HAS_VNNI = ("+avx512vnni" if "+avx512f" in FEATURES else "+avxvnni") in FEATURES
# The older pair of instructions that multiply bytes and add in 16 bits.
ADDS_IN_16_BITS = not HAS_VNNI and ("+avx512bw" if "+avx512f" in FEATURES else "+avx2") in FEATURES
# An Intel core reads memory a fifth faster from several places at once than from one.
PREFETCHES_IN_STREAMS = IS_X86 and not CPU_NAME.startswith("znver")

# A tile of TILE_ROWS x PANEL_COLUMNS sums fills the vector registers, less those for operands.
if "+avx512f" in FEATURES:
    PANEL_COLUMNS, TILE_ROWS = 32, 12
elif "+avx" in FEATURES or not IS_X86:
    PANEL_COLUMNS, TILE_ROWS = 16, 6
else:
    PANEL_COLUMNS, TILE_ROWS = 16, 2


def usable_cores() -> int:
    return len(os.sched_getaffinity(0))
