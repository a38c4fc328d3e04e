"""Raw pointers, 16-lane float32 vectors and atomics for Numba kernels.

All of it is target-independent LLVM IR: on a CPU with narrower registers LLVM splits each vector.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic as numba_intrinsic
from numba.extending import lower_builtin, models, register_model, type_callable

from sdcp_models.backends.cpu.codegen.host import IS_X86

LANES = 16
LINE_BYTES = 64

# Inside a kernel these are machine values, which Python's type system cannot describe.
Pointer = Any
Vector = Any
Record = Any

F32 = ir.FloatType()
I8, I16, I32, I64 = map(ir.IntType, (8, 16, 32, 64))
_VECTOR_IR = ir.VectorType(F32, LANES)
_BITS_IR = ir.VectorType(I32, LANES)
_Function = TypeVar("_Function", bound=Callable[..., Any])


def kernel(function: _Function) -> _Function:
    """Compile a function that only other kernels call."""
    options = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(_Function, numba.njit(_nrt=False, **options)(function))


def intrinsic(definition: Callable[..., Any]) -> Callable[..., Any]:
    return cast(Callable[..., Any], numba_intrinsic(prefer_literal=True)(definition))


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
    pointer = builder.inttoptr(address, I8.as_pointer())
    # For reading, into every cache level, as data.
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


def _pointer_to(element: Any) -> Callable[..., Any]:
    """An intrinsic that turns a byte address into a pointer."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(signature.return_type))

    return intrinsic(lambda _, address: (types.CPointer(element)(types.int64), emit))


floats, int16s, int32s = map(_pointer_to, (types.float32, types.int16, types.int32))


