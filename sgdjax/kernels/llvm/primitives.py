"""The JAX primitives that a kernel can run, each as XLA defines it on its whole domain.

A signed integer is held as its bits in an unsigned `Value`.
"""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from . import elementwise as xp
from . import functions
from .values import Value, aligned, constant, ir_type

DTYPES = tuple(map(np.dtype, (np.float32, np.float64, np.int32, np.int64, np.bool_)))


class Entry(NamedTuple):
    kinds: str  # of the first operand: f for floats, i for signed integers, b for booleans
    write: Callable[..., Value]
    options: tuple[str, ...] = ()  # the primitive's parameters that follow its operands


def held_as(dtype: np.dtype) -> np.dtype:
    return np.dtype(f"u{dtype.itemsize}") if dtype.kind == "i" else dtype


def convert(value: Value, dtype: np.dtype) -> Value:
    builder, kind = value.builder, ir_type(held_as(dtype), value.lanes)
    if dtype.kind == "b":
        return ~(value == 0)
    if value.is_float and dtype.kind == "i":
        name = (
            f"llvm.fptosi.sat.{xp.suffix(dtype, value.lanes)}.{xp.suffix(value.dtype, value.lanes)}"
        )
        return Value(builder, xp.intrinsic(builder, name, kind, [value.ir]))
    if value.dtype.kind == "u" and dtype.kind == "f":
        return Value(builder, builder.sitofp(value.ir, kind))
    if value.dtype.kind == "u" and dtype.itemsize > value.dtype.itemsize:
        return Value(builder, builder.sext(value.ir, kind))
    return value.astype(held_as(dtype))


def _arithmetic(name: str) -> Entry:
    def write(*operands: Value) -> Value:
        left, right = aligned(*operands)
        # Like XLA, let LLVM join a product and a sum into one instruction.
        flags = ("contract",) * left.is_float
        instruction = getattr(left.builder, "f" * left.is_float + name)
        return Value(left.builder, instruction(left.ir, right.ir, flags=flags))

    return Entry("fi", write)


def _ordered(value: Value) -> Value:
    """Flipping the sign bit puts signed integers in the order of unsigned ones."""
    return value ^ 2 ** (8 * value.dtype.itemsize - 1) if value.dtype.kind == "u" else value


def _comparison(compare: Callable[[Value, Value], Value]) -> Entry:
    return Entry("fib", lambda left, right: compare(_ordered(left), _ordered(right)))


def _extreme(on_floats: str, wins: Callable[[Value, Value], Value]) -> Callable[..., Value]:
    def write(left: Value, right: Value) -> Value:
        if left.is_float:
            return xp.call(on_floats, left, right)
        return xp.where(wins(_ordered(left), _ordered(right)), left, right)

    return write


_maximum, _minimum = _extreme("maximum", operator.gt), _extreme("minimum", operator.lt)


def _select(which: Value, *cases: Value) -> Value:
    chosen = cases[0]
    for index, case in enumerate(cases[1:], 1):
        chosen = xp.where(which == index, case, chosen)
    return chosen


def _integer_power(x: Value, exponent: int) -> Value:
    if exponent < 0:
        return 1 / _integer_power(x, -exponent)
    if exponent < 2:
        return x if exponent else constant(x.builder, 1, x.dtype)
    half = _integer_power(x * x, exponent // 2)
    return x * half if exponent % 2 else half


def _power(base: Value, exponent: Value) -> Value:
    return functions.power(*aligned(base, convert(exponent, base.dtype)))


def _intrinsic(name: str) -> Entry:
    return Entry("f", lambda x: xp.call(name, x))


ELEMENTWISE: dict[str, Entry] = {
    **{name: _arithmetic(name) for name in ("add", "sub", "mul")},
    **{name: _comparison(getattr(operator, name)) for name in ("eq", "lt", "le", "gt", "ge")},
    **{name: _intrinsic(name) for name in ("sqrt", "floor", "ceil")},
    "add_any": _arithmetic("add"),
    "div": Entry("f", operator.truediv),
    "neg": Entry("f", operator.neg),
    "abs": Entry("f", functions.absolute),
    "sign": Entry("f", lambda x: xp.where(x > 0, 1, xp.where(x < 0, -1, x))),
    "max": Entry("fib", _maximum),
    "min": Entry("fib", _minimum),
    "clamp": Entry("fi", lambda low, x, high: _minimum(_maximum(low, x), high)),
    "square": Entry("fi", lambda x: x * x),
    "integer_pow": Entry("f", _integer_power, ("y",)),
    "pow": Entry("f", _power),
    "rsqrt": Entry("f", lambda x: 1 / xp.call("sqrt", x)),
    "cbrt": Entry("f", functions.cbrt),
    "exp": Entry("f", functions.exp),
    "expm1": Entry("f", functions.expm1),
    "log": Entry("f", functions.log),
    "log1p": Entry("f", functions.log1p),
    "tanh": Entry("f", functions.tanh),
    "logistic": Entry("f", lambda x: 1 / (1 + functions.exp(-x))),
    "is_finite": Entry("f", functions.is_finite),
    "ne": Entry("fib", lambda left, right: ~(left == right)),
    "and": Entry("ib", operator.and_),
    "or": Entry("ib", operator.or_),
    "xor": Entry("ib", operator.xor),
    "not": Entry("ib", operator.invert),
    "select_n": Entry("ib", _select),
    "convert_element_type": Entry("fib", convert, ("new_dtype",)),
}


class Reduction(NamedTuple):
    kinds: str
    join: Callable[[Value, Value], Value]
    neutral: Any


REDUCTIONS: dict[str, Reduction] = {
    "reduce_sum": Reduction("fi", ELEMENTWISE["add"].write, 0),
    "reduce_max": Reduction("f", _maximum, -math.inf),
    "reduce_min": Reduction("f", _minimum, math.inf),
    "reduce_or": Reduction("b", operator.or_, 0),
    "reduce_and": Reduction("b", operator.and_, 1),
}


def _guard(divisor: Value) -> Value:
    one = constant(divisor.builder, 1, divisor.dtype)
    return xp.where(functions.absolute(divisor) > 2.0**100, 0.25, one)


# Multiplying by both divides by their operand; its inverse alone could underflow.
QUOTIENT = {"guard": Entry("f", _guard), "inverse": Entry("f", lambda x: 1 / (x * _guard(x)))}
