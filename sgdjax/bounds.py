"""The catalogue of theorems.

Each takes `(problem, method, x0=None, *, constants=None, steps=None)` and returns a `Bound`, or
raises `HypothesesNotMet` with the reason. `constants` overrides any of the problem's. `steps`
limits the bound to that many steps, which lets least squares use its exact path variance.

Symbols: α is the step size, L the smoothness, γ the strong convexity, M the variance bound, σ*²
the variance at the optimum, c the batch's variance over one example's, L_c = c·L_max + (1-c)·L,
δ_k the expected gap and r_k the expected squared distance from the optimum.
"""

import contextlib
from typing import Any

import numpy as np

from .base.settings import table
from .core.metrics import RUNNING_GRADIENT
from .methods.variance_reduced import SAGA, SVRG
from .schedules import Decreasing
from .theory.curves import Bound
from .theory.descent import any_descent, descent
from .theory.dynamics import ROUNDING, HypothesesNotMet, Stretch, require
from .theory.given import CATALOGUE, Given, theorem
from .theory.noise import Noise, path_variances, second_moment_bound, variance_bound


def _plain_sgd(given: Given, *, l1: bool = False) -> None:
    given.require_sgd(l1=l1)
    given.require_last_iterate()


def _short_fixed_step(given: Given) -> float:
    _plain_sgd(given)
    smoothness, step_size = given.smoothness, given.fixed_step
    given.require_cap(1 / smoothness, "1/L")
    return step_size


@theorem
def nonconvex(given: Given) -> Bound:
    """The mean of E|∇f(X^i)|² over i < k is at most LαcM + 2Δ/(αk), with Δ = f(x0) - f_low.

    For a fixed α ≤ 1/L. So some iterate before k is that good, but not always the last.
    """
    step_size, height = _short_fixed_step(given), given.start.height
    noise = variance_bound(given)
    floor = given.smoothness * step_size * given.largest_factor * noise.bound

    def curve(k: np.ndarray) -> np.ndarray:
        return np.where(k > 0, floor + 2 * height / (step_size * k), np.inf)

    return Bound(RUNNING_GRADIENT, curve, floor, noise.basis)


@theorem
def strongly_convex(given: Given) -> Bound:
    """δ_k ≤ F + (1 - αγ)^k·(δ_0 - F), with the noise floor F = LαcM/(2γ). For a fixed α ≤ 1/L."""
    step_size, convexity = _short_fixed_step(given), given.strong_convexity
    gap, noise = given.start.gap, variance_bound(given)
    floor = given.smoothness * step_size * given.largest_factor * noise.bound / (2 * convexity)
    rate = max(1 - step_size * convexity, 0.0)
    return Bound("gap", lambda k: floor * (1 - rate**k) + gap * rate**k, floor, noise.basis)


def _harmonic_constants(given: Given) -> tuple[float, float]:
    """The L and γ for which the steps are 2/(2L + kγ), if they are."""
    reason = "the step size is not 2/(2L + kγ); use schedules.decreasing"
    schedule = given.method.step_size
    first, far = given.step_size_at(0), given.step_size_at(2**30)
    require(0 < far < first, reason)
    smoothness, convexity = 1 / first, (2 / far - 2 / first) / 2**30
    require(given.follows(schedule, lambda k: 2 / (2 * smoothness + k * convexity)), reason)
    require(
        convexity <= given.strong_convexity * (1 + ROUNDING),
        f"the steps fall like 2/({convexity:.4g}·k), faster than γ={given.strong_convexity:.4g} "
        "allows; use schedules.decreasing with that γ",
    )
    given.holds_for_ever = isinstance(schedule, Decreasing) and not given.grows
    return smoothness, convexity


@theorem
def decreasing_step(given: Given) -> Bound:
    """δ_k ≤ v/(2L/γ + k), with v = (2L/γ)·max(cM/γ, δ_0), for α_k = 2/(2L + kγ).

    L and γ are the schedule's own: its L may be above the problem's, and its γ below.
    """
    _plain_sgd(given)
    smoothness, convexity = _harmonic_constants(given)
    given.require_cap(1 / given.smoothness, "1/L")
    noise, offset = variance_bound(given), 2 * smoothness / convexity
    scale = offset * max(given.largest_factor * noise.bound / convexity, given.start.gap)
    return Bound("gap", lambda k: scale / (offset + k), 0.0, noise.basis)


def _limit(given: Given, rule: Any) -> float | None:
    if not given.is_steady:
        return None
    factor, added = (float(np.ravel(part)[0]) for part in rule(next(given.stretches())))
    return added / (1 - max(factor, 0)) if factor < 1 else None


