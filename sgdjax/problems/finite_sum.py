"""Any loss over any pytree of parameters."""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ..base.precision import Precise, is_precise, is_traced
from ..base.trees import PyTree, Sealed
from ..sampling import Examples
from .evaluation import variance_at
from .facts import Constants, ConstantsLike, NoOptimum
from .rows import require_finite
from .user_problem import UserProblem

# The whole objective is summed in blocks of this many examples, which bounds its memory.
_BLOCK = 1024


def _takes_key(loss: Callable[..., Any]) -> bool:
    parameters = inspect.signature(loss).parameters
    required = [each for each in parameters.values() if each.default is each.empty]
    positional = [each for each in required if each.kind <= each.POSITIONAL_OR_KEYWORD]
    return "key" in parameters or len(positional) == 3


def _call(loss: Callable[..., Any], x: PyTree, example: PyTree, key: jax.Array | None) -> Any:
    if key is None:
        return loss(x, example)
    if "key" in inspect.signature(loss).parameters:
        return loss(x, example, key=key)
    try:
        return loss(x, example, key)
    except (TypeError, ValueError) as error:
        error.add_note(
            "loss has three arguments, so it was called as loss(x, example, key). If the last "
            "two are features and target, write loss(x, example) and unpack the example."
        )
        raise


def _require_storable(array: np.ndarray) -> None:
    if array.dtype.kind in "OSUMm":
        raise ValueError(
            f"data holds an array of dtype {array.dtype}, which JAX cannot store; pass dense "
            "numeric arrays (np.unique(labels, return_inverse=True) numbers text labels)."
        )
    if array.dtype.kind == "f":
        require_finite("data", array)
    if array.dtype.kind in "iu" and array.size:
        limits = np.iinfo(jax.dtypes.canonicalize_dtype(array.dtype))
        if array.min() < limits.min or array.max() > limits.max:
            raise ValueError(
                f"data holds integers from {array.min()} to {array.max()}, which overflow "
                f"{limits.dtype}; renumber them, convert them to floats, or turn x64 on."
            )


def _stored(data: PyTree) -> PyTree:
    leaves = jax.tree.leaves(data)
    shapes = [np.shape(leaf) for leaf in leaves]
    if not shapes or any(not shape or shape[0] != shapes[0][0] or not shape[0] for shape in shapes):
        raise ValueError(
            f"data holds arrays of shapes {shapes[:6]}; every one needs the same, nonzero number "
            "of examples on axis 0 (turn lists into arrays first)."
        )
    for leaf in leaves:
        if not is_traced(leaf):
            _require_storable(np.asarray(leaf))
    return jax.tree.map(Precise, data)


class FiniteSum(UserProblem):
    """The mean of `loss(x, example)` over the examples on axis 0 of `data`, plus penalties.

    Args:
        loss: `loss(x, example)`, or `loss(x, example, key)` if it is random, as with dropout.
        data: a pytree of arrays.
        constants: a `Constants`, or a dict of its fields, true of the objective with its l2.
        minimiser: x*, if you know it. With a stated strong convexity it is found for you.
        trainable: an equinox filter, a function or a tree of booleans; the rest stays frozen.
        l2, l1: penalties on the trainable arrays.
    """

    loss: Callable[..., Any] = eqx.field(static=True)
    stored: PyTree
    stated: Constants = eqx.field(static=True)
    minimiser: Sealed
    trainable: Sealed
    frozen: Sealed | None

    def __init__(
        self,
        loss: Callable[..., Any],
        data: PyTree,
        *,
        constants: ConstantsLike = None,
        minimiser: PyTree | None = None,
        trainable: PyTree = eqx.is_inexact_array,
        l2: float = 0,
        l1: float = 0,
    ):
        if not callable(loss):
            raise TypeError(f"loss={loss!r} is not a function; pass loss(x, example).")
        self._set_penalties(l2, l1)
        self.loss = loss
        self.stored = _stored(data)
        self._set_facts(constants, minimiser, trainable)

    def __repr__(self) -> str:
        name = getattr(self.loss, "__name__", "loss")
        return f"FiniteSum({name}, {self.num_examples} examples)"

    @property
    def data(self) -> PyTree:
        return jax.tree.map(lambda node: node.rounded, self.stored, is_leaf=is_precise)

    @property
    def num_examples(self) -> int:
        return len(jax.tree.leaves(self.data)[0])

    @property
    def needs_key(self) -> bool:
        return _takes_key(self.loss)

    @property
    def floats_per_example(self) -> int:
        return sum(leaf.size for leaf in jax.tree.leaves(self.data)) // self.num_examples

    # These speak of the objective that this class defines.
    constants, optimum = UserProblem.constants, UserProblem.optimum

    def constants_as_drawn(self, x0: PyTree | None, row_weights: np.ndarray | None) -> Constants:
        known, own, l2 = self.stated, super().constants_as_drawn(x0, row_weights), float(self.l2)
        if row_weights is None:
            return own
        is_convex = known.convex_losses or (known.convex and l2 == 0) or None
        each = (
            known.max_smoothness if known.example_smoothness is None else known.example_smoothness
        )
        if each is not None:
            # The weights scale the losses, and leave the penalty as it is.
            each = row_weights * (np.maximum(each - l2, 0) if is_convex else each + l2) + l2

        def at_optimum() -> float | None:
            with contextlib.suppress(NoOptimum):
                return variance_at(self, self.optimum(x0).x, row_weights)
            return None

        return dataclasses.replace(
            own,
            max_smoothness=None if each is None else each.max(),
            variance_at_optimum=at_optimum,
            convex_losses=is_convex,
        )

    def with_data(self, data: PyTree) -> "FiniteSum":
        """The same loss and penalties on other examples, such as a test set."""
        trainable = self.trainable.open()
        return FiniteSum(self.loss, data, trainable=trainable, l2=self.l2, l1=self.l1)

    def _one_loss(self, x: PyTree, row: jax.Array, key: jax.Array | None) -> jax.Array:
        model = eqx.combine(*self.split(x))
        example = jax.tree.map(lambda leaf: jnp.asarray(leaf)[row], self.data)
        value = _call(self.loss, model, example, key)
        if jnp.shape(value) != ():
            raise ValueError(
                f"loss returned shape {jnp.shape(value)} for one example; it must return a "
                "scalar, so sum it."
            )
        return jnp.asarray(value)

    def loss_on(self, x: PyTree, examples: Examples | None) -> jax.Array:
        if examples is not None:
            keys = jax.random.split(examples.key, len(examples.rows)) if self.needs_key else None
            losses = jax.vmap(lambda row, key: self._one_loss(x, row, key))(examples.rows, keys)
            return jnp.sum(losses * jnp.asarray(examples.shares, losses.dtype))

        def one(row: jax.Array) -> jax.Array:
            # A fixed key for each example keeps the objective a function of x alone.
            key = jax.random.fold_in(jax.random.key(0), row) if self.needs_key else None
            return self._one_loss(x, row, key)

        rows = jnp.arange(self.num_examples, dtype=jnp.int32)
        if len(rows) <= 2 * _BLOCK:
            return jnp.mean(jax.vmap(one)(rows))
        return jnp.mean(jax.lax.map(jax.checkpoint(one), rows, batch_size=_BLOCK))
