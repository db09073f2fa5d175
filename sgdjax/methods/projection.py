"""Keeping the iterate inside a set."""

from collections.abc import Callable

import jax

from ..base import trees
from ..base.precision import usual_promotion
from ..base.trees import PyTree

Projection = Callable[[PyTree], PyTree]


def checked_projection(projection: Projection | None) -> Projection | None:
    if projection is not None and not callable(projection):
        raise TypeError(
            f"projection={projection!r} is not a function of x; pass one such as "
            "optax.projections.projection_l2_ball."
        )
    return projection


def describe_projection(projection: Projection | None) -> str:
    name = getattr(projection, "__name__", "...")
    return "" if projection is None else f", projection={name}"


def projected(projection: Projection | None, x: PyTree) -> PyTree:
    if projection is None:
        return x
    with usual_promotion():
        inside = projection(x)
    found, wanted = ([leaf.shape for leaf in jax.tree.leaves(each)] for each in (inside, x))
    if found != wanted:
        raise ValueError(f"projection returned shapes {found}; it must keep those of x, {wanted}.")
    return trees.cast_like(inside, x)
