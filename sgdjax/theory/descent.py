"""The two descent lemmas, which bound the expected objective one step ahead."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from ..base import trees
from ..base.precision import float64_on_host, in_float64
from ..base.settings import count, number
from ..base.trees import PyTree
from ..core.loop import checked_method
from ..problems.base import Problem
from ..problems.host import on_host
from ..problems.linear import Linear
from ..sampling import Examples
from .dynamics import require
from .given import Given
from .start import Start

_WORKING_FLOATS = 2**22


def gradient_variance(problem: Problem, x: PyTree, rows: jax.Array, key: jax.Array) -> jax.Array:
    """The mean over `rows` of |∇f_j(x) - ∇f(x)|²."""
    mean = ravel_pytree(problem.loss_gradient_on(x, None))[0]

    def deviation(row: jax.Array) -> jax.Array:
        own = problem.loss_gradient_on(x, Examples(row[None], 1, jax.random.fold_in(key, row)))
        return jnp.sum((ravel_pytree(own)[0] - mean) ** 2)

    together = min(max(_WORKING_FLOATS // len(mean), 1), len(rows))
    return jnp.mean(jax.lax.map(deviation, rows, batch_size=together))


def _gradient_and_variance(start: Start, with_variance: bool) -> tuple[np.ndarray, float]:
    if isinstance(start.problem, Linear):
        host, x = on_host(start.problem), start.x.reshape(start.problem.shape)
        return host.gradient(x).ravel(), host.variance(x)
    with float64_on_host():
        problem, key = jax.device_put(in_float64(start.problem)), jax.random.key(0)
        x, context = problem.begin(in_float64(start.x0), key)
        problem, rows = problem.for_run(context), jnp.arange(problem.num_examples)
        variance = gradient_variance(problem, x, rows, key) if with_variance else 0
        return trees.flat_on_host(problem.gradient(x)), float(variance)


def any_descent(
    problem: Problem, x: PyTree, *, mean_move: PyTree, move_norm_sq: float, constants: Any = None
) -> float:
    """E f(x + D) ≤ f(x) + ∇f(x)·E D + (L/2)·E|D|², for any random move D, biased or not.

    `mean_move` is E D and `move_norm_sq` is E|D|². It needs only a smooth f.
    """
    require(not problem.has_l1, "the problem has an l1 penalty")
    start, move = Start(problem, x, constants), trees.flat_on_host(mean_move)
    smoothness, gradient = start.constant("smoothness"), _gradient_and_variance(start, False)[0]
    if move.shape != gradient.shape:
        raise ValueError(
            f"mean_move has {move.size} entries, but x has {gradient.size}; give it x's shape."
        )
    second_order = smoothness / 2 * number("move_norm_sq", move_norm_sq)
    return float(start.value + gradient @ move + second_order)


def descent(
    problem: Problem, method: Any, x: PyTree, *, step: int = 0, constants: Any = None
) -> float:
    """E f(next x) ≤ f(x) - α(1 - Lα/2)·|∇f(x)|² + (Lα²/2)·c·V(x), for plain SGD at that step.

    V(x) is computed from every example, so no variance bound is needed.
    """
    step = count("step", step, 0)
    given = Given(Start(problem, x, constants), checked_method(problem, method), step + 1)
    given.require_sgd()
    given.require_last_iterate()
    smoothness, step_size = given.smoothness, given.step_size_at(step)
    gradient, variance = _gradient_and_variance(given.start, True)
    progress = step_size * (1 - smoothness * step_size / 2) * (gradient @ gradient)
    noise = smoothness * step_size**2 / 2 * given.factors(step + 1, step)[0] * variance
    return float(given.start.value - progress + noise)
