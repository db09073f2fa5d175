"""Which examples a step sees. The rows depend on the key and the step alone."""

import abc
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from .base import hashing
from .base.errors import named
from .base.guarantees import outdated, require
from .base.hashing import Bits
from .base.settings import Setting, as_schedule, count, describe
from .base.trees import Module

MAX_BATCH_SIZE = 2**24
# A growing batch is summed in pieces of this many rows, so its cost follows its size.
_PIECE = 16
_DRAWING = ("draw", "row", "rows_in")


class Sampler(Module):
    """Subclass it with a `batch_size` and a `draw` to supply your own order of examples.

    Theorems apply once it also declares `variance_factors`.
    """

    batch_size: eqx.AbstractVar[Any]

    @abc.abstractmethod
    def draw(self, key: jax.Array, step: jax.Array, num_examples: int) -> jax.Array:
        """The `batch_size` rows of this step. `key` is the same at every step of a run."""

    @property
    def grows(self) -> bool:
        return callable(self.batch_size)

    def validate(self, num_examples: int) -> None:
        """Raise if this sampler cannot draw from that many examples."""

    def sizes(self, steps: int, num_examples: int) -> np.ndarray:
        """The batch size at steps 0..steps-1."""
        return np.broadcast_to(np.int64(self.batch_size), (steps,))

    def variance_factors(self, steps: int, num_examples: int) -> np.ndarray | None:
        """Declares that each step draws afresh and without bias, or is None if it does not.

        The entries are c_k for k < steps: the variance of a batch's mean gradient over that of
        one example's, such as 1/batch_size.
        """
        return None

    def epoch_length(self, num_examples: int) -> float | None:
        """The steps in which it visits every example once, if it goes by epochs."""
        return None


def require_independent(sampler: Sampler, num_examples: int) -> None:
    name = type(sampler).__name__
    require(
        sampler.epoch_length(num_examples) is None,
        f"{name} does not draw each batch afresh, so a step's gradient is biased given the past; "
        "use WithReplacement or WithoutReplacement",
    )
    require(
        sampler.variance_factors(1, num_examples) is not None,
        f"{name} does not declare that it draws each batch afresh; give it variance_factors",
    )
    stale = outdated(sampler, "variance_factors", _DRAWING)
    require(not stale, stale)


class _Elementwise(Sampler):
    """A sampler whose `row` is plain uint32 arithmetic, which the kernels compile as it stands."""

    fixed_size: int | None = eqx.field(static=True)
    growth: Any

    def __init__(self, batch_size: Setting = 1):
        if callable(batch_size):
            self.fixed_size = None
            self.growth = as_schedule("batch_size", batch_size)
        else:
            self.fixed_size = count("batch_size", batch_size, maximum=MAX_BATCH_SIZE)
            self.growth = None

    def __repr__(self) -> str:
        return f"{type(self).__name__}({describe(self.batch_size)})"

    @property
    def batch_size(self) -> Any:  # type: ignore[override]
        return self.growth if self.fixed_size is None else self.fixed_size

    @abc.abstractmethod
    def row(self, key: Bits, step: Any, slot: Any, size: int, xp: ModuleType, repeat: Any) -> Any:
        """The row, out of `size`, in one slot of one step's batch."""

    def largest_size(self, num_examples: int) -> int:
        return MAX_BATCH_SIZE

    def rows_in(self, key_bits: jax.Array, step: jax.Array, slots: Any, size: int) -> jax.Array:
        arguments = (key_bits[0], key_bits[1], step, slots)
        first, second, step, slots = jnp.broadcast_arrays(
            *(jnp.asarray(argument).astype(jnp.uint32) for argument in arguments)
        )
        rows = self.row((first, second), step, slots, size, jnp, jax.lax.fori_loop)
        return rows.astype(jnp.int32)

    def draw(self, key: jax.Array, step: jax.Array, num_examples: int) -> jax.Array:
        slots = jnp.arange(self.batch_size)
        return self.rows_in(hashing.bits_of_key(key), step, slots, num_examples)

    def size_at(self, step: jax.Array, num_examples: int) -> jax.Array:
        # Always in float32: rounding up must not depend on the x64 flag.
        with jax.enable_x64(False):
            wanted = jnp.ceil(jnp.asarray(self.growth(step.astype(jnp.int32)), jnp.float32))
            return jnp.clip(wanted, 1, self.largest_size(num_examples)).astype(jnp.int32)

    def sizes(self, steps: int, num_examples: int) -> np.ndarray:
        if not self.grows:
            return super().sizes(steps, num_examples)
        with jax.core.eval_context():
            sizes = jax.vmap(lambda step: self.size_at(step, num_examples))(jnp.arange(steps))
        return np.asarray(sizes, np.int64)


class WithReplacement(_Elementwise):
    """Independent uniform rows. `batch_size` is a number, or a schedule for a growing batch."""

    def row(self, key: Bits, step: Any, slot: Any, size: int, xp: ModuleType, repeat: Any) -> Any:
        return hashing.uniform_below(hashing.random_bits(key, step, slot), size, xp)

    def variance_factors(self, steps: int, num_examples: int) -> np.ndarray:
        return 1 / self.sizes(steps, num_examples)


