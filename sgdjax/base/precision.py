"""The border between JAX's working precision and float64 on the host."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np

_NOTES: dict[int, dict[Any, Any]] = {}


def notes(owner: object) -> dict[Any, Any]:
    """A cache that lives exactly as long as the immutable `owner`.

    Host-side facts cannot be pytree fields: `jit` would round them as leaves, and would
    recompile for them as static fields.
    """
    if id(owner) not in _NOTES:
        _NOTES[id(owner)] = {}
        weakref.finalize(owner, _NOTES.pop, id(owner))
    return _NOTES[id(owner)]


def working_dtype() -> np.dtype:
    return np.dtype(jax.dtypes.canonicalize_dtype(np.float64))


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def is_tracing() -> bool:
    """Is the caller inside `jit`, `vmap`, `grad` or the like, whatever its arguments are?"""
    current = jax.extend.core.get_opaque_trace_state()
    with jax.core.eval_context():
        return current != jax.extend.core.get_opaque_trace_state()


def to_device(array: Any) -> jax.Array:
    """Copy `array` into JAX, floats in working precision, and keep any digits that this drops."""
    if is_traced(array):
        floating = jnp.issubdtype(array.dtype, jnp.floating)
        return array.astype(working_dtype()) if floating else array
    array = np.asarray(array)
    floating = jnp.issubdtype(array.dtype, jnp.floating)
    dtype = working_dtype() if floating else jax.dtypes.canonicalize_dtype(array.dtype)
    with jax.core.eval_context():
        placed = jax.device_put(np.array(array, dtype, order="C"))
    if floating and array.itemsize > placed.itemsize and not np.array_equal(array, placed):
        notes(placed)["original"] = array.copy()
    return placed


def to_host(array: Any) -> np.ndarray:
    """The values of `array` as the user gave them, floats in float64."""
    if isinstance(array, jax.Array):
        array = _NOTES.get(id(array), {}).get("original", array)
    array = np.asarray(array)
    floating = jnp.issubdtype(array.dtype, jnp.floating)
    return array.astype(np.float64, copy=False) if floating else array


@contextlib.contextmanager
def float64_on_host() -> Iterator[None]:
    """Run JAX eagerly, on the CPU and in float64, even from inside a caller's trace."""
    with jax.core.eval_context(), jax.enable_x64(True), jax.default_device("cpu"):
        yield
