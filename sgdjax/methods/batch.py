"""Methods that use every example at every step."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from ..base import trees
from ..base.settings import Setting, at_step, describe, number_or_schedule
from ..base.trees import PyTree
from ..problems.base import Problem
from ..sampling import Batch
from .base import Method, refuse_l1
from .matrix_gain import checked_width
from .recursion import Recursion

# Hessian columns are computed this many at a time; each needs a float for every example.
_COLUMNS = 32


class GD(Method):
    """X ← X - α_k·∇f(X), then a proximal step for l1. A step costs one pass over the data.

    Source: Cauchy (1847).

    Args:
        step_size: a number, or a function of the step k = 0, 1, ... such as an optax schedule.

    Examples:
        >>> result = sj.run(problem, sj.GD(0.3), key=key, steps=200)
        >>> print(result["gap"][-1] < 0.01)
        True
    """

    step_size: Setting
    sampler: ClassVar[None] = None  # type: ignore[misc]

    def __init__(self, step_size: Setting):
        self.step_size = number_or_schedule("step_size", step_size)

    def __repr__(self) -> str:
        return f"GD({describe(self.step_size)})"

    def recursion(self, problem: Problem) -> Recursion:
        return Recursion(self.step_size)

    def init(self, problem: Problem, x: PyTree) -> None:
        return None

    def update(self, problem: Problem, x: PyTree, memory: Any, batch: Batch) -> tuple[PyTree, None]:
        step_size = at_step(self.step_size, batch.step)
        return problem.prox(trees.add_scaled(x, -step_size, problem.gradient(x)), step_size), None


class Newton(Method):
    """Bottou's 2GD: X ← X - α_k·∇²f(X)⁻¹∇f(X), which solves a quadratic in one step.

    A step costs one pass for the gradient, which is what `gradient_count` counts, and m·d² + d³
    for the Hessian. Flat directions are left alone. There is no line search.

    Source: Bottou (2010).

    Args:
        step_size: a number or a schedule. Far from the optimum it may need to be below 1.

    Examples:
        >>> result = sj.run(problem, sj.Newton(), key=key, steps=10)
        >>> print(result["gap"][-1] < 1e-8)
        True
    """

    step_size: Setting
    sampler: ClassVar[None] = None  # type: ignore[misc]

    def __init__(self, step_size: Setting = 1.0):
        self.step_size = number_or_schedule("step_size", step_size)

    def __repr__(self) -> str:
        return f"Newton({describe(self.step_size)})"

    def validate(self, problem: Problem) -> None:
        refuse_l1(self, problem)
        if not problem.is_smooth:
            raise ValueError(f"{problem!r} has no Hessian for Newton; use SGD or a smooth loss.")

    def init(self, problem: Problem, x: PyTree) -> None:
        checked_width("Newton", x)

    def update(self, problem: Problem, x: PyTree, memory: Any, batch: Batch) -> tuple[PyTree, None]:
        flat, unravel = ravel_pytree(x)
        gradient, times_hessian = jax.linearize(
            lambda point: ravel_pytree(problem.gradient(unravel(point)))[0], flat
        )
        hessian = jax.lax.map(
            times_hessian, jnp.eye(len(flat), dtype=flat.dtype), batch_size=_COLUMNS
        )
        # Scaling to a unit diagonal stops a feature's units from making its direction look flat.
        diagonal = jnp.abs(jnp.diag(hessian))
        scales = jax.lax.rsqrt(jnp.where(diagonal > 0, diagonal, 1))
        flat_below = 4 * jnp.finfo(flat.dtype).eps * len(flat) ** 0.5
        inverse = jnp.linalg.pinv(hessian * jnp.outer(scales, scales), flat_below, hermitian=True)
        direction = unravel(scales * jnp.dot(inverse, scales * gradient, precision="highest"))
        return trees.add_scaled(x, -at_step(self.step_size, batch.step), direction), None
