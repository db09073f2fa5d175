"""Averaging and the matrix gain as optax transformations, for your own chain and loop."""

from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from numpy.typing import ArrayLike

from .base import trees
from .base.settings import Setting
from .base.trees import PyTree
from .methods.averaged import AverageState, Weighting
from .methods.matrix_gain import apply_matrix, as_matrix

if TYPE_CHECKING:
    import optax

__all__ = ["average_iterates", "averaged_params", "scale_by_matrix"]


class _Tracked(NamedTuple):
    step: jax.Array
    average: PyTree
    state: AverageState


def average_iterates(
    start: int = 0, *, power: float = 0, decay: float | None = None, weights: Setting | None = None
) -> "optax.GradientTransformation":
    """Tracks what `Averaged` would report and passes updates on. Put it last in the chain."""
    import optax

    weighting = Weighting(start, power, decay, weights)

    def init(params: PyTree) -> _Tracked:
        return _Tracked(jnp.zeros((), jnp.int32), params, weighting.init(params))

    def update(
        updates: PyTree, tracked: Any, params: PyTree | None = None
    ) -> tuple[PyTree, _Tracked]:
        if params is None:
            raise ValueError("params=None, but averaging needs them: update(grads, state, params).")
        moved = trees.add_scaled(params, 1, updates)
        average, state = weighting.update(tracked.average, tracked.state, moved, tracked.step)
        return updates, _Tracked(optax.safe_increment(tracked.step), average, state)

    return optax.GradientTransformation(init, update)


def averaged_params(state: Any) -> PyTree:
    """The average inside the state of an optimiser that contains `average_iterates`."""
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, _Tracked))
    found = [node.average for node in nodes if isinstance(node, _Tracked)]
    if len(found) != 1:
        raise ValueError(f"state holds {len(found)} averages; chain one average_iterates().")
    return found[0]


def scale_by_matrix(matrix: ArrayLike) -> "optax.GradientTransformation":
    """Multiplies the flattened updates by `matrix`, or by a vector as its diagonal."""
    import optax

    matrix = as_matrix("matrix", matrix)
    return optax.stateless(lambda updates, _: apply_matrix(matrix, updates))
