"""The part of an update that is the same for all seeds: settings, schedules, bias corrections.

XLA tabulates it for a block of steps, so it may use any primitive, and has the general path's bits.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .graph import Node, reached

_BLOCK_STEPS, _BLOCK_ENTRIES = 2**14, 2**20


class Table(NamedTuple):
    name: str
    holds_vectors: bool
    changes: bool  # has a row for each step


TABLES = (
    Table("fixed_numbers", False, False),
    Table("fixed_vectors", True, False),
    Table("step_numbers", False, True),
    Table("step_vectors", True, True),
)
Column = tuple[int, tuple[int, ...]]  # a node, and the shape that it is spread over


class Shared(NamedTuple):
    nodes: tuple[Node, ...]
    step: int  # the node of the step's number, which is the jaxpr's last argument
    carried: tuple[tuple[int, int], ...]  # the nodes of each array of memory, before and after
    columns: tuple[tuple[Column, ...], ...]  # for each of `TABLES`

    def needed(self, roots: list[int]) -> list[int]:
        before = dict(self.carried)
        return reached(roots, lambda place: () if place in before else self.nodes[place].inputs)

    def arguments(self, leaves: list[Any], constants: list[Any]) -> dict[int, Any]:
        """Those of the graph's arguments that are read, by their nodes."""
        given = dict(enumerate(leaves)) | dict(enumerate(constants, self.step + 1))
        roots = [place for table in self.columns for place, _ in table]
        places = self.needed(roots + [after for _, after in self.carried])
        read = [place for place in places if self.nodes[place].primitive is None]
        return {place: given[self.nodes[place].position] for place in read if place != self.step}

    def first_memory(self, leaves: list[jax.Array]) -> dict[int, Any]:
        """From x and the memory of some seeds. Indexing in JAX would cost a compilation."""
        found = {node: leaves[self.nodes[node].option("place")] for node, _ in self.carried}
        return {
            node: leaf[0]
            if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
            else np.asarray(leaf)[0]
            for node, leaf in found.items()
        }

    def evaluate(self, roots: list[int], known: dict[int, Any]) -> list[jax.Array]:
        for place in self.needed(roots):
            if place not in known:
                primitive, parameters, inputs, _, _, position = self.nodes[place]
                assert primitive is not None
                result = primitive.bind(*(known[each] for each in inputs), **dict(parameters))
                known[place] = result[position] if primitive.multiple_results else result
        return [known[place] for place in roots]

    @property
    def block(self) -> int:
        """The steps that are tabulated at a time."""
        entries = sum(int(np.prod(shape)) for _, shape in self.columns[-1])
        entries += sum(self.nodes[before].size for before, _ in self.carried)
        return min(max(_BLOCK_ENTRIES // max(entries, 1), 1), _BLOCK_STEPS)


@functools.partial(jax.jit, static_argnums=0)
def tabulate(
    shared: Shared, arguments: dict[int, Any], memory: dict[int, Any], first: Any
) -> tuple[dict[int, Any], list[list[jax.Array]]]:
    """The memory after a block of steps from `first`, and the columns of each table."""
    steps = first + jnp.arange(shared.block, dtype=jnp.int32)

    def advance(memory: dict[int, Any], step: jax.Array) -> Any:
        afters = [after for _, after in shared.carried]
        found = shared.evaluate(afters, arguments | memory | {shared.step: step})
        return dict(zip(dict(shared.carried), found, strict=True)), memory

    def row(table: Table, columns: tuple[Column, ...], memory: Any, step: Any) -> list[jax.Array]:
        places = [place for place, _ in columns]
        found = shared.evaluate(places, arguments | memory | {shared.step: step})
        return [
            jnp.broadcast_to(value, shape).ravel() if table.holds_vectors else jnp.ravel(value)[0]
            for value, (_, shape) in zip(found, columns, strict=True)
        ]

    # Only the recursion runs step by step; the rest is vectorised over the steps.
    last, history = jax.lax.scan(advance, memory, steps) if memory else ({}, {})
    rows = [functools.partial(row, *pair) for pair in zip(TABLES, shared.columns, strict=True)]
    found = [
        jax.vmap(own)(history, steps) if table.changes else own({}, None)
        for table, own in zip(TABLES, rows, strict=True)
    ]
    return last, found
