"""Prints the rounded products' assembly for the CPU in NUMBA_CPU_NAME, and runs none of it."""

import numba

from sdcp_models.backends.cpu.codegen.dot_tile import dot_tile, wide_tile
from sdcp_models.backends.cpu.codegen.tile import OPERANDS


@numba.njit(numba.void(numba.int64, numba.int64, OPERANDS))
def product(format, rows, operands):
    dot_tile(format, rows, operands)
    wide_tile(rows, operands)


if __name__ == "__main__":
    print(product.inspect_asm(product.signatures[0]))
