"""Where SGD with a fixed step settles on a quadratic, and above which step it does not.

The second moment obeys Σ ← Σ - αU(Σ) + α²T(Σ) + α²cΓ. In the Hessian's eigenbasis U is
diagonal, so U^(-1/2)·T·U^(-1/2) is applied with a few matrix products and never formed.
"""

from typing import Any, NamedTuple

import numpy as np

from ...base.guarantees import HypothesesNotMet, require
from ...base.precision import notes
from ...core.loop import checked_method
from ...methods.base import Method
from ...methods.sgd import SGD
from ...problems.base import Problem, constants, exact_model
from ...problems.quadratic_model import QuadraticModel
from ...sampling import Sampler
from ..dynamics import Dynamics


def _scales(model: QuadraticModel) -> np.ndarray:
    values = model.spectrum[0]
    return 1 / np.sqrt(np.add.outer(values, values))


def _growth_operator(model: QuadraticModel, factor: float) -> Any:
    from scipy.sparse.linalg import LinearOperator

    (values, vectors), scales = model.spectrum, _scales(model)

    def product(flat: np.ndarray) -> np.ndarray:
        moment = scales * flat.reshape(scales.shape)
        noise = vectors.T @ model.noise(vectors @ moment @ vectors.T) @ vectors
        return np.ravel(scales * (np.outer(values, values) * moment + factor * noise))

    return LinearOperator((scales.size, scales.size), product, dtype=float)


def stable_limit(model: QuadraticModel, factor: float) -> float:
    from scipy.sparse.linalg import eigsh

    cache, values = notes(model), model.spectrum[0]
    if not len(values):
        return np.inf
    if factor not in cache:
        operator = _growth_operator(model, factor)
        if len(values) == 1:
            top = operator.matvec(np.ones(1))
        else:
            # The top eigenvector is positive semidefinite, so it overlaps with this start.
            start = np.diag(np.sqrt(values)).ravel()
            top = eigsh(operator, 1, which="LA", v0=start, ncv=min(12, len(start)), tol=1e-9)[0]
        cache[factor] = float(1 / top[0])
    return cache[factor]


def is_stable(problem: Problem, model: QuadraticModel, step_size: float, factor: float) -> bool:
    known = constants(problem)
    is_safe = step_size * (factor * known.max_smoothness + (1 - factor) * known.smoothness) < 2
    return is_safe or step_size < stable_limit(model, factor)


def settled_moment(model: QuadraticModel, step_size: float, factor: float) -> np.ndarray:
    """Σ_∞ at a stable step, in the Hessian's eigenbasis."""
    from scipy.sparse.linalg import LinearOperator, cg

    vectors, scales = model.spectrum[1], _scales(model)
    growth = _growth_operator(model, factor)
    system = LinearOperator(growth.shape, lambda y: y - step_size * growth.matvec(y), dtype=float)
    source = step_size * factor * scales * (vectors.T @ model.noise_at_optimum @ vectors)
    solution, failed = cg(system, source.ravel(), rtol=1e-13, maxiter=2000)
    require(not failed, f"step_size={step_size:.6g} is too near the stable limit; lower it")
    return scales * solution.reshape(scales.shape)


def settled_gap(problem: Problem, model: QuadraticModel, method: Method) -> float:
    dynamics = Dynamics(problem, method, 1)
    dynamics.require_sgd()
    require(dynamics.weighting is None, "the method averages its iterates, which have no floor")
    require(dynamics.is_steady, "a floor needs one step size and one batch size, given as numbers")
    step_size, factor = dynamics.fixed_step, dynamics.largest_factor
    if not is_stable(problem, model, step_size, factor):
        return np.inf
    return float(model.spectrum[0] @ np.diag(settled_moment(model, step_size, factor)) / 2)


def max_stable_step(problem: Problem, sampler: Sampler | None = None) -> float:
    """The fixed step below which E f(X^k) of plain SGD on least squares stays bounded.

    Just above it most paths still converge, and rare ones carry the mean, so that no number of
    seeds measures it. `sampler` is `WithReplacement(1)` by default.
    """
    dynamics = Dynamics(problem, checked_method(problem, SGD(1.0, sampler=sampler)), 1)
    dynamics.require_sgd()
    require(not dynamics.grows, "the batch grows; pass a sampler with a fixed batch size")
    return stable_limit(exact_model(problem), dynamics.largest_factor)


def noise_floor(problem: Problem, method: Any) -> float:
    """The exact limit of E f(X^k) - f* for plain SGD with a fixed step on least squares.

    It is infinite from `max_stable_step` on. For other losses see `predictions.plateau`.
    """
    method = checked_method(problem, method)
    return settled_gap(problem, exact_model(problem), method)


class Instability(NamedTuple):
    step_size: float
    limit: float
    # False if a schedule is back below the limit by the end of the run.
    lasts: bool

    def __str__(self) -> str:
        when = "" if self.lasts else " during and soon after the longest steps"
        return (
            f"The mean cannot be trusted{when}: step_size={self.step_size:.4g} is above the "
            f"largest mean-square stable step, {self.limit:.4g}, where paths too rare to sample "
            "carry the expectation."
        )


def instability(problem: Problem, method: Method, steps: int) -> Instability | None:
    """Whether a run of plain SGD on least squares takes steps above the stable one."""
    if not problem.is_quadratic or not steps:
        return None
    dynamics = Dynamics(problem, method, steps)
    try:
        dynamics.require_sgd()
        step_size, factor = dynamics.largest_step, dynamics.largest_factor
        if step_size * constants(problem).max_smoothness < 2:
            return None
        model = exact_model(problem)
    except HypothesesNotMet:
        return None
    if is_stable(problem, model, step_size, factor):
        return None
    last = dynamics.step_size_at(steps - 1), float(dynamics.factors(steps, steps - 1)[0])
    return Instability(step_size, stable_limit(model, factor), not is_stable(problem, model, *last))


def warnings(problem: Problem, method: Method, steps: int) -> list[str]:
    found = instability(problem, method, steps)
    return [] if found is None else [str(found)]
