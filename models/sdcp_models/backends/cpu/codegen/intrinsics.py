"""Raw pointers, 16-lane float32 vectors and atomics for Numba kernels.

All of it is target-independent LLVM IR: on a CPU with narrower registers LLVM splits each vector.
"""

import operator
from collections.abc import Callable
from functools import partial, wraps
from typing import Any, TypeVar, cast

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic as numba_intrinsic
from numba.extending import lower_builtin, models, register_model, type_callable

from sdcp_models.backends.cpu.codegen.host import IS_X86
from sdcp_models.files import sources_digest

LANES = 16
LINE_BYTES = 64

# Inside a kernel these are machine values, which Python's type system cannot describe.
Vector = Any
Record = Any

F32 = ir.FloatType()
I8, I16, I32, I64 = map(ir.IntType, (8, 16, 32, 64))
_VECTOR_IR = ir.VectorType(F32, LANES)
_BITS_IR = ir.VectorType(I32, LANES)
_Function = TypeVar("_Function", bound=Callable[..., Any])
_SOURCES = sources_digest("backends/cpu/codegen", "backends/cpu/kernels")[:16]


def kernel(function: _Function) -> _Function:
    """Compile a function that only other kernels call."""
    options = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(_Function, numba.njit(_nrt=False, **options)(function))


def entry_point(**options: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Compile a function that Python calls, with these Numba options, and cache it on disk."""

    def define(function: Callable[..., Any]) -> Any:
        # Numba notices edits only to the function's own file, but names its cache after this.
        function.__qualname__ += f"_{_SOURCES}"
        return numba.njit(cache=True, **options)(function)

    return define


def intrinsic(result: Any, *parameters: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Make a function that emits LLVM IR callable from kernels, with these Numba types.

    The function gets an IR builder, and then the caller's arguments as LLVM values.
    """

    def define(emit: Callable[..., Any]) -> Any:
        @wraps(emit)  # Numba reads the number of arguments from the signature.
        def resolve(*_: Any) -> Any:
            return result(*parameters), lambda _context, builder, _sig, args: emit(builder, *args)

        return numba_intrinsic(resolve)

    return define


class _VectorType(types.Type):  # type: ignore[misc]
    pass


_VECTOR = _VectorType("Vector")
register_model(_VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _VECTOR_IR))


def emit_call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def emit_splat(builder: Any, scalar: Any, lanes: int = LANES) -> Any:
    first = builder.insert_element(ir.VectorType(scalar.type, lanes)(ir.Undefined), scalar, I32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(I32, lanes)(None))


def emit_fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return emit_call(builder, f"llvm.fmuladd.v{a.type.count}f32", a.type, a, b, c)


def emit_prefetch(builder: Any, address: Any) -> None:
    """Start reading a cache line. Any address is safe."""
    pointer = builder.inttoptr(address, I8.as_pointer())
    # The constants ask for a read of data, into every cache level.
    emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(3), I32(1))


def emit_pointer(builder: Any, address: Any, offset: int, kind: Any) -> Any:
    byte = builder.gep(builder.inttoptr(address, I8.as_pointer()), [I64(offset)])
    return builder.bitcast(byte, kind.as_pointer())


def _vector_at(builder: Any, pointer: Any, index: Any) -> Any:
    return builder.bitcast(builder.gep(pointer, [index]), _VECTOR_IR.as_pointer())


def _define_operator(operation: Callable[[Any, Any], Any], instruction: str) -> None:
    type_callable(operation)(lambda _: lambda a, b: _VECTOR if a == b == _VECTOR else None)
    lower_builtin(operation, _VectorType, _VectorType)(
        lambda _context, builder, _signature, args: getattr(builder, instruction)(*args)
    )


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")

_FLOATS = types.CPointer(types.float32)


def _pointer_to(element: Any, kind: Any) -> Callable[..., Any]:
    """Make an intrinsic that turns a byte address into a pointer."""
    define = intrinsic(types.CPointer(element), types.int64)
    return define(lambda builder, address: builder.inttoptr(address, kind.as_pointer()))


floats = _pointer_to(types.float32, F32)
int16s, int32s = _pointer_to(types.int16, I16), _pointer_to(types.int32, I32)


@intrinsic(_VECTOR, _FLOATS, types.int64)
def load(builder: Any, pointer: Any, index: Any) -> Any:
    return builder.load(_vector_at(builder, pointer, index), align=4)


@intrinsic(types.void, _FLOATS, types.int64, _VECTOR)
def store(builder: Any, pointer: Any, index: Any, vector: Any) -> None:
    builder.store(vector, _vector_at(builder, pointer, index), align=4)


def _emit_store_low_bits(builder: Any, address: Any, bits: Any, element: Any) -> None:
    kind = ir.VectorType(element, LANES)
    builder.store(builder.trunc(bits, kind), emit_pointer(builder, address, 0, kind), align=1)


@intrinsic(types.void, types.int64, _VECTOR)
def store_low_bytes(builder: Any, address: Any, vector: Any) -> None:
    _emit_store_low_bits(builder, address, builder.bitcast(vector, _BITS_IR), I8)


