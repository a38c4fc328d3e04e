"""Dot products in each 32-bit lane of a vector, as LLVM IR for the CPU at hand."""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir

from sdcp_models.backends.cpu.codegen.host import HAS_VNNI
from sdcp_models.backends.cpu.codegen.intrinsics import I8, I16, I32, emit_call
from sdcp_models.backends.cpu.codegen.tile import HALF, SUMS, WORDS

_BITS = 32 * HALF
_BYTES = ir.VectorType(I8, 4 * HALF)
_SHORTS = ir.VectorType(I16, 2 * HALF)


class _BFloat(ir.Type):  # type: ignore[misc]
    """LLVM's bfloat type, for which llvmlite has no class."""

    def _to_string(self) -> str:
        return "bfloat"


_BFLOATS = ir.VectorType(_BFloat(), 2 * HALF)


def emit_bfloat16_dot(builder: Any, sums: Any, weights: Any, x: Any) -> Any:
    """In each lane, add the dot product of a pair of bfloat16 weights and of activations."""
    pair = (builder.bitcast(part, _BFLOATS) for part in (weights, x))
    return emit_call(builder, f"llvm.x86.avx512bf16.dpbf16ps.{_BITS}", SUMS, sums, *pair)


def emit_byte_dot(builder: Any, sums: Any, weights: Any, x: Any) -> Any:
    """In each lane, add the dot product of four uint8 weights and four int8 activations."""
    if HAS_VNNI:
        return emit_call(builder, f"llvm.x86.avx512.vpdpbusd.{_BITS}", WORDS, sums, weights, x)
    wide = ir.VectorType(I32, 4 * HALF)
    products = builder.mul(
        builder.zext(builder.bitcast(weights, _BYTES), wide),
        builder.sext(builder.bitcast(x, _BYTES), wide),
    )
    for first in range(4):
        places = WORDS(list(range(first, 4 * HALF, 4)))
        sums = builder.add(sums, builder.shuffle_vector(products, products, places))
    return sums


def emit_short_dot(builder: Any, start: Any, weights: Sequence[Any], x: Sequence[Any]) -> Any:
    """Add up several 8-bit dot products in 16 bits, and widen the sum once at the end.

    Each half of a lane starts from its half of `start`, and takes two of every four products.
    rounding.py bounds the integers so that a pair of products never saturates. A sum may wrap
    around on the way, and is bounded only at the end.
    """
    multiply, widen = (
        ("llvm.x86.avx512.pmaddubs.w.512", "llvm.x86.avx512.pmaddw.d.512")
        if _BITS == 512
        else ("llvm.x86.avx2.pmadd.ub.sw", "llvm.x86.avx2.pmadd.wd")
    )
    sums = builder.bitcast(start, _SHORTS)
    for pair in zip(weights, x, strict=True):
        operands = (builder.bitcast(part, _BYTES) for part in pair)
        sums = builder.add(sums, emit_call(builder, multiply, _SHORTS, *operands))
    return emit_call(builder, widen, WORDS, sums, _SHORTS([1] * 2 * HALF))
