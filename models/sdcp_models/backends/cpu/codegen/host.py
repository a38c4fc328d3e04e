"""The instructions and tile sizes that the kernels use on the CPU that they are compiled for."""

import platform

from sdcp_models.hardware import detect_cpu

CPU = detect_cpu()
FEATURES = CPU.features

IS_X86 = platform.machine().lower() in ("x86_64", "amd64")
CONVERTS_HALVES = not IS_X86 or "f16c" in FEATURES
# Without AVX-512, restoring 12-bit weights takes more instructions and registers than are spare.
NARROWS_WEIGHTS = "avx512f" in FEATURES
HAS_BF16, HAS_VNNI = CPU.has_bf16, CPU.has_vnni
# Without VNNI, int8 products use the two instructions that multiply bytes and add in 16 bits.
ADDS_IN_16_BITS = not HAS_VNNI and ("avx512bw" if "avx512f" in FEATURES else "avx2") in FEATURES
# An Intel core reads memory a fifth faster from several places at once than from one.
PREFETCHES_IN_STREAMS = IS_X86 and not CPU.name.startswith("znver")

# A tile of TILE_ROWS x PANEL_COLUMNS sums fills the vector registers, less those for operands.
if "avx512f" in FEATURES:
    PANEL_COLUMNS, TILE_ROWS = 32, 12
elif "avx" in FEATURES or not IS_X86:
    PANEL_COLUMNS, TILE_ROWS = 16, 6
else:
    PANEL_COLUMNS, TILE_ROWS = 16, 2
