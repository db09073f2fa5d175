"""Estimates of the constants along a study's paths, for problems that have no proven ones."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from ..base import hashing
from ..base.guarantees import HypothesesNotMet, require
from ..base.immutable import Immutable
from ..base.settings import count
from ..base.tables import Table, Tabular, format_cell
from ..base.trees import PyTree, Sealed
from ..core.arguments import MethodLike
from ..core.loop import State, checked_method, checked_start, initial_state, step_on_rows
from ..core.metrics import RUNNING_GRADIENT
from ..methods.base import Method
from ..problems.base import Problem, constants
from ..problems.evaluation import gradient_variance
from ..sampling import draw_rows
from ..studies.study import Study
from ..theory.curves import Prediction
from ..theory.dynamics import Dynamics

_POINTS = 10
_POWER_STEPS = 30
_MOST_ROWS = 2048


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Estimates(Tabular, Immutable):
    """Estimates, not bounds: f may be steeper or noisier between the points that were visited.

    Attributes:
        smoothness: the largest curvature seen, in absolute value.
        variance: the largest mean variance of one example's gradient seen.
        steps, curvatures, variances: the same at each step visited.
        nonconvex: the nonconvex theorem's formula with these numbers, or None with a `reason`.
    """

    smoothness: float
    variance: float
    steps: np.ndarray
    curvatures: np.ndarray
    variances: np.ndarray
    nonconvex: Prediction | None
    reason: str

    def table(self) -> Table:
        notes = [f"The nonconvex theorem does not apply: {self.reason}."]
        if self.nonconvex is not None:
            value, last = format_cell(self.nonconvex(self.steps[-1])), self.steps[-1]
            notes = [
                f"With these estimates, the nonconvex theorem puts {RUNNING_GRADIENT} under "
                f"{value} at step {last:,}. That is an estimate, not a bound."
            ]
        rows = list(zip(self.steps, self.curvatures, self.variances, strict=True))
        columns = ["step", "estimated smoothness", "estimated variance"]
        return Table(columns, rows, "Estimates along the path", notes)


def _measure(problem: Problem, x: PyTree, key: jax.Array) -> jax.Array:
    flat, unravel = ravel_pytree(x)
    _, hessian_times = jax.linearize(
        lambda at: ravel_pytree(problem.gradient(unravel(at)))[0], flat
    )

    def sharpen(_: jax.Array, vector: jax.Array) -> jax.Array:
        length = jnp.linalg.norm(vector)
        return hessian_times(vector / jnp.where(length > 0, length, 1))

    start = jax.random.normal(key, flat.shape, flat.dtype)
    curvature = jnp.linalg.norm(jax.lax.fori_loop(0, _POWER_STEPS, sharpen, start))
    length = problem.num_examples if problem.has_rows else _MOST_ROWS
    rows = (
        jnp.arange(length)
        if length <= _MOST_ROWS
        else jax.random.randint(key, (_MOST_ROWS,), 0, length)
    )
    return jnp.stack([curvature, gradient_variance(problem, x, rows, key), problem.value(x)])


@jax.jit
def _along_path(
    problem: Problem, method: Method, start: Sealed, key: jax.Array, at: jax.Array
) -> jax.Array:
    def advance(_: jax.Array, state: State) -> State:
        rows = draw_rows(method.sampler, state.key_bits, state.step, problem.num_examples)
        return step_on_rows(problem, method, state, rows)

    def visit(state: State, stop: jax.Array) -> tuple[State, jax.Array]:
        state = jax.lax.fori_loop(state.step, stop, advance, state)
        own = jax.random.fold_in(key, stop)
        return state, _measure(problem.for_run(state.context), state.parameters, own)

    return jax.lax.scan(visit, initial_state(problem, method, start, hashing.bits_of_key(key)), at)[
        1
    ]


def _nonconvex(dynamics: Dynamics, smoothness: float, variance: float, height: float) -> Prediction:
    dynamics.require_sgd()
    require(dynamics.weighting is None, "the method reports an average, not its iterates")
    require(dynamics.problem.is_smooth, "the problem is not smooth")
    require(np.isfinite(smoothness + variance), "a path diverged")
    step_size = dynamics.fixed_step
    dynamics.require_cap(1 / smoothness if smoothness else np.inf, "the estimated 1/L")
    floor = smoothness * step_size * dynamics.largest_factor * variance
    return Prediction(RUNNING_GRADIENT, "nonconvex", floor, 2 * height / step_size)


def estimate_constants(
    study: Study,
    *,
    seeds: int = 4,
    claim: MethodLike | None = None,
    lower_bound: float | None = None,
) -> Estimates:
    """Estimate L and the gradient variance at about ten steps along the study's first `seeds`.

    The curvature is from power iteration on Hessian-vector products, and the variance from up to
    2,048 examples. `claim` is as for `check`. `lower_bound` is a value that f never goes below,
    such as 0 for a cross-entropy; by default it is the problem's own.

    Returns:
        An object with `smoothness`, `variance` and `nonconvex`: that theorem's formula with these
        numbers, or None with a `reason`. They are estimates, not bounds: f may be steeper between
        the points visited, and a ReLU's kinks have no curvature.

    Examples:
        >>> estimates = sj.estimate_constants(study)
        >>> estimates.smoothness <= 1.01 * sj.constants(problem).smoothness
        True
    """
    setup, seeds = study.required_setup(), min(count("seeds", seeds), study.seeds)
    problem, start, last = setup.problem, checked_start(setup.x0), int(study.steps[-1])
    at = np.union1d([0], np.rint(np.geomspace(1, max(last, 1), _POINTS - 1)).clip(max=last)).astype(
        np.int32
    )
    with jax.enable_x64(setup.x64):
        keys = [jax.random.fold_in(study.key, seed) for seed in range(seeds)]
        found = np.array(
            [_along_path(problem, setup.method, start, key, at) for key in keys], float
        )
    found[np.isnan(found)] = np.inf
    curvatures, variances = found[..., 0].max(axis=0), found[..., 1].mean(axis=0)
    smoothness, variance = float(curvatures.max()), float(variances.max())
    method = setup.method if claim is None else checked_method(problem, claim)
    lowest = constants(problem).lower_bound if lower_bound is None else float(lower_bound)
    try:
        require(
            lowest is not None, "f has no known lower bound; pass lower_bound=0 for a usual loss"
        )
        height = found[:, 0, 2].mean() - (lowest or 0)
        nonconvex, reason = (
            _nonconvex(Dynamics(problem, method, last), smoothness, variance, height),
            "",
        )
    except HypothesesNotMet as error:
        nonconvex, reason = None, str(error)
    return Estimates(smoothness, variance, at, curvatures, variances, nonconvex, reason)
