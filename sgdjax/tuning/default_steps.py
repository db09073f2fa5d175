"""Choosing the first step size on a subsample, as Bottou does."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..base import hashing
from ..base.settings import count, number
from ..base.trees import PyTree, Sealed
from ..core.loop import State, checked_method, checked_start, initial_state, step_on_rows
from ..methods.sgd import SGD
from ..problems.base import Problem, require_problem
from ..sampling import Batch, Reshuffle


@jax.jit(static_argnames=("make_method", "examples", "size"))
def _trial_scores(
    problem: Problem,
    start: Sealed,
    key_bits: Any,
    gains: Any,
    make_method: Any,
    examples: int,
    size: int,
) -> jax.Array:
    rows = Reshuffle(examples).draw(hashing.as_key(key_bits), jnp.int32(0), problem.num_examples)

    def trial(gain: jax.Array) -> jax.Array:
        method = checked_method(problem, make_method(gain))

        def advance(state: State, batch: jax.Array) -> tuple[State, None]:
            return step_on_rows(problem, method, state, batch), None

        first = initial_state(problem, method, start, key_bits)
        last = jax.lax.scan(advance, first, rows.reshape(-1, size))[0]
        own, batch = problem.for_run(last.context).for_step(Batch(last.step, key_bits, rows))
        return own.batch_value(last.parameters, batch)

    return jax.vmap(trial)(gains)


def first_gain(
    problem: Problem,
    x0: PyTree | None = None,
    *,
    key: jax.Array,
    make_method: Callable[[Any], Any] = SGD,
    candidates: Any = None,
    examples: int = 1000,
) -> float:
    """A first step size for `schedules.bottou`: half of the best one on a subsample.

    All candidates make one pass at a constant step over the same random `examples`, in a single
    vectorised run, and are scored by the objective on those examples.

    Args:
        make_method: builds the method from a step size, and so sets the batch size.
        candidates: by default the powers of two from 2⁻⁴⁰ to 2¹⁶. Those with step·l2 >= 1 are
            left out.
    """
    require_problem(problem)
    if not callable(make_method):
        raise TypeError(
            f"make_method={make_method!r} is not a function of the step size; pass a class such "
            "as SGD, or lambda step_size: SGD(step_size, ...)."
        )
    gains = 2.0 ** np.arange(-40, 17) if candidates is None else np.ravel(candidates)
    gains = np.sort([number("candidates", gain, positive=True) for gain in gains])
    gains = gains[gains * problem.l2 < 1]
    if not len(gains):
        raise ValueError(f"candidates has no step below 1/l2 for l2={problem.l2}; add some.")
    sampler = checked_method(problem, make_method(gains[0])).sampler
    if sampler is None or sampler.grows:
        raise ValueError("make_method must build a stochastic method with a fixed batch size.")
    size = sampler.batch_size
    # Large batches get at least a few steps to show whether they are stable.
    examples = max(min(count("examples", examples), problem.num_examples) // size, 16) * size
    arguments = (problem, checked_start(x0), hashing.bits_of_key(key), gains)
    scores = np.asarray(_trial_scores(*arguments, make_method, examples, size))
    if not np.isfinite(scores).any():
        raise ValueError(
            f"every candidate diverged, down to {gains[0]:g}; standardise the features or "
            "pass smaller candidates."
        )
    return float(gains[np.argmin(np.where(np.isfinite(scores), scores, np.inf))] / 2)
