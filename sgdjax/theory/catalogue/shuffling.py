"""A theorem for epochs in a random order. Its proof is in the manual."""

import numpy as np

from ...base.guarantees import require
from ...problems.base import linear_model
from ...sampling import require_shuffled
from ..curves import Bound
from ..dynamics import ROUNDING
from ..given import Given, theorem


def _example_convexity(given: Given) -> float:
    """μ, a strong convexity that every single example has."""
    host, known = linear_model(given.problem), given.start.known
    is_penalised = host is None or not host.intercept
    return float(given.problem.l2) if known.convex_losses and is_penalised else 0.0


@theorem
def reshuffling(given: Given) -> Bound:
    """Over an epoch of n steps, r ← ρ·r + v, for `Reshuffle` and `ShuffleOnce` with a fixed α.

    If every example is μ-strongly convex and α ≤ 1/L_max, then ρ = (1 - αμ)^n and v is at most
    α³·L_max·n²σ*²/(6·batch) or so: the floor falls like α², not α. If only f is strongly convex and
    α·L_max·√(n(n+1)) ≤ 1, then ρ = 1/(1 + αnγ), with twice that v. The bound is the lesser, and
    is infinite between epoch ends. After Mishchenko, Khaled and Richtárik (2020).

    Examples:
        >>> method = sj.SGD(0.001, sampler=sj.Reshuffle())
        >>> sj.bounds.reshuffling(problem, method).metric
        'distance_sq'
    """
    problem = given.problem
    given.recursion.require_only()
    require(problem.has_rows and problem.has_exact_value, "the problem is not a fixed finite sum")
    steps = require_shuffled(given.sampler, problem.num_examples)
    require(given.row_weights is None, "the sampler's row weights are not covered")
    require(not problem.has_l1, "the problem has an l1 penalty")
    given.require_convex()
    step_size, steepest = given.fixed_step, given.start.constant("max_smoothness")
    each, short = _example_convexity(given), 1 / (steepest * np.sqrt(steps * (steps + 1.0)))
    given.require_cap(*((1 / steepest, "1/L_max") if each else (short, "1/(L_max·√(n(n+1)))")))
    first, variance = given.start.distance_sq, given.start.variance_at_optimum

    # α·L_max times the mean squared distance that i steps with the gradients at x* move from it.
    taken, size, length = np.arange(steps), given.sampler.batch_size, problem.num_examples
    drifts = taken * (length - taken * size) / (size * max(length - 1, 1))
    drifts = step_size**3 * steepest * variance * drifts
    epochs = []  # each is (1 - ρ, v)
    if each:
        keeping = np.log1p(-min(step_size * each, 1 - 1e-16))
        epochs.append((-np.expm1(steps * keeping), np.exp(taken[::-1] * keeping) @ drifts))
    if step_size <= short * (1 + ROUNDING):
        pull = step_size * steps * given.strong_convexity
        epochs.append((pull / (1 + pull), 2 * drifts.sum() / (1 + pull)))

    def curve(k: np.ndarray) -> np.ndarray:
        exponents = [k // steps * np.log1p(-min(loss, 1 - 1e-16)) for loss, _ in epochs]
        values = [
            first * np.exp(exponent) - added / loss * np.expm1(exponent)
            for exponent, (loss, added) in zip(exponents, epochs, strict=True)
        ]
        return np.where(k % steps == 0, np.min(values, axis=0), np.inf)

    return Bound("distance_sq", curve, min(added / loss for loss, added in epochs))
