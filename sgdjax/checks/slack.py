"""`slack`: which constant of the master recursion costs how much, on one study."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from ..base import hashing
from ..base.guarantees import require
from ..base.immutable import Immutable
from ..base.precision import is_traced
from ..base.tables import Table, Tabular
from ..base.trees import PyTree
from ..core.arguments import ConstantsLike, MethodLike
from ..core.metrics import recorded_steps
from ..problems.base import Problem
from ..sampling import Batch, Sampler, draw_rows
from ..studies.replay import replay
from ..studies.study import Study
from ..theory.catalogue.smooth import master_recursion
from ..theory.dynamics import Stretch
from ..theory.given import Given
from .subject import Subject

# Examples drawn at each seed's x, to measure the noise there, and the fewest batches.
_EXAMPLES, _BATCHES = 64, 4
_NAMES = ("variance_bound", "smoothness", "strong_convexity")


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Slack(Immutable, Tabular):
    """Measurements, not bounds: they hold for this run only, and have sampling error.

    Attributes:
        step, bound, measured: the master recursion's value and the mean gap, at that step.
        factors: by how much the value falls as "variance_bound", "smoothness" and
            "strong_convexity" are replaced in turn, and the "rest".
            They multiply to bound/measured.
        stated: the theorem's value of each constant; None for an M that it derived on the way.
        steps, met: each constant as the run met it, at each of these steps.
    """

    step: int
    bound: float
    measured: float
    factors: dict[str, float]
    stated: dict[str, float | None]
    steps: np.ndarray
    met: dict[str, np.ndarray]

    def table(self) -> Table:
        value, rows = self.bound, [["nothing: the bound", None, None, self.bound, None]]
        meanings = ("M, by the variance", "L, by the curvature along steps", "γ, by |∇f|²/(2·gap)")
        for name, meaning in zip(_NAMES, meanings, strict=True):
            value /= self.factors[name]
            rows.append([meaning, self.stated[name], self.met[name][-1], value, self.factors[name]])
        rows.append(["the rest: the mean gap", None, None, self.measured, self.factors["rest"]])
        columns = ["replaced", "in the theorem", "measured last", "gap", "measured factor"]
        note = (
            "Each row keeps the replacements above it. Only the first is a bound: the others are "
            "measurements of this run."
        )
        title = f"Where master_recursion's slack goes, at step {self.step:,}"
        return Table(columns, rows, title, [note])


class _Met(eqx.Module):
    """A metric: |∇f|² and a batch's |ξ|² at x, then both in the norm of the Hessian there."""

    problem: Problem
    sampler: Sampler | None
    batches: int = eqx.field(static=True)

    def __call__(self, x: PyTree) -> jax.Array:
        parameters, context = self.problem.begin(x, jax.random.key(0))
        problem, (flat, unravel) = self.problem.for_run(context), ravel_pytree(parameters)
        gradient, hessian_times = jax.linearize(
            lambda at: ravel_pytree(problem.gradient(unravel(at)))[0], flat
        )
        # A metric sees only x, so x must make the draws differ between seeds and steps.
        stamp = jax.lax.bitcast_convert_type(flat.astype(jnp.float32), jnp.uint32)
        keys = jax.random.split(jax.random.key(stamp.sum(dtype=jnp.uint32)), self.batches + 1)

        def noise(key: jax.Array) -> jax.Array:
            if self.sampler is None:
                return jnp.zeros_like(gradient)
            bits, step, length = hashing.bits_of_key(key), jnp.int32(0), problem.num_examples
            rows = draw_rows(self.sampler, bits, step, length)
            own, batch = problem.for_step(Batch(step, bits, rows, self.sampler, length))
            return ravel_pytree(own.batch_gradient(parameters, batch))[0] - gradient

        def add(total: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
            drawn = noise(key)
            return total + drawn, drawn @ drawn

        # The draws are independent with mean 0, so one product serves for their sum.
        total, sizes = jax.lax.scan(add, jnp.zeros_like(gradient), keys[1:])
        bent = jnp.stack([each @ hessian_times(each) for each in (gradient, total)])
        return jnp.stack([gradient @ gradient, sizes.mean(), bent[0], bent[1] / self.batches])


def _as_met(
    given: Given, steps: np.ndarray, gaps: np.ndarray, means: np.ndarray
) -> dict[str, np.ndarray]:
    """The M, L and γ with which each inequality behind the recursion is an equality."""
    slopes, noise, bent_slopes, bent_noise = means.T
    # The noise was measured on batches of the first step's size.
    factors = given.factors(int(steps[-1]) + 1)[steps] if given.grows else given.factors(1)
    variance, bent_variance = (each / (factors[0] or np.inf) for each in (noise, bent_noise))
    smoothness = (bent_slopes + factors * bent_variance) / (slopes + factors * variance)
    # A run that starts at the optimum, or without noise, has met nothing there.
    smoothness = np.where(smoothness > 0, smoothness, given.smoothness)
    convexity = np.where((slopes > 0) & (gaps > 0), slopes / (2 * gaps), given.strong_convexity)
    return dict(zip(_NAMES, (variance, smoothness, convexity), strict=True))


def _recursion(given: Given, steps: np.ndarray, constants: dict[str, np.ndarray]) -> float:
    """The master recursion at the last of `steps`, with constants that are known at each."""

    def rule(stretch: Stretch) -> tuple[np.ndarray, np.ndarray]:
        at, step_sizes, factors = stretch
        variance, smoothness, convexity = (
            np.exp(np.interp(np.log1p(at), np.log1p(steps), np.log(constants[name] + 1e-300)))
            for name in _NAMES
        )
        rates = 1 - convexity * step_sizes * (2 - smoothness * step_sizes)
        return rates, smoothness * step_sizes**2 / 2 * factors * variance

    return float(given.unroll(given.start.gap, rule, by_step=True)(steps[-1:])[0])


def slack(
    study: Study, *, claim: MethodLike | None = None, constants: ConstantsLike = None
) -> Slack:
    """Say why `bounds.master_recursion` ends so far above a study's mean gap.

    The seeds run again, and M, L and γ are replaced, one after another, by what they met.

    Args:
        claim, constants: as for `check`.

    Returns:
        A table of measurements, whose `.factors` multiply to bound/measured. It is for the last
        recorded step, or the last at which the gap is above rounding.

    Examples:
        >>> problem = sj.Logistic([[1.0], [2.0], [-1.0]], [1, 0, 0], l2=0.1)
        >>> study = sj.monte_carlo(problem, sj.SGD(0.1), key=jax.random.key(0), steps=300)
        >>> list(sj.slack(study).factors)
        ['variance_bound', 'smoothness', 'strong_convexity', 'rest']
    """
    if is_traced(study):
        raise TypeError("study is traced; call slack outside jit, vmap and grad.")
    subject = Subject(study, claim, constants)
    given = subject.given
    bound = master_recursion.prove(given)
    require(not np.any(study.diverged), "some seeds diverged, so there is no mean to explain")
    sampler, steps = given.sampler, recorded_steps(int(study.steps[-1]), None)
    size = 1 if sampler is None else int(sampler.sizes(1, given.problem.num_examples)[0])
    metric = _Met(given.problem, sampler, max(_EXAMPLES // size, _BATCHES))
    again = replay(study, ["gap", {"met": metric}], at=steps)
    gaps = again.mean("gap")
    is_blurred = Subject(again, claim, constants).ceiling("gap", gaps).below_resolution
    kept = np.flatnonzero(np.cumsum(is_blurred) == 0)
    require(len(kept) > 1, "the run takes no step at which its gap is above rounding")
    steps, gaps = steps[kept], gaps[kept]
    known = (given.start.known.variance_bound, given.smoothness, given.strong_convexity)
    stated = dict(zip(_NAMES, known, strict=True))
    with np.errstate(all="ignore"):
        met = _as_met(given, steps, gaps, np.mean(again["met"], axis=0)[kept])
        used = {name: np.full(len(steps), stated[name] or 0.0) for name in _NAMES}
        values = [bound(steps[-1])]
        for name in _NAMES:
            used[name] = met[name]
            values.append(_recursion(given, steps, used))
        falls = np.array(values) / np.append(values[1:], gaps[-1])
    by_name = dict(zip((*_NAMES, "rest"), falls.tolist(), strict=True))
    return Slack(int(steps[-1]), values[0], float(gaps[-1]), by_name, stated, steps, met)
