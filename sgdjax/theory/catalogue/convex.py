"""Theorems for smooth convex examples, from the noise at the optimum alone."""

from typing import Any

import numpy as np

from ...base.guarantees import require
from ..caps import average_cap, distance_cap, variance_reduced_cap
from ..curves import Bound
from ..dynamics import Stretch
from ..given import Given, theorem
from .hypotheses import plain_sgd, steady_limit


def _contracting_distance(given: Given) -> Bound:
    convexity = given.strong_convexity
    given.require_cap(*distance_cap(given))
    variance = given.variance_at_optimum

    def rule(stretch: Stretch) -> tuple[Any, Any]:
        _, step_sizes, factors = stretch
        return 1 - convexity * step_sizes, 2 * step_sizes**2 * factors * variance

    return Bound(
        "distance_sq", given.unroll(given.start.distance_sq, rule), steady_limit(given, rule)
    )


@theorem
def distance(given: Given) -> Bound:
    """r_{k+1} ≤ (1 - α_kγ)·r_k + 2α_k²·c_k·σ*², for convex examples and α_k ≤ 1/(2L_c).

    Source: Needell, Srebro and Ward (2014); Gower and others (2019).

    Examples:
        >>> sj.bounds.distance(problem, sj.SGD(0.001)).metric
        'distance_sq'
    """
    plain_sgd(given)
    return _contracting_distance(given)


@theorem
def gap_from_distance(given: Given) -> Bound:
    """δ_k ≤ L·r_k/2, with r_k from `distance` or `variance_reduced`. It needs a smooth f.

    Source: Nesterov (2004), for that inequality.

    Examples:
        >>> sj.bounds.gap_from_distance(problem, sj.SGD(0.001)).metric
        'gap'
    """
    require(not given.problem.has_l1, "the problem has an l1 penalty")
    is_reduced = "variance_reduction" in given.recursion.options
    bound = (variance_reduced if is_reduced else distance).prove(given)
    scale, floor = given.smoothness / 2, bound.noise_floor
    return Bound("gap", lambda k: scale * bound(k), None if floor is None else scale * floor)


@theorem
def convex_average(given: Given) -> Bound:
    """The mean of X^0..X^k has δ ≤ r_0/(α(k+1)) + 2αcσ*². For convex examples and α ≤ 1/(4L_c).

    Source: Garrigos and Gower (2023).

    Examples:
        >>> sj.bounds.convex_average(problem, sj.Averaged(sj.SGD(0.001))).metric
        'gap'
    """
    given.require_sgd("row_weights")
    given.require_average(lambda k: np.ones(len(k)), "the plain mean, Averaged(method)")
    step_size = given.fixed_step
    given.require_cap(*average_cap(given))
    floor = 2 * step_size * given.largest_factor * given.variance_at_optimum
    floor += 2 * given.start.best.certificate
    distance_sq = given.start.distance_sq
    return Bound("gap", lambda k: distance_sq / (step_size * (k + 1.0)) + floor, floor)


@theorem
def momentum(given: Given) -> Bound:
    """δ_k ≤ r_0/(η(k+1)) + 2ηcσ*², for α_k = 2η/(k+3) and the momentum β_k = k/(k+3).

    For convex examples and η ≤ 1/(4L_c). No bound is offered for a constant momentum.

    Source: Sebbouh, Gower and Defazio (2021).

    Examples:
        >>> method = sj.SGD(lambda k: 0.002 / (k + 3), momentum=lambda k: k / (k + 3))
        >>> sj.bounds.momentum(problem, method).metric
        'gap'
    """
    given.require_sgd("momentum", "row_weights")
    given.require_last_iterate()
    pace = 1.5 * given.step_size_at(0)
    require(
        pace > 0
        and callable(given.momentum)
        and given.follows(given.momentum, lambda k: k / (k + 3))
        and given.follows(given.step_size, lambda k: 2 * pace / (k + 3)),
        "this result is for the momentum k/(k+3) with step sizes 2η/(k+3)",
    )
    given.require_cap(1 / (6 * given.batch_smoothness), "1/(6·L_c)")
    floor = 2 * pace * given.largest_factor * given.variance_at_optimum
    floor += 2 * given.start.best.certificate
    distance_sq = given.start.distance_sq
    return Bound("gap", lambda k: distance_sq / (pace * (k + 1.0)) + floor, floor)


@theorem
def proximal(given: Given) -> Bound:
    """`distance` for proximal steps on an l1 penalty, with x* and σ*² those of the whole objective.

    It says nothing of the gap, which can be far above L·r_k/2 at a kink.

    Source: Gorbunov, Hanzely and Richtárik (2020).

    Examples:
        >>> elastic = sj.Logistic(data.features, data.targets, l2=0.01, l1=0.01)
        >>> sj.bounds.proximal(elastic, sj.SGD(0.001)).metric
        'distance_sq'
    """
    plain_sgd(given, l1=True)
    require(given.problem.has_l1, "the problem has no l1 penalty")
    return _contracting_distance(given)


@theorem
def variance_reduced(given: Given) -> Bound:
    """r_k ≤ max(1 - αγ, 1 - π/2)^k·(r_0 + 8α²·L_max·δ_0/π), for SAGA and SVRG.

    For convex losses, one example a step and α ≤ 1/(6L_max). π is 1/m for SAGA, and the refresh
    probability for SVRG.

    Source: Gorbunov, Hanzely and Richtárik (2020).

    Examples:
        >>> sj.bounds.variance_reduced(problem, sj.SAGA(0.001)).metric
        'distance_sq'
    """
    given.require_sgd("variance_reduction", l1=True)
    refresh = given.recursion.options.get("variance_reduction", 0)
    require(refresh, "the method is not SAGA or SVRG")
    given.require_last_iterate()
    given.require_convex_losses()
    require(given.sampler.batch_size == 1, "this result is for one example a step")
    step_size, convexity = given.fixed_step, given.strong_convexity
    steepest = given.start.constant("max_smoothness")
    given.require_cap(*variance_reduced_cap(given))
    first = given.start.distance_sq + 8 * step_size**2 * steepest * given.start.gap / refresh
    rate = max(1 - step_size * convexity, 1 - float(refresh) / 2)
    return Bound("distance_sq", lambda k: first * rate**k, 0.0)