class WithoutReplacement(_Elementwise):
    """A fresh uniform subset at every step. A growing batch stops at the whole data set."""

    def row(self, key: Bits, step: Any, slot: Any, size: int, xp: ModuleType, repeat: Any) -> Any:
        key_bits = hashing.random_bits(key, step, hashing.PERMUTATION)
        return hashing.permuted(key_bits, xp.minimum(slot, size - 1), size, xp, repeat)

    def largest_size(self, num_examples: int) -> int:
        return num_examples

    def validate(self, num_examples: int) -> None:
        if not self.grows and self.batch_size > num_examples:
            raise ValueError(
                f"{named('batch_size', self.batch_size)} is more than the {num_examples} examples; "
                "lower it, or use WithReplacement."
            )

    def variance_factors(self, steps: int, num_examples: int) -> np.ndarray:
        sizes = self.sizes(steps, num_examples)
        return (num_examples - sizes) / (sizes * max(num_examples - 1, 1))


class _ByEpoch(_Elementwise):
    """Batches are consecutive pieces of one endless order, so a batch may span two epochs."""

    def __check_init__(self) -> None:
        if self.grows:
            raise ValueError(
                f"batch_size is a schedule, but {type(self).__name__} needs a fixed one; "
                "use WithReplacement or WithoutReplacement for a growing batch."
            )

    def epoch_length(self, num_examples: int) -> float:
        return num_examples / self.batch_size

    def _locate(self, step: Any, slot: Any, size: int) -> Bits:
        """divmod(step·batch_size + slot, size), bit by bit so that nothing overflows."""
        whole, rest = step // size, step % size
        epoch, offset = whole, rest
        for bit in f"{self.batch_size:b}"[1:]:
            epoch, offset = epoch + epoch, offset + offset
            if bit == "1":
                epoch, offset = epoch + whole, offset + rest
            epoch, offset = epoch + offset // size, offset % size
        offset = offset + slot
        return epoch + offset // size, offset % size


class Reshuffle(_ByEpoch):
    """Every example once per epoch, in a new random order each epoch."""

    def row(self, key: Bits, step: Any, slot: Any, size: int, xp: ModuleType, repeat: Any) -> Any:
        epoch, offset = self._locate(step, slot, size)
        key_bits = hashing.random_bits(key, epoch, hashing.PERMUTATION)
        return hashing.permuted(key_bits, offset, size, xp, repeat)


class Cyclic(_ByEpoch):
    """The examples in their stored order, again and again."""

    def row(self, key: Bits, step: Any, slot: Any, size: int, xp: ModuleType, repeat: Any) -> Any:
        return self._locate(step, slot, size)[1]


BUILT_IN_SAMPLERS = (WithReplacement, WithoutReplacement, Reshuffle, Cyclic)


class Examples(NamedTuple):
    """Rows, their shares of a mean, and a key for losses that need one."""

    rows: jax.Array
    shares: Any
    key: Any


class Batch(eqx.Module):
    """What one step may look at. `rows` is None for a growing batch or a full-batch method."""

    step: jax.Array
    key_bits: jax.Array
    rows: jax.Array | None
    sampler: Any = None
    num_examples: int = eqx.field(static=True, default=0)

    @property
    def key(self) -> jax.Array:
        """A fresh key for this step, independent of its rows."""
        return hashing.derived_key(self.key_bits, self.step, hashing.NOISE)

    def mean(self, function: Callable[[Examples], Any], *, keyed: bool = False) -> Any:
        """Average over the batch, where `function` sums over examples weighted by their shares."""
        key = self.key if keyed else None
        if self.rows is not None:
            return function(Examples(self.rows, 1 / len(self.rows), key))
        size = self.sampler.size_at(self.step, self.num_examples)

        def piece(index: Any) -> Any:
            slots = index * _PIECE + jnp.arange(_PIECE, dtype=jnp.int32)
            rows = self.sampler.rows_in(self.key_bits, self.step, slots, self.num_examples)
            shares = jnp.where(slots < size, 1.0, 0.0) / size
            piece_key = None if key is None else jax.random.fold_in(key, index)
            return function(Examples(rows, shares, piece_key))

        zero = jax.tree.map(jnp.zeros_like, jax.eval_shape(piece, jnp.int32(0)))
        return jax.lax.fori_loop(
            jnp.int32(0),
            (size + _PIECE - 1) // _PIECE,
            lambda index, total: jax.tree.map(jnp.add, total, piece(index)),
            zero,
        )


def draw_rows(
    sampler: Sampler | None, key_bits: jax.Array, step: jax.Array, num_examples: int
) -> jax.Array | None:
    if sampler is None or sampler.grows:
        return None
    return sampler.draw(hashing.as_key(key_bits), step, num_examples)
