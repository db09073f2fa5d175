"""The namespace `xp` inside a kernel: as much of NumPy as the losses and samplers use."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir

from .values import Value, aligned


def intrinsic(builder: ir.IRBuilder, name: str, result: ir.Type, arguments: list[Any]) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    function = builder.module.globals.get(name) or ir.Function(builder.module, signature, name)
    return builder.call(function, arguments)


def suffix(dtype: np.dtype, lanes: int) -> str:
    """How a type is spelt in the name of an intrinsic."""
    return f"{f'v{lanes}' if lanes else ''}{dtype.kind}{8 * dtype.itemsize}"


def call(name: str, *operands: Any) -> Value:
    """One of LLVM's functions from floats to a float."""
    values = aligned(*operands)
    first = values[0]
    name = f"llvm.{name}.{suffix(first.dtype, first.lanes)}"
    result = intrinsic(first.builder, name, first.ir.type, [value.ir for value in values])
    return Value(first.builder, result)


def fma(factor: Any, other: Any, addend: Any) -> Value:
    """factor·other + addend, in one instruction where the CPU has it."""
    return call("fmuladd", factor, other, addend)


def where(condition: Value, chosen: Any, otherwise: Any) -> Value:
    chosen, otherwise = aligned(chosen, otherwise, lanes=condition.lanes)
    return Value(condition.builder, condition.builder.select(condition.ir, chosen.ir, otherwise.ir))


def maximum(value: Value, other: Any) -> Value:
    """A NaN in `value` stays, so that divergence is never hidden."""
    return where(value < other, other, value)


def minimum(value: Value, other: Any) -> Value:
    return where(value > other, other, value)


def polynomial(x: Value, coefficients: list[Any]) -> Value:
    """Estrin's scheme, whose depth is logarithmic: a step waits for this result."""
    while len(coefficients) > 1:
        pairs = zip(coefficients[::2], coefficients[1::2], strict=False)
        leftover = coefficients[-1:] if len(coefficients) % 2 else []
        coefficients = [fma(x, high, low) for low, high in pairs] + leftover
        x = x * x
    return coefficients[0]


def exp(x: Value) -> Value:
    """For x <= 0, which is all that the losses need; `functions.exp` takes any x."""
    info, integers = np.finfo(x.dtype), np.dtype(f"u{x.dtype.itemsize}")
    # From here down the power of two has no exponent bits, and so is zero.
    x = maximum(x, (info.minexp - 1) * math.log(2))
    # Adding this constant rounds to a whole number and leaves that number in the low bits.
    rounder = 1.5 * 2.0**info.nmant + (info.maxexp - 1)
    shifted = fma(x, 1 / math.log(2), rounder)
    power = shifted - rounder
    # log 2 in two parts, the first with few enough digits to multiply exactly.
    rest = fma(power, 2.1219444005469057e-4, fma(power, -0.693359375, x))
    terms = 8 if x.dtype == np.float32 else 14
    series = polynomial(rest, [1 / math.factorial(order) for order in range(terms)])
    return series * (shifted.view(integers) << info.nmant).view(x.dtype)


def twice_atanh(ratio: Value) -> Value:
    """log((1 + ratio)/(1 - ratio)), for a ratio within ±0.172."""
    return ratio * polynomial(ratio * ratio, [2 / order for order in range(1, 22, 2)])


def log1p(x: Value) -> Value:
    """For 0 <= x <= 1, which is all that the losses need; `functions.log1p` takes any x."""
    is_large = x > math.sqrt(2) - 1
    small = twice_atanh(where(is_large, x - 1, x) / where(is_large, x + 3, x + 2))
    return where(is_large, small + math.log(2), small)


def take(table: Any, indices: Value) -> Value:
    """The entries of an `Array` at a vector of indices."""
    builder, found = indices.builder, table[indices[0]].spread(indices.lanes).ir
    for lane in range(1, indices.lanes):
        found = builder.insert_element(found, table[indices[lane]].ir, ir.IntType(32)(lane))
    return Value(builder, found)


def lane_sums(vectors: list[Value], add: Callable[[Value, Value], Value] = operator.add) -> Value:
    """A vector of the sums of a power of two of vectors, always added in the same order."""

    def halved(first: Value, second: Value | None = None) -> Value:
        evens = np.arange(0, first.lanes * (1 if second is None else 2), 2)
        return add(first.shuffle(evens, second), first.shuffle(evens + 1, second))

    wanted, parts = len(vectors), vectors[0].lanes
    while len(vectors) > 1:
        pairs = list(zip(vectors[::2], vectors[1::2], strict=True))
        if parts > 1:
            vectors, parts = [halved(*pair) for pair in pairs], parts // 2
        else:
            vectors = [first.shuffle(range(2 * first.lanes), second) for first, second in pairs]
    total = vectors[0]
    while total.lanes > wanted:
        total = halved(total)
    return total
