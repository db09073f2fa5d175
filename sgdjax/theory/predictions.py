"""Asymptotes of the gap, from the second-order model at the optimum."""

import numpy as np

from ..base.guarantees import require
from ..core.arguments import MethodLike
from ..core.loop import checked_method
from ..problems.base import Problem, linear_model, local_model
from .curves import Prediction
from .dynamics import Dynamics
from .exact.growth import Growth, Settings
from .exact.stability import is_stable, settled_gap

# A prediction multiplies the data by a square matrix some dozens of times.
_AFFORDABLE_WORK = 10**8


def is_affordable(problem: Problem) -> bool:
    """Cheap enough to make without being asked."""
    host = linear_model(problem)
    return host is None or (host.matrix.size + host.width**2) * host.width <= _AFFORDABLE_WORK


def plateau(problem: Problem, method: MethodLike) -> Prediction:
    """The gap at which SGD with a fixed step and momentum levels off; exact on a quadratic.

    Returns:
        A `Prediction`, which is called like a bound.

    Examples:
        >>> print(f"{sj.predictions.plateau(problem, sj.SGD(0.005))(10**6):.0e}")
        3e-04
    """
    method = checked_method(problem, method)
    dynamics = Dynamics(problem, method, 1)
    dynamics.require_sgd("momentum", "nesterov", "row_weights")
    require(dynamics.is_steady and dynamics.weighting is None, "the method has no plateau")
    gap = settled_gap(problem, local_model(problem), method)
    require(np.isfinite(gap), "the second-order model is unstable at this step size; lower it")
    return Prediction("gap", "plateau", floor=gap)


def averaging(problem: Problem, method: MethodLike) -> Prediction:
    """Polyak and Ruppert's limit for the uniform average of n iterates: c·tr(H⁻¹Γ)/(2n).

    H is the Hessian and Γ the covariance of one example's gradient, both at the optimum. The
    steps must fall like k^-a with 1/2 < a < 1; on least squares they may also be fixed, and Γ is
    then the covariance along the settled path.

    Source: Ruppert (1988); Polyak and Juditsky (1992).

    Returns:
        A `Prediction`, which is called like a bound.

    Examples:
        >>> bowl = sj.Quadratic([1.0], noise=1.0)
        >>> round(sj.predictions.averaging(bowl, sj.Averaged(sj.SGD(0.5))).scale, 6)
        0.5
    """
    dynamics = Dynamics(problem, checked_method(problem, method), 1)
    dynamics.require_sgd("row_weights")
    weighting = dynamics.weighting
    require(
        weighting is not None
        and (weighting.power, weighting.forgetting, weighting.weights) == (0, None, None)
        and not dynamics.grows,
        "this prediction is for a uniform average and a fixed batch size",
    )
    assert weighting is not None
    early, late = dynamics.step_size_at(2**26), dynamics.step_size_at(2**30)
    is_fixed = dynamics.is_steady and problem.is_quadratic
    require(
        is_fixed or (late > 0 and 16**0.5 < early / late < 16**0.99),
        "this prediction is for steps that fall like k^-a, with 1/2 < a < 1",
    )
    model, factor = local_model(problem).drawn_with(dynamics.row_weights), dynamics.largest_factor
    (values, vectors), noise = model.spectrum, model.noise_at_optimum
    if is_fixed:
        require(is_stable(dynamics, model, late, factor), "the step size is unstable; lower it")
        noise = noise + model.noise(Growth(model, Settings(late, factor)).settled_moment())
    scale = factor * np.sum(np.diag(vectors.T @ noise @ vectors) / values) / 2
    return Prediction("gap", "averaging", scale=float(scale), start=int(weighting.start) - 1)
