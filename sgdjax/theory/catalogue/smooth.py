"""Theorems on the gap and the gradient of a smooth f, from a bound on the noise."""

import contextlib
from typing import Any

import numpy as np

from ...base.guarantees import HypothesesNotMet, require
from ...core.metrics import RUNNING_GRADIENT
from ..curves import Bound
from ..dynamics import Stretch
from ..given import Given, theorem
from ..noise import Noise, path_variances, variance_bound
from .hypotheses import harmonic_constants, plain_sgd, short_fixed_step, steady_limit


@theorem
def nonconvex(given: Given) -> Bound:
    """The mean of E|∇f(X^i)|² over i < k is at most LαcM + 2Δ/(αk), with Δ = f(x0) - f_low.

    For a fixed α ≤ 1/L. So some iterate before k is that good, but not always the last.

    Source: Ghadimi and Lan (2013); Bottou, Curtis and Nocedal (2018).

    Examples:
        >>> sj.bounds.nonconvex(problem, sj.SGD(0.1)).metric
        'mean_grad_norm_sq'
    """
    step_size, height = short_fixed_step(given), given.start.height
    noise = variance_bound(given)
    floor = given.smoothness * step_size * given.largest_factor * noise.bound

    def curve(k: np.ndarray) -> np.ndarray:
        return np.where(k > 0, floor + 2 * height / (step_size * k), np.inf)

    return Bound(RUNNING_GRADIENT, curve, noise.limit(floor), noise.basis)


@theorem
def strongly_convex(given: Given) -> Bound:
    """δ_k ≤ F + (1 - αγ)^k·(δ_0 - F), with the noise floor F = LαcM/(2γ). For a fixed α ≤ 1/L.

    Source: Bottou, Curtis and Nocedal (2018).

    Examples:
        >>> sj.bounds.strongly_convex(problem, sj.SGD(0.1)).metric
        'gap'
    """
    step_size, convexity = short_fixed_step(given), given.strong_convexity
    gap, noise = given.start.gap, variance_bound(given)
    floor = given.smoothness * step_size * given.largest_factor * noise.bound / (2 * convexity)

    def curve(k: np.ndarray) -> np.ndarray:
        # On badly scaled data 1 - αγ would round to 1.
        exponent = np.where(k > 0, k * np.log1p(-min(step_size * convexity, 1)), 0)
        return gap * np.exp(exponent) - floor * np.expm1(exponent)

    return Bound("gap", curve, noise.limit(floor), noise.basis)


@theorem
def decreasing_step(given: Given) -> Bound:
    """δ_k ≤ v/(2L/γ + k), with v = (2L/γ)·max(cM/γ, δ_0), for α_k = 2/(2L + kγ).

    L and γ are the schedule's own: its L may be above the problem's, and its γ below.

    Source: Bottou, Curtis and Nocedal (2018).

    Examples:
        >>> method = sj.SGD(sj.schedules.decreasing(4.0, 0.01))
        >>> sj.bounds.decreasing_step(problem, method).metric
        'gap'
    """
    plain_sgd(given)
    smoothness, convexity = harmonic_constants(given)
    given.require_cap(1 / given.smoothness, "1/L")
    noise, offset = variance_bound(given), 2 * smoothness / convexity
    scale = offset * max(given.largest_factor * noise.bound / convexity, given.start.gap)
    return Bound("gap", lambda k: scale / (offset + k), noise.limit(0.0), noise.basis)


@theorem
def master_recursion(given: Given) -> Bound:
    """δ_{k+1} ≤ (1 - γα_k(2 - Lα_k))·δ_k + (Lα_k²/2)·c_k·M_k, for any schedules with α_k ≤ 2/L.

    Source: Karimi, Nutini and Schmidt (2016).

    Examples:
        >>> method = sj.SGD(sj.schedules.linear(0.1, 1000))
        >>> sj.bounds.master_recursion(problem, method).metric
        'gap'
    """
    plain_sgd(given)
    smoothness, convexity, variances = given.smoothness, given.strong_convexity, None
    given.require_cap(2 / smoothness, "2/L")
    if given.start.known.variance_bound is None and given.largest_factor > 0:
        with contextlib.suppress(HypothesesNotMet):
            variances = path_variances(given)
    noise = variance_bound(given) if variances is None else Noise(0.0, "the exact path variance")

    def rule(stretch: Stretch) -> tuple[Any, Any]:
        steps, step_sizes, factors = stretch
        overshoot = smoothness * step_sizes * (1 + factors * noise.growth)
        variance = noise.bound if variances is None else variances[steps]
        added = smoothness * step_sizes**2 / 2 * factors * variance
        return 1 - convexity * step_sizes * (2 - overshoot), added

    curve = given.unroll(given.start.gap, rule, by_step=variances is not None)
    return Bound(
        "gap",
        curve,
        noise.limit(steady_limit(given, rule) if variances is None else None),
        noise.basis,
    )


@theorem
def nonconvex_growth(given: Given) -> Bound:
    """The mean of E|∇f(X^i)|² over i < k is at most 2Δ(1 + c·L·L_max·α²)^k/(αk).

    It needs no M: only a fixed α ≤ 1/L, and smooth examples with a common lower bound, from which
    Δ is measured. It is the ABC result with A = c·L_max, B = 1 and C = 0.

    Source: Khaled and Richtárik (2023).

    Examples:
        >>> sj.bounds.nonconvex_growth(problem, sj.SGD(0.001)).metric
        'mean_grad_norm_sq'
    """
    step_size, smoothness = short_fixed_step(given), given.smoothness
    growth = given.largest_factor * smoothness * given.start.constant("max_smoothness")
    scale, rate = 2 * given.start.height_above_examples / step_size, np.log1p(growth * step_size**2)

    def curve(k: np.ndarray) -> np.ndarray:
        return np.where(k > 0, np.exp(np.log(scale / k) + rate * k), np.inf)

    return Bound(RUNNING_GRADIENT, curve)


@theorem
def growing_batch(given: Given) -> Bound:
    """δ_k ≤ max(δ_0, LαM/γ)·max(1 - αγ/2, 1/τ)^k, for a fixed α ≤ 1/L and batches of at least τ^i.

    τ is the largest rate that the batches have kept up with before step k. The bound is linear
    in steps, not in gradient evaluations.

    Source: Friedlander and Schmidt (2012).

    Examples:
        >>> method = sj.SGD(0.1, sampler=sj.WithReplacement(sj.schedules.geometric(1.01)))
        >>> sj.bounds.growing_batch(problem, method).metric
        'gap'
    """
    step_size, convexity = short_fixed_step(given), given.strong_convexity
    require(given.grows, "the batch does not grow")
    noise, factors = variance_bound(given), given.factors(given.horizon)
    scale = max(given.start.gap, given.smoothness * step_size * noise.bound / convexity)
    shrinking = np.append([0, 0], factors[1:] ** (1 / np.arange(1, len(factors))))
    rates = np.maximum(np.maximum.accumulate(shrinking), 1 - step_size * convexity / 2)
    return Bound("gap", lambda k: scale * rates[k] ** k, basis=noise.basis)
