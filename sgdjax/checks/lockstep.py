"""Two methods stepping from the same points on the same rows, to see where they part."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..base import hashing, trees
from ..base.settings import at_step
from ..base.trees import PyTree, Sealed
from ..core.loop import State, checked_start, initial_state, step_on_rows
from ..methods.base import Method, known_recursion
from ..methods.optax_method import Optax
from ..methods.sgd import SMALLEST_SHRINK
from ..problems.base import Problem
from ..sampling import draw_rows

_PATHS = 2
# An array is left out once rounding has made this share of one of its moves.
_NOISE = 0.02
_CONVENTION_STEPS = 1000


class Trail(NamedTuple):
    """For each path and step, the method's move beside the claim's."""

    claimed: Any
    error: Any
    rounding: Any
    # The error along the claimed move, as a multiple of it.
    along: Any
    # How many arrays of x are left out, because the claim moves them by rounding alone.
    left_out: Any


def _entries(state: State) -> list[jax.Array]:
    return [leaf.ravel().astype(float) for leaf in jax.tree.leaves(state.parameters)]


def _nudged(state: State, eps: float) -> State:
    key = hashing.derived_key(state.key_bits, state.step, hashing.PROBE)

    def nudge(leaf: jax.Array) -> jax.Array:
        return leaf * (1 + 2 * eps * jax.random.rademacher(key, leaf.shape, leaf.dtype))

    return dataclasses.replace(state, parameters=jax.tree.map(nudge, state.parameters))


def deferred_shrink(problem: Problem, method: Method, step: jax.Array, eps: float) -> jax.Array:
    """SGD saves up a ridge shrinkage that rounding would swallow: this share of x, at most."""
    recursion = known_recursion(problem, method)
    shrink = 0.0 if recursion is None else at_step(recursion.step_size, step).astype(float)
    shrink, smallest = shrink * jnp.asarray(problem.l2, float), SMALLEST_SHRINK * eps
    return jnp.where((shrink > 0) & (shrink < smallest), 2 * smallest, 0)


@jax.jit(static_argnames="steps")
def follow(
    problem: Problem, method: Method, claim: Method, start: Sealed, key: jax.Array, steps: int
) -> Trail:
    """The claim keeps its own memory, but is put on the method's x, so that no error builds up.

    A twin of the claim, off by a last digit, shows what rounding does to its rule. Adam, for one,
    takes full steps on the rounding in a gradient that should be zero, such as that of a bias
    before BatchNorm.
    """

    def advance(carry: tuple[State, State, State, jax.Array], _: None) -> tuple[Any, Trail]:
        own, theirs, twin, is_noise = carry
        rows = draw_rows(method.sampler, own.key_bits, own.step, problem.num_examples)
        eps = float(jnp.finfo(trees.coarsest_dtype(own.parameters)).eps)
        theirs, twin = (
            step_on_rows(problem, claim, dataclasses.replace(at, memory=each.memory), rows)
            for each, at in ((theirs, own), (twin, _nudged(own, eps)))
        )
        after, ends = step_on_rows(problem, method, own, rows), _entries(theirs)
        moves, errors, blurs = (
            [*map(jnp.subtract, _entries(each), ends)] for each in (own, after, twin)
        )
        sizes, lengths, error_sizes, blur_sizes = (
            jnp.array([*map(jnp.linalg.norm, each)]) for each in (ends, moves, errors, blurs)
        )
        is_noise |= (blur_sizes > _NOISE * lengths + 8 * eps * sizes) & (len(ends) > 1)
        size, length, error, blur = (
            jnp.linalg.norm(jnp.where(is_noise, 0, each))
            for each in (sizes, lengths, error_sizes, blur_sizes)
        )
        products = jnp.array([*map(jnp.vdot, errors, moves)])
        along = -jnp.sum(jnp.where(is_noise, 0, products)) / length**2
        deferred = sum(deferred_shrink(problem, each, own.step, eps) for each in (method, claim))
        rounding = eps**0.5 * length + (8 * eps + deferred) * size + 8 * blur
        return (after, theirs, twin, is_noise), Trail(
            length, error, rounding, along, is_noise.sum()
        )

    def path(index: jax.Array) -> Trail:
        key_bits = hashing.bits_of_key(jax.random.fold_in(key, index))
        own, theirs = (initial_state(problem, each, start, key_bits) for each in (method, claim))
        first = (own, theirs, theirs, jnp.zeros(len(_entries(own)), bool))
        return jax.lax.scan(advance, first, length=max(steps, 1))[1]

    return jax.lax.map(path, jnp.arange(_PATHS))


def trail_findings(found: Trail) -> list[str]:
    trail = Trail(*(np.asarray(each, np.float64).T for each in found))
    is_usable = np.isfinite(trail.rounding)
    departs = is_usable & ~(trail.error <= trail.rounding)
    if not departs.any():
        is_resolved = (trail.rounding < 0.05 * trail.claimed) | (
            trail.rounding + trail.left_out == 0
        )
        blurred = (
            "The claimed steps are too short, or too long, for this precision to show; use x64."
        )
        return [] if is_resolved.any() else [blurred]
    steps, seen = np.nonzero(departs)[0], Trail(*(each[departs] for each in trail))
    with np.errstate(all="ignore"):
        is_parallel = np.abs(seen.along) * seen.claimed > 0.99 * seen.error

    def told(at: int) -> str:
        if not np.isfinite(seen.error[at]):
            what = "the step is not finite where the claimed one is"
        elif seen.claimed[at] == 0:
            what = "the method moves where the claim does not"
        elif is_parallel[at]:
            digits = 5 if abs(seen.along[at]) < 0.05 else 3
            what = f"the step is {1 + seen.along[at]:.{digits}g} times the claimed one"
        else:
            share = 100 * seen.error[at] / seen.claimed[at]
            what = f"the step is off by {share:.3g}% of the claimed one"
        return f"At step {steps[at]:,}, {what}."

    findings = list(dict.fromkeys([told(0), told(-1)]))
    if is_parallel.mean() > 0.9 and steps[-1] > steps[0]:
        low, high = np.quantile(1 + seen.along[is_parallel], [0.02, 0.98])
        cause = "stays the same, as with another step size"
        if high - low > 0.05 * max(abs(low - 1), abs(high - 1)):
            missing = "a bias correction is missing or " * bool(steps[0] == 0)
            cause = f"changes, as when {missing}the schedule differs"
        findings.append(f"The direction is right, and the length is off by a factor that {cause}.")
    return [" ".join(findings)]


def _in_optax_convention(problem: Problem, method: Method) -> Method | None:
    import optax

    recursion = known_recursion(problem, method)
    if recursion is None or method.sampler is None or not callable(recursion.step_size):
        return None
    options = recursion.options
    if set(options) - {"nesterov"} != {"momentum"} or callable(options["momentum"]):
        return None
    return Optax(optax.sgd, learning_rate=recursion.step_size, sampler=method.sampler, **options)


def convention_note(problem: Problem, method: Method, claim: Method, x0: PyTree, steps: int) -> str:
    """Says so if the two differ in nothing but how a schedule meets their momentum."""
    if method.sampler is None or repr(method.sampler) != repr(claim.sampler):
        return ""
    start, key, steps = checked_start(x0), jax.random.key(0), min(steps, _CONVENTION_STEPS)
    own, theirs = (_in_optax_convention(problem, each) for each in (method, claim))
    one, other = own or method, theirs or claim
    # If both are in this library's convention, or neither is, it cannot be the cause.
    if (own is None) == (theirs is None):
        return ""
    if trail_findings(follow(problem, one, other, start, key, steps)):
        return ""
    if not trail_findings(follow(problem, method, claim, start, key, steps)):
        return ""
    return (
        "The only difference is the momentum convention: SGD adds β times its last move, while "
        "optax.sgd multiplies its whole sum of gradients by the current step size. They agree "
        "for a fixed step, but not under a schedule; give the claim in the method's convention."
    )
