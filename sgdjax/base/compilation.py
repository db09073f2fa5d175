"""Keeping clear of a miscompilation in jaxlib 0.10.2 (github.com/jax-ml/jax/issues/39103).

On CPU it fuses one sum into the next, and from about 32,768 inner sums on it silently returns
wrong numbers. A loss summed over features and then over examples, for many seeds, is just that.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import jaxlib.version

from .precision import is_tracing

_IS_AFFECTED = jaxlib.version.__version_info__ < (0, 12)
_ONLY_PRODUCTS = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"}


class _Jitted:
    def __init__(self, function: Any, compiler_options: dict[str, Any], options: dict[str, Any]):
        # Only the outermost `jit` may set compiler options.
        self._inner = jax.jit(function, **options)
        self._outermost = jax.jit(function, compiler_options=compiler_options, **options)
        self.lower, self.eval_shape = self._outermost.lower, self._inner.eval_shape

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        return (self._inner if is_tracing() else self._outermost)(*arguments, **named)


def safe_jit(
    *, compiler_options: dict[str, Any] | None = None, **options: Any
) -> Callable[[Callable[..., Any]], Any]:
    """`jax.jit` with that fusion turned off, which also protects the sums in a user's loss."""
    compiler_options = (compiler_options or {}) | (_ONLY_PRODUCTS if _IS_AFFECTED else {})
    return lambda function: _Jitted(function, compiler_options, options)


def unfused(sums: jax.Array) -> jax.Array:
    """The same numbers, but not fused into a later sum, even under the caller's own `jit`."""
    if not (_IS_AFFECTED and jnp.issubdtype(sums.dtype, jnp.floating)):
        return sums
    kind = jnp.finfo(sums.dtype)
    return jax.lax.reduce_precision(sums, kind.nexp, kind.nmant)