@theorem
def master_recursion(given: Given) -> Bound:
    """δ_{k+1} ≤ (1 - γα_k(2 - Lα_k))·δ_k + (Lα_k²/2)·c_k·M_k, for any schedules with α_k ≤ 2/L."""
    _plain_sgd(given)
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
    return Bound("gap", curve, _limit(given, rule) if variances is None else None, noise.basis)


def _contracting_distance(given: Given) -> Bound:
    convexity = given.strong_convexity
    given.require_cap(1 / (2 * given.batch_smoothness), "1/(2·L_c)")
    variance = given.variance_at_optimum

    def rule(stretch: Stretch) -> tuple[Any, Any]:
        _, step_sizes, factors = stretch
        return 1 - convexity * step_sizes, 2 * step_sizes**2 * factors * variance

    return Bound("distance_sq", given.unroll(given.start.distance_sq, rule), _limit(given, rule))


@theorem
def distance(given: Given) -> Bound:
    """r_{k+1} ≤ (1 - α_kγ)·r_k + 2α_k²·c_k·σ*², for convex examples and α_k ≤ 1/(2L_c)."""
    _plain_sgd(given)
    return _contracting_distance(given)


@theorem
def gap_from_distance(given: Given) -> Bound:
    """δ_k ≤ L·r_k/2, with r_k from `distance` or `variance_reduced`. It needs a smooth f."""
    require(not given.problem.has_l1, "the problem has an l1 penalty")
    is_reduced = type(given.method) in (SAGA, SVRG)
    bound = CATALOGUE["variance_reduced" if is_reduced else "distance"](given)
    scale, floor = given.smoothness / 2, bound.noise_floor
    return Bound("gap", lambda k: scale * bound(k), None if floor is None else scale * floor)


@theorem
def convex_average(given: Given) -> Bound:
    """The mean of X^0..X^k has δ ≤ r_0/(α(k+1)) + 2αcσ*². For convex examples and α ≤ 1/(4L_c)."""
    given.require_sgd()
    given.require_average(lambda k: np.ones(len(k)), "the plain mean, Averaged(method)")
    step_size = given.fixed_step
    given.require_cap(1 / (4 * given.batch_smoothness), "1/(4·L_c)")
    floor = 2 * step_size * given.largest_factor * given.variance_at_optimum
    distance_sq = given.start.distance_sq
    return Bound("gap", lambda k: distance_sq / (step_size * (k + 1.0)) + floor, floor)


@theorem
def nonconvex_growth(given: Given) -> Bound:
    """The mean of E|∇f(X^i)|² over i < k is at most 2Δ(1 + c·L·L_max·α²)^k/(αk).

    It needs no M: only a fixed α ≤ 1/L, and smooth examples with a common lower bound, from which
    Δ is measured. It is the ABC result with A = c·L_max, B = 1 and C = 0.
    """
    step_size, smoothness = _short_fixed_step(given), given.smoothness
    growth = given.largest_factor * smoothness * given.start.constant("max_smoothness")
    scale, rate = 2 * given.start.height_above_examples / step_size, np.log1p(growth * step_size**2)

    def curve(k: np.ndarray) -> np.ndarray:
        return np.where(k > 0, np.exp(np.log(scale / k) + rate * k), np.inf)

    return Bound(RUNNING_GRADIENT, curve)


@theorem
def momentum(given: Given) -> Bound:
    """δ_k ≤ r_0/(η(k+1)) + 2ηcσ*², for α_k = 2η/(k+3) and the momentum β_k = k/(k+3).

    For convex examples and η ≤ 1/(4L_c). No bound is offered for a constant momentum.
    """
    given.require_sgd(extras=True)
    given.require_last_iterate()
    require(given.preconditioner is None, "the method has a preconditioner")
    pace = 1.5 * given.step_size_at(0)
    require(
        pace > 0
        and callable(given.momentum)
        and given.follows(given.momentum, lambda k: k / (k + 3))
        and given.follows(given.method.step_size, lambda k: 2 * pace / (k + 3)),
        "this result is for the momentum k/(k+3) with step sizes 2η/(k+3)",
    )
    given.require_cap(1 / (6 * given.batch_smoothness), "1/(6·L_c)")
    floor = 2 * pace * given.largest_factor * given.variance_at_optimum
    distance_sq = given.start.distance_sq
    return Bound("gap", lambda k: distance_sq / (pace * (k + 1.0)) + floor, floor)