@intrinsic
def load(_: Any, pointer: Any, index: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.load(_vector_at(builder, *args), align=4)

    return _VECTOR(_FLOATS, types.int64), emit


@intrinsic
def store(_: Any, pointer: Any, index: Any, vector: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> None:
        builder.store(args[2], _vector_at(builder, *args[:2]), align=4)

    return types.void(_FLOATS, types.int64, _VECTOR), emit


def _narrow_store(element: Any, emit_bits: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    """An intrinsic that stores the low bits of each lane, after `emit_bits`, at a byte address."""

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> None:
        kind = ir.VectorType(element, LANES)
        narrow = builder.trunc(emit_bits(builder, builder.bitcast(args[1], _BITS_IR)), kind)
        builder.store(narrow, emit_pointer(builder, args[0], 0, kind), align=1)

    return intrinsic(lambda _, address, vector: (types.void(types.int64, _VECTOR), emit))


def _emit_bfloat16_bits(builder: Any, bits: Any) -> Any:
    """Round to the nearest, and a tie to even."""
    sixteen = _BITS_IR([16] * LANES)
    is_odd = builder.and_(builder.lshr(bits, sixteen), _BITS_IR([1] * LANES))
    return builder.lshr(builder.add(builder.add(bits, is_odd), _BITS_IR([0x7FFF] * LANES)), sixteen)


store_low_bytes = _narrow_store(I8, lambda _, bits: bits)
store_bfloat16 = _narrow_store(I16, _emit_bfloat16_bits)


@intrinsic
def splat(_: Any, value: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return emit_splat(builder, args[0])

    return _VECTOR(types.float32), emit


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    """a * b + c."""

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return emit_fma(builder, *args)

    return _VECTOR(_VECTOR, _VECTOR, _VECTOR), emit


@intrinsic
def maximum(_: Any, a: Any, b: Any) -> Any:
    """The larger of each pair of lanes; `b` where either is NaN."""

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", *args), *args)

    return _VECTOR(_VECTOR, _VECTOR), emit


def _emit_swap(builder: Any, vector: Any, distance: int) -> Any:
    partners = _BITS_IR([lane ^ distance for lane in range(LANES)])
    return builder.shuffle_vector(vector, vector, partners)


@intrinsic
def swap(_: Any, vector: Any, distance: Any) -> Any:
    """Each lane takes the value of the lane whose index differs in the bit `distance`."""

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return _emit_swap(builder, args[0], distance.literal_value)

    return _VECTOR(_VECTOR, distance), emit


@intrinsic
def lane(_: Any, vector: Any, index: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.extract_element(*args)

    return types.float32(_VECTOR, types.int64), emit


@intrinsic
def hadamard(_: Any, vector: Any) -> Any:
    """The product with the 16 by 16 Hadamard matrix of ones and minus ones."""

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        result = args[0]
        for distance in (8, 4, 2, 1):
            signs = _VECTOR_IR([-1.0 if lane & distance else 1.0 for lane in range(LANES)])
            result = emit_fma(builder, result, signs, _emit_swap(builder, result, distance))
        return result

    return _VECTOR(_VECTOR), emit


def _emit_fold(builder: Any, vector: Any, combine: Callable[[Any, Any], Any]) -> Any:
    for distance in (8, 4, 2, 1):
        vector = combine(vector, _emit_swap(builder, vector, distance))
    return builder.extract_element(vector, I32(0))


@intrinsic
def lane_sum(_: Any, vector: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return _emit_fold(builder, args[0], builder.fadd)

    return types.float32(_VECTOR), emit


@intrinsic
def lane_max(_: Any, vector: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return _emit_fold(
            builder, args[0], lambda a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b)
        )

    return types.float32(_VECTOR), emit


@intrinsic
def _low_bits_as_exponent(_: Any, vector: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        shifted = builder.shl(builder.bitcast(args[0], _BITS_IR), _BITS_IR([23] * LANES))
        return builder.bitcast(shifted, _VECTOR_IR)

    return _VECTOR(_VECTOR), emit


@kernel
def exp(x: Vector) -> Vector:
    """e**x to float32 precision: exactly 0 from -88 down, and saturating at 88."""
    x = maximum(splat(-88), x)
    x = splat(0) - maximum(splat(-88), splat(0) - x)
    # Adding 1.5 * 2**23 rounds x / ln 2 to an integer n and leaves n + 127 in the low bits.
    shift = splat(1.5 * 2**23 + 127)
    shifted = fma(x, splat(1.4426950408889634), shift)
    n = shifted - shift
    # ln 2 in two parts; the first is short enough for its product with n to be exact.
    rest = fma(n, splat(2.1219444005469057e-4), fma(n, splat(-0.693359375), x))
    series = splat(1 / 5040)
    for coefficient in (1 / 720, 1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0, 1.0):
        series = fma(series, rest, splat(coefficient))
    return series * _low_bits_as_exponent(shifted)


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    """Start reading a cache line. Any address is safe."""

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> None:
        emit_prefetch(builder, args[0])

    return types.void(types.int64), emit


@intrinsic
def atomic_add(_: Any, address: Any, amount: Any) -> Any:
    """Add to an int64 and return its former value."""

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        pointer = builder.inttoptr(args[0], I64.as_pointer())
        return builder.atomic_rmw("add", pointer, args[1], "acq_rel")

    return types.int64(types.int64, types.int64), emit


@intrinsic
def atomic_load(_: Any, address: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        pointer = builder.inttoptr(args[0], I64.as_pointer())
        return builder.load_atomic(pointer, "acquire", 8, typ=I64)

    return types.int64(types.int64), emit


@intrinsic
def pause(_: Any) -> Any:
    """Tell the core that this is a spin loop."""

    def emit(_context: Any, builder: Any, _signature: Any, _args: Any) -> None:
        if IS_X86:
            emit_call(builder, "llvm.x86.sse2.pause", ir.VoidType())

    return types.void(), emit


sched_yield = types.ExternalFunction("sched_yield", types.int32())
usleep = types.ExternalFunction("usleep", types.int32(types.uint32))
