"""Stochastic gradient descent."""

import dataclasses
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from ..base import trees
from ..base.settings import Setting, at_step, describe, is_zero, number_or_schedule
from ..base.trees import Array, PyTree
from ..problems.base import Problem
from ..sampling import Batch, Sampler
from .base import Method, as_sampler, refuse_l1
from .matrix_gain import apply_matrix, as_matrix
from .recursion import Recursion

# Shrinking x by less than this many rounding errors would be mostly rounded away.
SMALLEST_SHRINK = 64


def settle_shrink(xp: ModuleType, owed: Any, dtype: np.dtype) -> tuple[Any, Any]:
    """Split the ridge shrinkage owed so far into a part to apply now and a part to carry."""
    smallest = SMALLEST_SHRINK * float(jnp.finfo(dtype).eps)
    paid = xp.where((owed < smallest) & (owed > -smallest), 0.0, owed)
    return paid, owed - paid


class _Memory(NamedTuple):
    owed_shrink: jax.Array
    last_move: PyTree | None


class SGD(Method):
    """X ← X - α_k·P·G + β_k·(X - previous X), with G the batch's mean gradient.

    With an l1 penalty a proximal step follows, which gives exact zeros. A step costs one
    gradient for each example in the batch; momentum stores one more copy of x.

    Args:
        step_size: α, a number or any schedule k -> α_k, such as one from optax.
        sampler: which examples each step sees; `WithReplacement(1)` by default.
        momentum: the heavy-ball β, a number or a schedule.
        preconditioner: a fixed matrix P over the flattened x, or a vector as its diagonal.
    """

    step_size: Setting
    sampler: Sampler
    momentum: Setting | None
    preconditioner: Array | None

    def __init__(
        self,
        step_size: Setting,
        *,
        sampler: Sampler | None = None,
        momentum: Setting = 0,
        preconditioner: ArrayLike | None = None,
    ):
        self.step_size = number_or_schedule("step_size", step_size)
        self.sampler = as_sampler(sampler)
        momentum = number_or_schedule("momentum", momentum, below=1)
        self.momentum = None if is_zero(momentum) else momentum
        is_plain = preconditioner is None
        self.preconditioner = None if is_plain else as_matrix("preconditioner", preconditioner)

    def __repr__(self) -> str:
        extras = "" if self.momentum is None else f", momentum={describe(self.momentum)}"
        extras += "" if self.preconditioner is None else ", preconditioner=..."
        return f"SGD({describe(self.step_size)}, sampler={self.sampler!r}{extras})"

    def validate(self, problem: Problem) -> None:
        super().validate(problem)
        if self.preconditioner is not None:
            refuse_l1(self, problem)

    def recursion(self, problem: Problem) -> Recursion:
        # Every field is listed, so that a new one is refused wherever it is not known.
        names = [field.name for field in dataclasses.fields(self) if field.name != "sampler"]  # type: ignore[arg-type]
        return Recursion(**{name: getattr(self, name) for name in names})

    def init(self, problem: Problem, x: PyTree) -> _Memory:
        last_move = None if self.momentum is None else trees.zeros_like(x)
        return _Memory(jnp.zeros((), jnp.result_type(jnp.float32, *jax.tree.leaves(x))), last_move)

    def update(
        self, problem: Problem, x: PyTree, memory: _Memory, batch: Batch
    ) -> tuple[PyTree, _Memory]:
        owed, step_size = memory.owed_shrink, at_step(self.step_size, batch.step)
        if self.preconditioner is None:
            owed += (step_size * problem.l2).astype(owed.dtype)
            shrink, owed = settle_shrink(jnp, owed, owed.dtype)
            move = trees.scale(-step_size, problem.batch_loss_gradient(x, batch))
            move = trees.add_scaled(move, -shrink, problem.penalised(x))
        else:
            gradient = problem.batch_gradient(x, batch)
            move = trees.scale(-step_size, apply_matrix(self.preconditioner, gradient))
        if self.momentum is None:
            return problem.prox(trees.add_scaled(x, 1, move), step_size), _Memory(owed, None)
        move = trees.add_scaled(move, at_step(self.momentum, batch.step), memory.last_move)
        moved = problem.prox(trees.add_scaled(x, 1, move), step_size)
        return moved, _Memory(owed, trees.subtract(moved, x) if problem.has_l1 else move)
