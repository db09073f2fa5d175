"""Two methods stepping from the same points on the same rows, to see where they part."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from ..base import hashing, trees
from ..base.trees import PyTree, Sealed
from ..core.loop import State, checked_start, initial_state, step_on_rows
from ..methods.base import Method
from ..methods.optax_method import Optax
from ..problems.base import Problem
from ..sampling import draw_rows

_PATHS = 2
_CONVENTION_STEPS = 1000


class Trail(NamedTuple):
    """For each path and step, the method's move beside the claim's."""

    claimed: Any
    error: Any
    rounding: Any
    # The error along the claimed move, as a multiple of it.
    along: Any


def _flat(tree: PyTree) -> jax.Array:
    return ravel_pytree(tree)[0]


@jax.jit(static_argnames="steps")
def follow(
    problem: Problem, method: Method, claim: Method, start: Sealed, key: jax.Array, steps: int
) -> Trail:
    """The claim keeps its own memory, but is put on the method's x, so that no error builds up."""

    def advance(states: tuple[State, State, State], _: None) -> tuple[Any, Trail]:
        own, theirs, twin = states
        rows = draw_rows(method.sampler, own.key_bits, own.step, problem.num_examples)
        x, unravel = ravel_pytree(own.parameters)
        eps = float(jnp.finfo(trees.coarsest_dtype(own.parameters)).eps)
        # A twin that is off by a last digit shows what rounding does to this rule. Adam, for
        # one, blows up the rounding in a gradient that should be zero.
        signs = jax.random.rademacher(
            hashing.derived_key(own.key_bits, own.step, hashing.PROBE), x.shape, x.dtype
        )
        nudged = unravel(x * (1 + 2 * eps * signs))
        theirs, twin = (
            step_on_rows(
                problem, claim, dataclasses.replace(own, parameters=at, memory=each.memory), rows
            )
            for each, at in ((theirs, own.parameters), (twin, nudged))
        )
        after = step_on_rows(problem, method, own, rows)
        claimed, error = (
            _flat(theirs.parameters) - x,
            _flat(after.parameters) - _flat(theirs.parameters),
        )
        length, blur = jnp.linalg.norm(claimed), _flat(twin.parameters) - _flat(theirs.parameters)
        rounding = eps**0.5 * length + 8 * (eps * jnp.linalg.norm(x) + jnp.linalg.norm(blur))
        along = jnp.sum(error * claimed) / length**2
        return (after, theirs, twin), Trail(length, jnp.linalg.norm(error), rounding, along)

    def path(index: jax.Array) -> Trail:
        key_bits = hashing.bits_of_key(jax.random.fold_in(key, index))
        own, theirs = (initial_state(problem, each, start, key_bits) for each in (method, claim))
        return jax.lax.scan(advance, (own, theirs, theirs), length=max(steps, 1))[1]

    return jax.lax.map(path, jnp.arange(_PATHS))


def trail_findings(found: Trail) -> list[str]:
    trail = Trail(*(np.asarray(each, np.float64).T for each in found))
    is_usable = np.isfinite(trail.rounding)
    departs = is_usable & ~(trail.error <= trail.rounding)
    if not departs.any():
        is_resolved = (trail.rounding < 0.05 * trail.claimed) | (trail.rounding == 0)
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

    recursion = method.recursion(problem)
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
