"""The audit's look at single steps: the real move beside the claimed one, on the same rows."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from ...base import hashing, trees
from ...base.precision import is_tracing
from ...base.settings import at_step
from ...base.trees import PyTree, Sealed
from ...core.loop import State, initial_state, step_on_rows
from ...methods.base import Method, declared_recursion
from ...methods.matrix_gain import apply_matrix
from ...methods.projection import projected
from ...problems.base import Problem
from ...sampling import Batch, draw_rows
from ..lockstep import deferred_shrink

AUDITED_OPTIONS = ("momentum", "nesterov", "preconditioner", "projection")
_PATHS = 2
_MOST_ENUMERATED = 8192
_MOST_SAMPLED = 512
_WORKING_FLOATS = 2**24
_DESCENT_WORK = 2**26


class Moves(NamedTuple):
    """Summaries of the moves from one state. Lengths are Euclidean, and means are over draws."""

    step: Any
    claimed_mean: Any
    claimed_spread: Any
    real_spread: Any
    mean_error: Any
    # The real mean move along the claimed one, as a multiple of it.
    scale: Any
    # Cosines of the mean error with the claimed mean, the penalised x and the previous move.
    along_claim: Any
    along_x: Any
    along_previous: Any
    rounding: Any
    differing_share: Any
    # Paired t statistics for the mean and the variance, from draws that did not choose the test.
    mean_score: Any
    variance_score: Any
    rise: Any
    allowed_rise: Any


def draw_count(problem: Problem, sampler: Any, size: int) -> tuple[int, bool]:
    """How many moves to take from each state, and whether those are all the possible ones."""
    length, fitting = problem.num_examples, _WORKING_FLOATS // size
    is_uniform = problem.has_rows and sampler.row_weights(length) is None
    if is_uniform and sampler.batch_size == 1 and length <= min(_MOST_ENUMERATED, fitting):
        return length, True
    return int(np.clip(fitting, 32, _MOST_SAMPLED)), False


def _flat(tree: PyTree) -> jax.Array:
    return ravel_pytree(tree)[0]


def _cosine(one: jax.Array, other: jax.Array) -> jax.Array:
    lengths = jnp.linalg.norm(one) * jnp.linalg.norm(other)
    return jnp.where(lengths > 0, jnp.sum(one * other) / lengths, 0)


def _score(values: jax.Array) -> jax.Array:
    values = values / jnp.max(jnp.abs(values))
    return jnp.mean(values) * len(values) ** 0.5 / jnp.std(values, ddof=1)


def _claimed_step(
    problem: Problem, claim: Method, x: PyTree, previous: PyTree, batch: Batch
) -> tuple[jax.Array, PyTree]:
    """The move by the update equation, so that the claim's own code is audited too.

    `previous` is what momentum measures from. The second result is its next value.
    """
    recursion = declared_recursion(problem, claim)
    options, step_size = recursion.options, at_step(recursion.step_size, batch.step)
    if batch.rows is not None:
        batch = dataclasses.replace(batch, sampler=claim.sampler)
    problem, batch = problem.for_step(batch)
    gradient = problem.batch_gradient(x, batch)
    if "preconditioner" in options:
        gradient = apply_matrix(options["preconditioner"], gradient)
    moved = trees.add_scaled(x, -step_size, gradient)
    latest = moved if "nesterov" in options else x
    if "momentum" in options:
        momentum = at_step(options["momentum"], batch.step)
        moved = trees.add_scaled(moved, momentum, trees.subtract(latest, previous))
    moved = projected(options.get("projection"), problem.prox(moved, step_size))
    return _flat(moved) - _flat(x), latest


def _descent(
    problem: Problem, x: PyTree, real: Any, claimed: Any, smoothness: Any, rounding: Any
) -> Any:
    """The mean rise of f, and the mean of the quadratic that bounds it along the claimed moves."""
    flat, unravel = ravel_pytree(x)
    taken = max(_DESCENT_WORK // (problem.num_examples * len(flat)), 16)
    real, claimed, gradient = real[:taken], claimed[:taken], _flat(problem.gradient(x))
    together = int(np.clip(_WORKING_FLOATS // problem.floats_per_pass, 1, len(real)))
    rises = jax.lax.map(
        lambda move: problem.excess(unravel(flat + move), x), real, batch_size=together
    )
    lengths_sq = jnp.sum(claimed**2, axis=1)
    allowed = jnp.mean(jnp.sum(claimed * gradient[None], axis=1) + smoothness / 2 * lengths_sq)
    slope = jnp.linalg.norm(gradient) + smoothness * (jnp.sqrt(lengths_sq.mean()) + rounding)
    slack = rounding * slope + 64 * jnp.finfo(flat.dtype).eps * jnp.abs(problem.value(x))
    return jnp.mean(rises), allowed + slack


def _over_draws(
    problem: Problem, sampler: Any, state: State, move: Callable[[State, Any], jax.Array]
) -> jax.Array:
    """`move` from this state for each draw of rows. The draws depend on the state's key alone."""
    size, length = len(_flat(state.parameters)), problem.num_examples
    draws, is_complete = draw_count(problem, sampler, size)
    key = jax.random.fold_in(hashing.as_key(state.key_bits), state.step)
    is_random = not is_complete or problem.needs_key

    def one(draw: jax.Array) -> jax.Array:
        key_bits = (
            hashing.bits_of_key(jax.random.fold_in(key, draw)) if is_random else state.key_bits
        )
        rows = draw[None] if is_complete else draw_rows(sampler, key_bits, state.step, length)
        return move(
            State(state.step, key_bits, state.parameters, state.memory, state.context), rows
        )

    floats = (16 if sampler.grows else sampler.batch_size) * problem.floats_per_example + 4 * size
    together = int(np.clip(_WORKING_FLOATS // floats, 1, draws))
    return jax.lax.map(one, jnp.arange(draws, dtype=jnp.int32), batch_size=together)


def _rounding(problem: Problem, claim: Method, state: State, move_length: jax.Array) -> jax.Array:
    """How far a true SGD's move can be from the claimed one."""
    eps = float(jnp.finfo(trees.coarsest_dtype(state.parameters)).eps)
    share = 8 * eps + deferred_shrink(problem, claim, state.step, eps)
    return share * jnp.linalg.norm(_flat(state.parameters)) + 256 * eps * move_length


class _Path(NamedTuple):
    state: State
    previous: PyTree
    has_departed: jax.Array


@jax.jit
def _visit(problem: Problem, method: Method, claim: Method, path: _Path, stop: Any) -> Any:
    """Follow the path to `stop`, or to just before its first step that is not the claimed one.

    From there, take the real step on every draw.
    """

    def goes_on(now: _Path) -> jax.Array:
        return (now.state.step < stop) & (now.has_departed == path.has_departed)

    def advance(now: _Path) -> _Path:
        state, sampler, length = now.state, method.sampler, problem.num_examples
        rows = draw_rows(sampler, state.key_bits, state.step, length)
        batch = Batch(state.step, state.key_bits, rows, sampler, length)
        inner, after = problem.for_run(state.context), step_on_rows(problem, method, state, rows)
        claimed, latest = _claimed_step(inner, claim, state.parameters, now.previous, batch)
        error = jnp.linalg.norm(_flat(after.parameters) - _flat(state.parameters) - claimed)
        departs = error > _rounding(problem, claim, state, jnp.linalg.norm(claimed))
        return jax.lax.cond(
            departs & ~now.has_departed,
            lambda: _Path(state, now.previous, departs),
            lambda: _Path(after, latest, now.has_departed),
        )

    def move(state: State, rows: Any) -> jax.Array:
        return _flat(step_on_rows(problem, method, state, rows).parameters) - _flat(
            state.parameters
        )

    reached = jax.lax.while_loop(goes_on, advance, path)
    return reached, _over_draws(problem, method.sampler, reached.state, move)


# Compiled apart from the method, so that auditing another optimiser costs little.
@jax.jit
def _compare(
    problem: Problem,
    sampler: Any,
    claim: Method,
    state: State,
    previous: PyTree,
    real: jax.Array,
    smoothness: Any,
) -> Moves:
    x, inner, draws = _flat(state.parameters), problem.for_run(state.context), len(real)

    def move(state: State, rows: Any) -> jax.Array:
        batch = Batch(state.step, state.key_bits, rows, sampler, problem.num_examples)
        return _claimed_step(inner, claim, state.parameters, previous, batch)[0]

    claimed = _over_draws(problem, sampler, state, move)
    eps = float(jnp.finfo(trees.coarsest_dtype(state.parameters)).eps)
    rounding = _rounding(problem, claim, state, jnp.sqrt(jnp.mean(jnp.sum(claimed**2, axis=1))))
    errors, mean = real - claimed, claimed.mean(axis=0)
    error, half = errors.mean(axis=0), draws // 2
    real_sq, claimed_sq = (
        jnp.sum((each - each.mean(0)[None]) ** 2, axis=1) for each in (real, claimed)
    )
    room = rounding + 256 * eps * jnp.linalg.norm(claimed, axis=1)
    descent = (0.0, 0.0)
    if smoothness is not None:
        descent = _descent(inner, state.parameters, real, claimed, smoothness, rounding)
    return Moves(
        state.step,
        jnp.linalg.norm(mean),
        jnp.sqrt(claimed_sq.mean()),
        jnp.sqrt(real_sq.mean()),
        jnp.linalg.norm(error),
        1 + jnp.sum(error * mean) / jnp.sum(mean**2),
        _cosine(error, mean),
        _cosine(error, _flat(inner.penalised(state.parameters))),
        _cosine(error, x - _flat(previous)),
        rounding,
        jnp.mean(jnp.linalg.norm(errors, axis=1) > room),
        _score(jnp.sum(errors[half:] * errors[: max(half, 1)].mean(axis=0)[None], axis=1)),
        _score(real_sq - claimed_sq),
        *descent,
    )


def compare_moves(
    problem: Problem,
    method: Method,
    claim: Method,
    start: Sealed,
    key: Any,
    at: Any,
    smoothness: Any,
) -> Moves:
    """`Moves` at each step of `at` (columns), on a few real paths (rows)."""

    def visit(path: _Path, stop: jax.Array) -> tuple[_Path, Moves]:
        path, real = _visit(problem, method, claim, path, stop)
        bare = dataclasses.replace(path.state, memory=None)
        return path, _compare(problem, method.sampler, claim, bare, path.previous, real, smoothness)

    def follow(index: Any) -> Moves:
        key_bits = hashing.bits_of_key(jax.random.fold_in(key, index))
        state = initial_state(problem, method, start, key_bits)
        carry, found = _Path(state, state.parameters, jnp.zeros((), bool)), []
        if is_tracing():
            return jax.lax.scan(visit, carry, at)[1]
        for stop in at:
            carry, moves = visit(carry, stop)
            found.append(moves)
        return Moves(*np.array(found, np.float64).T)

    if is_tracing():
        return jax.lax.map(follow, jnp.arange(_PATHS))
    return Moves(*np.stack([follow(path) for path in range(_PATHS)], axis=1))
