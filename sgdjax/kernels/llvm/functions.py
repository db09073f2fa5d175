"""Functions of floats on their whole domain, to a few rounding errors and with C's special values.

As in XLA, a number below the smallest normal one counts as zero.
"""

import math

import numpy as np

from . import elementwise as xp
from .values import Value


def absolute(x: Value) -> Value:
    return xp.call("fabs", x)


def is_finite(x: Value) -> Value:
    return absolute(x) < math.inf


def exp(x: Value) -> Value:
    root = xp.exp(absolute(x) * -0.5)
    root = xp.where(x > 0, 1 / root, root)
    return root * root


def expm1(x: Value) -> Value:
    terms = 10 if x.dtype == np.float32 else 18
    series = xp.polynomial(x, [1 / math.factorial(order) for order in range(1, terms)])
    return xp.where(absolute(x) < 0.7, x * series, exp(x) - 1)


def log(x: Value) -> Value:
    """x is a power of two times a number between √½ and √2, which its bits give."""
    info, integers = np.finfo(x.dtype), np.dtype(f"u{x.dtype.itemsize}")
    least, one = np.array([math.sqrt(0.5), 1], x.dtype).view(integers).tolist()
    bits = x.view(integers) + (one - least)
    power = (bits >> info.nmant).astype(np.uint32).astype(x.dtype) - (info.maxexp - 1)
    rest = ((bits & (2**info.nmant - 1)) + least).view(x.dtype)
    found = xp.fma(power, math.log(2), xp.twice_atanh((rest - 1) / (rest + 1)))
    found = xp.where(x < 0, math.nan, xp.where(x < math.inf, found, x))
    return xp.where(absolute(x) < float(info.tiny), -math.inf, found)


def log1p(x: Value) -> Value:
    """The last factor undoes the rounding of 1 + x."""
    whole = 1 + x
    return xp.where((whole == 1) | (x == math.inf), x, log(whole) * (x / (whole - 1)))


def tanh(x: Value) -> Value:
    fall = expm1(-2 * absolute(x))
    return xp.call("copysign", fall / (fall + 2), x)


def cbrt(x: Value) -> Value:
    size = absolute(x)
    guess = exp(log(size) * (1 / 3))
    refined = xp.fma(size / (guess * guess) - guess, 1 / 3, guess)
    return xp.call("copysign", xp.where((size > 0) & is_finite(x), refined, guess), x)


def power(base: Value, exponent: Value) -> Value:
    # In float64, since exp multiplies the error of its argument by that argument's size.
    x, y = base.astype(np.float64), exponent.astype(np.float64)
    found = xp.where((x == -1) & (y == y), 1, exp(y * log(absolute(x))))
    is_whole, is_even = (xp.call("floor", part) == part for part in (y, 0.5 * y))
    found = xp.where(is_whole & ~is_even, xp.call("copysign", found, x), found)
    found = xp.where((x < 0) & is_finite(x) & ~is_whole, math.nan, found)
    return xp.where((y == 0) | (x == 1), 1, found).astype(base.dtype)
