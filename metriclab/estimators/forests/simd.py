"""A SIMD vector of eight float32 for numba, so that one loop over a node's rows scores eight tests.

numba vectorises loops over rows, but the nodes that cost most have few rows. `Float32x8` maps to LLVM's
portable vector type. Arithmetic works lane by lane, and a plain number stands for eight copies of itself.
Arrays are contiguous, and indexed as if flat, without bounds checks.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.extending import lower_builtin, models, register_model, type_callable

from metriclab.estimators.forests.compiling import jitable

WIDTH = 8
Float32x8 = Any  # in annotations; the values exist only inside kernels

intrinsic: Callable[..., Callable[..., Any]] = extending.intrinsic  # callers do not pass `typing`

_INT = ir.IntType(32)
_FLOATS = ir.VectorType(ir.FloatType(), WIDTH)
_INTS = ir.VectorType(_INT, WIDTH)


def aligned_zeros(*shape: int) -> np.ndarray:
    """A float32 array that starts on a cache line, so that no `load` or `store` spans two."""
    size = math.prod(shape)
    padded = np.zeros(size + 32, np.float32)
    skip = -padded.ctypes.data % 64 // 4
    return padded[skip : skip + size].reshape(shape)


class _VectorType(types.Type):
    pass


_VECTOR = _VectorType("Float32x8")
register_model(_VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _FLOATS))


def _broadcast(context: Any, builder: Any, value: Any, kind: Any) -> Any:
    if kind == _VECTOR:
        return value
    number = context.cast(builder, value, kind, types.float32)
    return builder.shuffle_vector(
        builder.insert_element(_FLOATS(None), number, _INT(0)), _FLOATS(None), _INTS(None)
    )


def _address(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """Where the first two arguments, an array and an index, point."""
    array = context.make_array(signature.args[0])(context, builder, values[0])
    return builder.gep(array.data, [context.cast(builder, values[1], signature.args[1], types.intp)])


def _operator(symbol: Callable[..., Any], emit: Callable[..., Any]) -> None:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return emit(
            builder,
            *(_broadcast(context, builder, *pair) for pair in zip(values, signature.args, strict=True)),
        )

    type_callable(symbol)(lambda context: lambda a, b: _VECTOR if _VECTOR in (a, b) else None)
    for kinds in (_VectorType, _VectorType), (_VectorType, types.Number), (types.Number, _VectorType):
        lower_builtin(symbol, *kinds)(lower)


_operator(operator.add, ir.IRBuilder.fadd)
_operator(operator.iadd, ir.IRBuilder.fadd)
_operator(operator.sub, ir.IRBuilder.fsub)
_operator(operator.isub, ir.IRBuilder.fsub)
_operator(operator.mul, ir.IRBuilder.fmul)
_operator(operator.truediv, ir.IRBuilder.fdiv)


@intrinsic
def splat(typing: Any, number: Any) -> Any:
    """`number` in every lane."""
    return _VECTOR(number), lambda context, builder, _, values: _broadcast(
        context, builder, values[0], number
    )


@intrinsic
def where_le(typing: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    """`then` in the lanes where a ≤ b, and `otherwise` in the rest."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        a, b, *choices = (
            _broadcast(context, builder, *pair) for pair in zip(values, signature.args, strict=True)
        )
        return builder.select(builder.fcmp_ordered("<=", a, b), *choices)

    return _VECTOR(a, b, then, otherwise), lower


@intrinsic
def extract_lane(typing: Any, vector: Any, index: Any) -> Any:
    """One lane's number."""
    return types.float32(vector, index), lambda context, builder, _, values: builder.extract_element(*values)


@intrinsic
def rotate(typing: Any, vector: Any) -> Any:
    """Each lane takes the next one's number, and the last takes the first's."""
    sources = _INTS([*range(1, WIDTH), 0])
    return _VECTOR(vector), lambda context, builder, _, values: builder.shuffle_vector(*values * 2, sources)


@intrinsic
def load(typing: Any, array: Any, index: Any) -> Any:
    """array[index : index + 8], of a float32 array."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = _address(context, builder, signature, values)
        return builder.load(builder.bitcast(address, _FLOATS.as_pointer()), align=4)

    return _VECTOR(array, index), lower


@intrinsic
def store(typing: Any, array: Any, index: Any, vector: Any) -> Any:
    """array[index : index + 8] = vector, in a float32 array."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address = _address(context, builder, signature, values)
        builder.store(values[2], builder.bitcast(address, _FLOATS.as_pointer()), align=4)

    return types.void(array, index, vector), lower


@intrinsic
def gather(typing: Any, array: Any, index: Any, offsets: Any) -> Any:
    """array[index + offset] for each of a tuple of eight offsets, from a uint16 array."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = _address(context, builder, signature, values)
        codes = ir.VectorType(ir.IntType(16), WIDTH)(None)
        for i in range(WIDTH):
            code = builder.load(builder.gep(address, [builder.extract_value(values[2], i)]))
            codes = builder.insert_element(codes, code, _INT(i))
        return builder.sitofp(builder.zext(codes, _INTS), _FLOATS)

    return _VECTOR(array, index, offsets), lower


@intrinsic
def _frexp(typing: Any, vector: Any) -> Any:
    """(m, e) such that vector = m · 2^e and √½ ≤ m < √2."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        root_half, mantissa_bits = _INTS([0x3F3504F3] * WIDTH), _INTS([23] * WIDTH)
        bits = builder.bitcast(values[0], _INTS)
        exponent = builder.ashr(builder.sub(bits, root_half), mantissa_bits)
        mantissa = builder.bitcast(builder.sub(bits, builder.shl(exponent, mantissa_bits)), _FLOATS)
        return context.make_tuple(
            builder, signature.return_type, [mantissa, builder.sitofp(exponent, _FLOATS)]
        )

    return types.UniTuple(_VECTOR, 2)(vector), lower


_LOG_2 = math.log(2)


@jitable
def log(x: Float32x8) -> Float32x8:
    """The natural logarithm to float32 precision. Finite at 0, so that x · log(x) is 0 there."""
    mantissa, exponent = _frexp(x)
    s = (mantissa - 1.0) / (mantissa + 1.0)
    square = s * s
    return exponent * _LOG_2 + s * (2.0 + square * (2 / 3 + square * (2 / 5 + square * (2 / 7))))
