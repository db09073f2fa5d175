"""Theorems for a convex f with bounded subgradients."""

import numpy as np

from ...base.guarantees import require
from ...base.settings import table
from ..curves import Bound
from ..dynamics import ROUNDING
from ..given import Given, theorem
from ..noise import second_moment_bound
from .hypotheses import harmonic_constants


@theorem
def nonsmooth(given: Given) -> Bound:
    """The α_i-weighted mean of X^0..X^k has δ ≤ (r_0 + B²·Σα_i²)/(2·Σα_i).

    For a convex f, smooth or not, whose gradients have E|G|² ≤ B².

    Source: Nemirovski, Juditsky, Lan and Shapiro (2009).

    Examples:
        >>> method = sj.Averaged(sj.SGD(0.01), weights=0.01)
        >>> sj.bounds.nonsmooth(problem, method).metric
        'gap'
    """
    given.require_sgd("row_weights")
    given.require_convex()

    def weights(k: np.ndarray) -> np.ndarray:
        return table(given.step_size, int(k[-1]) + 1, int(k[0]))

    given.require_average(weights, "the mean weighted by step size, Averaged(..., weights=α)")
    require(given.largest_step > 0, "the step size is 0")
    second_moment, distance_sq = second_moment_bound(given), given.start.distance_sq
    certificate = given.start.best.certificate
    total = given.unroll(0.0, lambda stretch: (1.0, stretch.step_sizes))
    squares = given.unroll(0.0, lambda stretch: (1.0, stretch.step_sizes**2))

    def curve(k: np.ndarray) -> np.ndarray:
        sums = total(k + 1)
        above = (distance_sq + second_moment * squares(k + 1)) / (2 * sums)
        return np.where(sums > 0, above + certificate, np.inf)

    floor = second_moment * given.largest_step / 2 + certificate
    return Bound("gap", curve, floor if given.is_steady else None)


@theorem
def nonsmooth_strongly_convex(given: Given) -> Bound:
    """With α_k = 2/(γ(k+2)), the mean of X^0..X^k with weights i + 1 has δ ≤ 2B²/(γ(k+2)).

    That method is `Averaged(SGD(schedules.decreasing(γ, γ)), power=1)`.

    Source: Lacoste-Julien, Schmidt and Bach (2012).

    Examples:
        >>> method = sj.Averaged(sj.SGD(sj.schedules.decreasing(0.01, 0.01)), power=1)
        >>> sj.bounds.nonsmooth_strongly_convex(problem, method).metric
        'gap'
    """
    given.require_sgd("row_weights")
    given.require_average(lambda k: k + 1.0, "linear weights, Averaged(method, power=1)")
    first, convexity = harmonic_constants(given)
    require(
        np.isclose(first, convexity, rtol=ROUNDING, atol=0),
        "the step size is not 2/(γ(k+2)); use schedules.decreasing(γ, γ)",
    )
    _, second_moment = given.start.best, second_moment_bound(given)
    return Bound("gap", lambda k: 2 * second_moment / (convexity * (k + 2.0)), 0.0)
