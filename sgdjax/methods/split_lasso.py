"""The two update rules of Bottou's Table 1 that are not plain SGD on a loss."""

from typing import Any

import jax
import jax.numpy as jnp

from ..base import trees
from ..base.settings import at_step
from ..base.trees import PyTree
from ..problems.base import Problem
from ..problems.kmeans import KMeans
from ..sampling import Batch, Sampler
from .base import Method, SteppedMethod, as_sampler


class SplitLasso(SteppedMethod):
    """The paper's lasso: x = u - v, with u ← [u - α(l1 + G)]₊ and v ← [v - α(l1 - G)]₊.

    Its iterates are only nearly sparse; `SGD` on the same problem takes proximal steps.
    """

    def init(self, problem: Problem, x: PyTree) -> tuple[PyTree, PyTree]:
        positive = jax.tree.map(jax.nn.relu, x)
        return positive, trees.subtract(positive, x)

    def update(self, problem: Problem, x: PyTree, halves: Any, batch: Batch) -> tuple[PyTree, Any]:
        step_size, gradient = at_step(self.step_size, batch.step), problem.batch_gradient(x, batch)
        is_penalised = problem.penalised(jax.tree.map(jnp.ones_like, x))

        def moved(half: PyTree, sign: int) -> PyTree:
            def leaf_moved(leaf: jax.Array, slope: jax.Array, penalised: jax.Array) -> jax.Array:
                split = jax.nn.relu(leaf - step_size * (problem.l1 + sign * slope))
                # An intercept takes a plain gradient step, half in u and half in v.
                plain = leaf - sign * step_size * slope / 2
                return jnp.where(penalised > 0, split, plain).astype(leaf.dtype)

            return jax.tree.map(leaf_moved, half, gradient, is_penalised)

        positive, negative = moved(halves[0], 1), moved(halves[1], -1)
        return trees.subtract(positive, negative), (positive, negative)


class OnlineKMeans(Method):
    """MacQueen's rule for `KMeans`: the nearest centre k moves by (a - x_k)/n_k towards a row.

    n_k counts the rows that centre k has won, so there is no gain to tune and a centre's first
    row replaces its start. A batch is assigned all at once.
    """

    sampler: Sampler

    def __init__(self, *, sampler: Sampler | None = None):
        self.sampler = as_sampler(sampler)

    def __repr__(self) -> str:
        return f"OnlineKMeans(sampler={self.sampler!r})"

    def validate(self, problem: Problem) -> None:
        super().validate(problem)
        if not isinstance(problem, KMeans) or self.sampler.grows:
            raise ValueError(
                f"OnlineKMeans got {problem!r} and {self.sampler!r}; it needs a "
                "KMeans(features, clusters) problem and a fixed batch size."
            )

    def init(self, problem: Problem, x: jax.Array) -> jax.Array:
        return jnp.zeros(len(x), jnp.uint32)

    def update(self, problem: Any, x: jax.Array, counts: Any, batch: Batch) -> tuple[Any, Any]:
        points = problem.points[batch.rows]
        wins = problem.nearest(x, points)[:, None] == jnp.arange(len(x))
        counts = counts + wins.sum(axis=0, dtype=counts.dtype)
        pull = jnp.sum(wins[:, :, None] * (points[:, None] - x), axis=0)
        return x + pull / jnp.maximum(counts, 1)[:, None].astype(x.dtype), counts