@intrinsic(types.void, types.int64, _VECTOR)
def store_bfloat16(builder: Any, address: Any, vector: Any) -> None:
    """Store each lane as the nearest bfloat16. A tie rounds to even."""
    bits, sixteen = builder.bitcast(vector, _BITS_IR), _BITS_IR([16] * LANES)
    is_odd = builder.and_(builder.lshr(bits, sixteen), _BITS_IR([1] * LANES))
    rounded = builder.add(builder.add(bits, is_odd), _BITS_IR([0x7FFF] * LANES))
    _emit_store_low_bits(builder, address, builder.lshr(rounded, sixteen), I16)


def _emit_maximum(builder: Any, a: Any, b: Any) -> Any:
    """Take the larger of each pair of lanes, or `b` where either is NaN."""
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


splat = intrinsic(_VECTOR, types.float32)(lambda builder, value: emit_splat(builder, value))
fma = intrinsic(_VECTOR, _VECTOR, _VECTOR, _VECTOR)(emit_fma)
maximum = intrinsic(_VECTOR, _VECTOR, _VECTOR)(_emit_maximum)


def _emit_swap(builder: Any, vector: Any, distance: int) -> Any:
    partners = _BITS_IR([lane ^ distance for lane in range(LANES)])
    return builder.shuffle_vector(vector, vector, partners)


@numba_intrinsic(prefer_literal=True)  # type: ignore[untyped-decorator]
def swap(_: Any, vector: Any, distance: Any) -> Any:
    """Give each lane the value of the lane whose index differs in `distance`, a constant bit."""

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return _emit_swap(builder, args[0], distance.literal_value)

    return _VECTOR(_VECTOR, distance), emit


@intrinsic(types.float32, _VECTOR, types.int64)
def lane(builder: Any, vector: Any, index: Any) -> Any:
    return builder.extract_element(vector, index)


@intrinsic(_VECTOR, _VECTOR)
def hadamard(builder: Any, vector: Any) -> Any:
    """Multiply the vector by the 16 by 16 Hadamard matrix of ones and minus ones."""
    for distance in (8, 4, 2, 1):
        signs = _VECTOR_IR([-1.0 if lane & distance else 1.0 for lane in range(LANES)])
        vector = emit_fma(builder, vector, signs, _emit_swap(builder, vector, distance))
    return vector


def _emit_fold(builder: Any, vector: Any, combine: Callable[[Any, Any], Any]) -> Any:
    for distance in (8, 4, 2, 1):
        vector = combine(vector, _emit_swap(builder, vector, distance))
    return builder.extract_element(vector, I32(0))


@intrinsic(types.float32, _VECTOR)
def lane_sum(builder: Any, vector: Any) -> Any:
    return _emit_fold(builder, vector, builder.fadd)


@intrinsic(types.float32, _VECTOR)
def lane_max(builder: Any, vector: Any) -> Any:
    return _emit_fold(builder, vector, partial(_emit_maximum, builder))


@intrinsic(_VECTOR, _VECTOR)
def _low_bits_as_exponent(builder: Any, vector: Any) -> Any:
    shifted = builder.shl(builder.bitcast(vector, _BITS_IR), _BITS_IR([23] * LANES))
    return builder.bitcast(shifted, _VECTOR_IR)


@kernel
def exp(x: Vector) -> Vector:
    """Compute e**x to float32 precision. It is exactly 0 from -88 down, and saturates at 88."""
    x = maximum(splat(-88), x)
    x = splat(0) - maximum(splat(-88), splat(0) - x)
    # Adding 1.5 * 2**23 rounds x / ln 2 to an integer n and leaves n + 127 in the low bits.
    shift = splat(1.5 * 2**23 + 127)
    shifted = fma(x, splat(1.4426950408889634), shift)
    n = shifted - shift
    # ln 2 is split in two parts. The first is short enough for its product with n to be exact.
    rest = fma(n, splat(2.1219444005469057e-4), fma(n, splat(-0.693359375), x))
    series = splat(1 / 5040)
    for coefficient in (1 / 720, 1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0, 1.0):
        series = fma(series, rest, splat(coefficient))
    return series * _low_bits_as_exponent(shifted)


@intrinsic(types.int64, types.int64, types.int64)
def atomic_add(builder: Any, address: Any, amount: Any) -> Any:
    """Add to an int64 and return its former value."""
    return builder.atomic_rmw("add", builder.inttoptr(address, I64.as_pointer()), amount, "acq_rel")


@intrinsic(types.int64, types.int64)
def atomic_load(builder: Any, address: Any) -> Any:
    return builder.load_atomic(builder.inttoptr(address, I64.as_pointer()), "acquire", 8, typ=I64)


@intrinsic(types.void)
def pause(builder: Any) -> None:
    """Tell the core that this is a spin loop."""
    if IS_X86:
        emit_call(builder, "llvm.x86.sse2.pause", ir.VoidType())


prefetch = intrinsic(types.void, types.int64)(emit_prefetch)
sched_yield = types.ExternalFunction("sched_yield", types.int32())
usleep = types.ExternalFunction("usleep", types.int32(types.uint32))
