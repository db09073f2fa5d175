"""`jax.jit` for functions of problems, methods and metrics, which may hold the user's code.

JAX keeps a program, of some megabytes, for every function that it has met as a static field. A loop
that makes a new schedule, optimiser or lambda for each study would never get that memory back.
"""

import collections
import functools
from collections.abc import Callable
from typing import Any

import jax

from .trees import functions_in

_RECENT, _REMEMBERED, _RETURNED = 8, 128, 64


@functools.lru_cache(4 * _RECENT)
def _static_functions(structure: Any) -> tuple[object, ...]:
    return functions_in(structure.unflatten([None] * structure.num_leaves))


class Programs:
    """Keeps the programs of the latest few functions, and those of functions that came back."""

    def __init__(self, function: Callable[..., Any], **options: Any):
        # JAX keeps programs for as long as the function that it was given, so each gets its own.
        def fresh(functions: tuple[object, ...]) -> Any:
            return jax.jit(functools.partial(function), **options)

        self.shared = jax.jit(function, **options)
        self.recent = functools.lru_cache(_RECENT)(self._meet)
        self.returned = functools.lru_cache(_RETURNED)(fresh)
        self.fresh, self.met = fresh, collections.deque[object](maxlen=_REMEMBERED)

    def _meet(self, functions: tuple[object, ...]) -> Any:
        if functions in self.met:
            return self.returned(functions)
        self.met.append(functions)
        return self.fresh(functions)

    def given(self, *arguments: Any) -> Any:
        """The jitted function for these arguments."""
        functions = _static_functions(jax.tree.structure(arguments))
        try:
            return self.recent(functions) if functions else self.shared
        except TypeError:  # a callable object that has no hash
            return self.shared

    def __call__(self, *arguments: Any) -> Any:
        return self.given(*arguments)(*arguments)

    def lower(self, *arguments: Any) -> Any:
        return self.given(*arguments).lower(*arguments)

    def eval_shape(self, *arguments: Any) -> Any:
        return self.shared.eval_shape(*arguments)
