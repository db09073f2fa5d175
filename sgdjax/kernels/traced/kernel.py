"""Many seeds of a traced method: their state on the host, and the calls that advance it."""

from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from ...core.loop import State
from ...methods.base import Method
from ...problems.linear import Linear
from ..draws import group_size, layout, padded_rows
from ..llvm.compiler import Kernel, aligned_zeros, cached
from ..recipe import HostKernel, Recipe, data_arguments, shared_arguments
from .rule import Rule, traced
from .shared import TABLES, tabulate
from .writer import Plan, Writer


@cached
def _kernel(recipe: Recipe, rule: Rule, group: int, stored: np.dtype) -> Kernel:
    arguments = shared_arguments(recipe.dtype) | {"values": stored, "first_step": int, "seeds": int}
    arguments |= {each.name: recipe.dtype if each.holds_vectors else np.float64 for each in TABLES}
    arguments |= dict.fromkeys(("vectors", "table", "work"), recipe.dtype)
    arguments |= dict.fromkeys(("numbers", "sums"), np.float64)
    return Kernel(
        arguments, lambda program, item: Writer(program, recipe, rule, group, item).write()
    )


class TracedKernel(HostKernel):
    """`arrays` leave out the memory that all seeds share, since it follows from the step."""

    takes_states = True

    @classmethod
    def seed_bytes(cls, problem: Linear, method: Method) -> int:
        recipe, rule = Recipe.of(problem, method), traced(problem, method).rule
        plan, remembered = Plan(rule, recipe.dtype), recipe.length * (rule.table is not None)
        # Beside the plan's vectors, a probe and SVRG's sums in float64.
        vectors = (len(plan.stored) + 1 + 2 * bool(rule.refreshes)) * layout(recipe)[1]
        entries = (vectors + remembered) * recipe.classes + plan.work_size(recipe, 1)
        return entries * recipe.dtype.itemsize + 8 * (len(rule.numbers) + 1)

    def __init__(self, problem: Linear, method: Method, states: Iterable[State], seeds: int):
        recipe = self.recipe = Recipe.of(problem, method)
        rule, self.shared, constants = traced(problem, method)
        self.rule, self.shape, self.padded = rule, problem.shape, layout(recipe)[1]
        self.given = self.shared.arguments(jax.tree.leaves((problem, method)), constants)
        plan, vector = Plan(rule, recipe.dtype), (recipe.classes, self.padded)
        group = group_size(recipe, seeds, len(plan.stored) * recipe.classes)
        self.items = -(-seeds // group)
        total, remembered = self.items * group, recipe.length * (rule.table is not None)
        own = self.arguments = data_arguments(problem) | {
            "values": padded_rows(problem, self.padded),
            "key_bits": np.zeros((total, 2), np.uint32),
            "vectors": aligned_zeros((total, len(plan.stored), *vector), recipe.dtype),
            "numbers": np.zeros((len(rule.numbers), total)),
            "table": np.zeros((total, remembered * recipe.classes), recipe.dtype),
            "probes": np.zeros((total, *vector), recipe.dtype),
            "work": aligned_zeros((self.items, plan.work_size(recipe, group)), recipe.dtype),
            "sums": np.zeros((self.items * bool(rule.refreshes), *vector)),
        }
        self.key_bits = own["key_bits"][:seeds]
        self.arrays = [
            own["vectors"][:seeds, : len(rule.vectors), :, : recipe.width],
            own["numbers"].T[:seeds],
            own["table"][:seeds],
            own["probes"][:seeds, :, : recipe.width],
        ]
        first = 0
        for state in states:
            self._begin(first, state)
            first += len(state.key_bits)
        self.kernel = _kernel(recipe, rule, group, own["values"].dtype)
        self.tabulated = range(0)

    def _begin(self, first: int, state: State) -> None:
        leaves, rule = jax.tree.leaves((state.parameters, state.memory)), self.rule
        chosen = slice(first, first + len(state.key_bits))
        vectors, numbers, table, _ = (array[chosen] for array in self.arrays)

        def read(place: int, *shape: int) -> np.ndarray:
            return np.asarray(leaves[place])[: len(vectors)].reshape(len(vectors), *shape)

        self.key_bits[chosen] = np.asarray(state.key_bits)[: len(vectors)]
        for index, slot in enumerate(rule.vectors):
            vectors[:, index] = read(slot.place, self.recipe.width, -1).swapaxes(1, 2)
        for index, slot in enumerate(rule.numbers):
            numbers[:, index] = read(slot.place)
        if rule.table is not None:
            table[:] = read(rule.table, -1)
        if first == 0:
            self.memory = self.shared.first_memory(leaves)

    def _stacked(self, columns: list[Any], holds_vectors: bool) -> np.ndarray:
        """Columns side by side, with vectors laid out like x."""
        if not (columns and holds_vectors):
            return np.stack(columns, -1, dtype=np.float64) if columns else np.zeros(0)
        found = np.stack(columns, -2).reshape(-1, self.recipe.width, self.recipe.classes)
        table = aligned_zeros((len(found), self.recipe.classes, self.padded), self.recipe.dtype)
        table[..., : self.recipe.width] = found.swapaxes(1, 2)
        return table

    def _tabulate_up_to(self, step: int) -> None:
        while step >= self.tabulated.stop:
            first = self.tabulated.stop if self.memory else step
            self.memory, found = tabulate(self.shared, self.given, self.memory, np.int32(first))
            self.tabulated = range(first, first + self.shared.block)
            for table, columns in zip(TABLES, jax.device_get(found), strict=True):
                dtype = self.recipe.dtype if table.holds_vectors else np.float64
                stacked = self._stacked(columns, table.holds_vectors)
                self.arguments[table.name] = stacked.astype(dtype, copy=False)

    def advance(self, start: int, stop: int, probe_steps: np.ndarray) -> None:
        vectors = self.arguments["vectors"]
        work = self.recipe.sampler.batch_size * (2 * vectors.size + 64 * len(vectors))
        while start < stop:
            self._tabulate_up_to(start)
            end = min(stop, self.tabulated.stop)
            self.kernel(
                self.items,
                (end - start) * work,
                probe_steps=np.resize(probe_steps, len(vectors)).view(np.uint32),
                start=start,
                stop=end,
                first_step=self.tabulated.start,
                seeds=len(vectors),
                **self.arguments,
            )
            start = end

    def _shaped(self, vectors: np.ndarray) -> np.ndarray:
        return vectors.swapaxes(1, 2).copy().reshape(-1, *self.shape)

    def iterates(self) -> np.ndarray:
        return self._shaped(self.arrays[0][:, 0])

    def probes(self) -> np.ndarray:
        return self._shaped(self.arrays[-1])
