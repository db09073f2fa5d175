"""A jaxpr as one flat list of nodes, with its numbers taken out so that they can change."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Literal, Primitive

# Primitives that only call a jaxpr, and the parameter that holds it.
_CALLS = dict.fromkeys(("jit", "checkpoint", "remat2"), "jaxpr")
_CALLS |= dict.fromkeys(("closed_call", "custom_jvp_call", "custom_vjp_call"), "call_jaxpr")


class Node(NamedTuple):
    """One result of a primitive, or without one an argument. `inputs` are places in the list."""

    primitive: Primitive | None
    parameters: tuple[tuple[str, Any], ...]
    inputs: tuple[int, ...]
    shape: tuple[int, ...]
    dtype: Any
    position: int = 0  # among the primitive's results, or among the arguments

    @property
    def name(self) -> str:
        return "argument" if self.primitive is None else self.primitive.name

    def option(self, name: str) -> Any:
        return dict(self.parameters)[name]

    @property
    def size(self) -> int:
        return int(np.prod(self.shape))


class Graph:
    """Its arguments are the jaxpr's, followed by `constants`. Equal nodes are kept once."""

    def __init__(self, closed: Any):
        self._places: dict[Node, int] = {}
        self._given = len(closed.in_avals)
        self.constants: list[Any] = []
        self.arguments = [self._argument(*pair) for pair in enumerate(closed.in_avals)]
        self.results = self._inline(closed, self.arguments)
        self.nodes = tuple(self._places)

    def _add(self, node: Node) -> int:
        return self._places.setdefault(node, len(self._places))

    def _argument(self, position: int, kind: Any) -> int:
        return self._add(Node(None, (), (), kind.shape, kind.dtype, position))

    def _constant(self, value: Any, kind: Any) -> int:
        is_placed = isinstance(value, jax.Array)
        self.constants.append(value if is_placed else np.asarray(value, kind.dtype))
        return self._argument(self._given + len(self.constants) - 1, kind)

    def _inline(self, closed: Any, arguments: list[int]) -> list[int]:
        jaxpr = getattr(closed, "jaxpr", closed)
        places = dict(zip(jaxpr.invars, arguments, strict=True))
        for variable, value in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True):
            places[variable] = self._constant(value, variable.aval)

        def read(atom: Any) -> int:
            return (
                self._constant(atom.val, atom.aval) if isinstance(atom, Literal) else places[atom]
            )

        for equation in jaxpr.eqns:
            results = self._apply(equation, [read(atom) for atom in equation.invars])
            places.update(zip(equation.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _apply(self, equation: Any, inputs: list[int]) -> list[int]:
        primitive, parameters = equation.primitive, equation.params
        kinds = [(variable.aval.shape, variable.aval.dtype) for variable in equation.outvars]
        if primitive.name in _CALLS:
            return self._inline(parameters[_CALLS[primitive.name]], inputs)
        if primitive is jax.lax.cond_p:
            # As under `vmap`, every branch is taken and one result is chosen.
            cases = [self._inline(branch, inputs[1:]) for branch in parameters["branches"]]
            return [
                self._add(Node(jax.lax.select_n_p, (), (inputs[0], *choices), *kind))
                for kind, *choices in zip(kinds, *cases, strict=True)
            ]
        return [
            self._add(Node(primitive, tuple(parameters.items()), tuple(inputs), *kind, position))
            for position, kind in enumerate(kinds)
        ]


def reached(roots: Iterable[int], neighbours: Callable[[int], Sequence[int]]) -> list[int]:
    """The roots and every place that they lead to, in the order of the list."""
    found: set[int] = set()
    waiting = list(roots)
    while waiting:
        if (place := waiting.pop()) not in found:
            found.add(place)
            waiting += neighbours(place)
    return sorted(found)