@theorem
def growing_batch(given: Given) -> Bound:
    """δ_k ≤ max(δ_0, LαM/γ)·max(1 - αγ/2, 1/τ)^k, for a fixed α ≤ 1/L and batches of at least τ^i.

    τ is the largest rate that the batches have kept up with before step k. The bound is linear
    in steps, not in gradient evaluations.
    """
    step_size, convexity = _short_fixed_step(given), given.strong_convexity
    require(given.grows, "the batch does not grow")
    noise, factors = variance_bound(given), given.factors(given.horizon)
    scale = max(given.start.gap, given.smoothness * step_size * noise.bound / convexity)
    shrinking = np.append([0, 0], factors[1:] ** (1 / np.arange(1, len(factors))))
    rates = np.maximum(np.maximum.accumulate(shrinking), 1 - step_size * convexity / 2)
    return Bound("gap", lambda k: scale * rates[k] ** k, basis=noise.basis)


@theorem
def nonsmooth(given: Given) -> Bound:
    """The α_i-weighted mean of X^0..X^k has δ ≤ (r_0 + B²·Σα_i²)/(2·Σα_i).

    For a convex f, smooth or not, whose gradients have E|G|² ≤ B².
    """
    given.require_sgd()
    given.require_convex()

    def weights(k: np.ndarray) -> np.ndarray:
        return table(given.method.step_size, int(k[-1]) + 1, int(k[0]))

    given.require_average(weights, "the mean weighted by step size, Averaged(..., weights=α)")
    require(given.largest_step > 0, "the step size is 0")
    second_moment, distance_sq = second_moment_bound(given), given.start.distance_sq
    total = given.unroll(0.0, lambda stretch: (1.0, stretch.step_sizes))
    squares = given.unroll(0.0, lambda stretch: (1.0, stretch.step_sizes**2))

    def curve(k: np.ndarray) -> np.ndarray:
        sums = total(k + 1)
        return np.where(
            sums > 0, (distance_sq + second_moment * squares(k + 1)) / (2 * sums), np.inf
        )

    return Bound("gap", curve, second_moment * given.largest_step / 2 if given.is_steady else None)


@theorem
def nonsmooth_strongly_convex(given: Given) -> Bound:
    """With α_k = 2/(γ(k+2)), the mean of X^0..X^k with weights i + 1 has δ ≤ 2B²/(γ(k+2)).

    That method is `Averaged(SGD(schedules.decreasing(γ, γ)), power=1)`.
    """
    given.require_sgd()
    given.require_average(lambda k: k + 1.0, "linear weights, Averaged(method, power=1)")
    first, convexity = _harmonic_constants(given)
    require(
        np.isclose(first, convexity, rtol=ROUNDING, atol=0),
        "the step size is not 2/(γ(k+2)); use schedules.decreasing(γ, γ)",
    )
    _, second_moment = given.start.best, second_moment_bound(given)
    return Bound("gap", lambda k: 2 * second_moment / (convexity * (k + 2.0)), 0.0)


@theorem
def proximal(given: Given) -> Bound:
    """`distance` for proximal steps on an l1 penalty, with x* and σ*² those of the whole objective.

    It says nothing of the gap, which can be far above L·r_k/2 at a kink.
    """
    _plain_sgd(given, l1=True)
    require(given.problem.has_l1, "the problem has no l1 penalty")
    return _contracting_distance(given)


@theorem
def variance_reduced(given: Given) -> Bound:
    """r_k ≤ max(1 - αγ, 1 - π/2)^k·(r_0 + 8α²·L_max·δ_0/π), for SAGA and SVRG.

    For convex losses, one example a step and α ≤ 1/(6L_max). π is 1/m for SAGA, and the refresh
    probability for SVRG.
    """
    method, problem = given.method, given.problem
    require(type(method) in (SAGA, SVRG), f"the method is {given.name}, not SAGA or SVRG")
    given.require_unbiased()
    given.require_last_iterate()
    given.require_convex()
    require(method.sampler.batch_size == 1, "this result is for one example a step")
    step_size, convexity = given.fixed_step, given.strong_convexity
    steepest = given.start.constant("max_smoothness")
    given.require_cap(1 / (6 * steepest), "1/(6·L_max)")
    refresh = 1 / problem.num_examples if type(method) is SAGA else method.probability(problem)
    first = given.start.distance_sq + 8 * step_size**2 * steepest * given.start.gap / refresh
    rate = max(1 - step_size * convexity, 1 - float(refresh) / 2)
    return Bound("distance_sq", lambda k: first * rate**k, 0.0)


__all__ = ["Bound", "any_descent", "descent"]
__all__ += list(CATALOGUE)
