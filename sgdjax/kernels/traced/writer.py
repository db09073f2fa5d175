"""The code that takes one group of seeds through a rule, from step `start` to step `stop`.

Each seed's numbers are the lanes of one vector. Its vectors are worked on in passes along x, as few
as the sums allow: a pass ends in sums and points that the next stage's numbers need, and the last
one stores the state.
"""

from typing import Any

import numpy as np

from ..llvm import elementwise as xp
from ..llvm.primitives import ELEMENTWISE, QUOTIENT, REDUCTIONS, convert, held_as
from ..llvm.program import Array, Program
from ..llvm.values import Value
from ..recipe import Recipe
from . import stand_ins as marks
from .batches import PASS_ROWS, Batches
from .graph import reached
from .rule import Rule
from .shared import TABLES

_ARITHMETIC = ELEMENTWISE | QUOTIENT
_FOR_EACH_DRAW = [
    mark.name
    for mark in (marks.SCORES, marks.SLOPES, marks.REWEIGHTED, marks.CHANGES, marks.EXCHANGED)
]
_COLUMNS = {table.name: index for index, table in enumerate(TABLES)}


class Plan:
    """When each operation runs, and which results are kept in memory."""

    def __init__(self, rule: Rule, dtype: np.dtype):
        self.operations = operations = rule.operations
        # The vectors of a seed: its state, then those that outlive their pass.
        self.stored = {slot.before: index for index, slot in enumerate(rule.vectors)}
        self.stages: list[int] = []
        for operation in operations:
            is_away = operation.name == marks.SCORES.name and operation.inputs[0] not in self.stored
            waits = is_away or operation.name in REDUCTIONS
            self.stages.append(max((self.stages[p] for p in operation.inputs), default=0) + waits)
        self.passes: list[list[int]] = []
        done: set[int] = set()

        def sources(place: int) -> tuple[int, ...]:
            operation = operations[place]
            is_kept = place in done and operation.dtype == dtype and bool(operation.inputs)
            if operation.is_vector and is_kept:
                self.stored.setdefault(place, len(self.stored))
            is_computed = operation.is_vector and operation.name in _ARITHMETIC and not is_kept
            return operation.inputs if is_computed else ()

        for stage in range(max(self.stages) + 1):
            roots = [operations[place].inputs[0] for place in self.due(stage + 1, *REDUCTIONS)]
            for point in self.points(stage):
                self.stored.setdefault(point, len(self.stored))
                roots.append(point)
            if stage == max(self.stages):
                roots += [slot.after for slot in rule.vectors if slot.after != slot.before]
            self.passes.append(reached(roots, sources))
            done.update(self.passes[-1])
        listed = [place for place, each in enumerate(operations) if each.name in _FOR_EACH_DRAW]
        self.for_each_draw = {place: index for index, place in enumerate(listed)}

    def due(self, stage: int, *names: str) -> list[int]:
        pairs = enumerate(zip(self.operations, self.stages, strict=True))
        return [place for place, (each, own) in pairs if own == stage and each.name in names]

    def points(self, stage: int) -> list[int]:
        """What this stage's pass must leave in memory, to be scored."""
        return [self.operations[each].inputs[0] for each in self.due(stage + 1, marks.SCORES.name)]

    def work_size(self, recipe: Recipe, group: int) -> int:
        """The numbers that a group needs for its draws, and for a pass over the data."""
        draws = len(self.for_each_draw) * recipe.sampler.batch_size * group
        return (draws + PASS_ROWS) * recipe.classes


def _widened(value: Value) -> Value:
    """Booleans have no layout in memory."""
    return value.astype(np.uint32) if value.dtype == np.bool_ else value


def _narrowed(value: Value, dtype: np.dtype) -> Value:
    return convert(value, dtype) if dtype == np.bool_ else value


class Writer:
    def __init__(self, program: Program, recipe: Recipe, rule: Rule, group: int, item: Value):
        self.program, self.recipe, self.rule, self.group = program, recipe, rule, group
        self.plan, self.item = Plan(rule, recipe.dtype), item
        self.batches = Batches(program, recipe, group, item * group)
        self.lanes, self.size = self.batches.lanes, recipe.classes * self.batches.padded
        self.stride = len(self.plan.stored) * self.size
        self.vectors = program.vectors + item * (group * self.stride)
        self.work = program.work + item * self.plan.work_size(recipe, group)
        self.numbers: dict[int, Value] = {}
        self.written = {slot.before for slot in rule.vectors}

    def vector(self, place: int, seed: Any = 0) -> Array:
        return self.vectors + (seed * self.stride + self.plan.stored[place] * self.size)

    def draws(self, place: int) -> Array:
        first = self.plan.for_each_draw[place] * self.batches.size * self.group + PASS_ROWS
        return self.work + first * self.recipe.classes

    def column(self, place: int, step: Value) -> Array:
        operation = self.rule.operations[place]
        index = _COLUMNS[operation.name]
        table, (column,) = TABLES[index], operation.options
        row = (step - self.program.first_step) * self.rule.widths[index] if table.changes else 0
        size = self.size if table.holds_vectors else 1
        return getattr(self.program, table.name) + (row + column) * size

    def write_number(self, place: int, step: Value) -> None:
        name, inputs, dtype, _, options = self.rule.operations[place]
        batches = self.batches
        if name in _ARITHMETIC:
            operands = [self.numbers[each] for each in inputs]
            self.numbers[place] = _ARITHMETIC[name].write(*operands, *options)
        elif name in _COLUMNS:
            self.numbers[place] = convert(self.column(place, step)[0], dtype)
        elif name == marks.SCORES.name:
            batches.scores(self.vector(inputs[0]), self.stride, self.draws(place))
        elif name == marks.SLOPES.name:
            batches.slopes(self.draws(inputs[0]), self.draws(place))
        elif name == marks.REWEIGHTED.name:
            batches.reweighted(self.draws(inputs[0]), self.draws(place))
        elif name == marks.MEAN_LOSS.name:
            self.numbers[place] = batches.mean_loss(self.draws(inputs[0]))
        elif name == marks.COIN.name:
            self.numbers[place] = batches.coin(step)
        else:
            writes = name == marks.EXCHANGED.name
            batches.changes(self.draws(inputs[0]), self.draws(place), writes=writes)

    def in_memory(self, number: Value) -> Array:
        wide = _widened(number).spread(self.group)
        memory = self.program.scratch(wide.dtype, self.group)
        memory[0] = wide
        return memory

    def write_entries(
        self, stage: int, step: Value, seed: Value, index: Value, found: dict[int, Value]
    ) -> None:
        """Add the pass's vectors at one index to `found`, and store those that are kept."""
        for place in self.plan.passes[stage]:
            name, inputs, dtype, _, options = self.rule.operations[place]
            if place in self.written and place not in found:
                found[place] = self.vector(place, seed).load(index, self.lanes)
            elif name in _COLUMNS and place not in found:
                found[place] = _narrowed(self.column(place, step).load(index, self.lanes), dtype)
            elif place not in found:
                found[place] = _ARITHMETIC[name].write(*(found[each] for each in inputs), *options)
        for place in self.plan.passes[stage]:
            if place in self.plan.stored and place not in self.written:
                self.vector(place, seed)[index] = found[place].spread(self.lanes)
        if stage == len(self.plan.passes) - 1:
            for slot in self.rule.vectors:
                if slot.after != slot.before:
                    self.vector(slot.before, seed)[index] = found[slot.after].spread(self.lanes)

    def write_pass(self, stage: int, step: Value) -> None:
        program, batches, lanes = self.program, self.batches, self.lanes
        operations, places = self.rule.operations, self.plan.passes[stage]
        numbers = {place: self.numbers[place] for place in places if place in self.numbers}
        by_seed = {place: self.in_memory(each) for place, each in numbers.items() if each.lanes}
        sums = {p: REDUCTIONS[operations[p].name] for p in self.plan.due(stage + 1, *REDUCTIONS)}
        neutrals = {
            place: _widened(program.constant(each.neutral, held_as(operations[place].dtype), lanes))
            for place, each in sums.items()
        }
        parts = {p: program.scratch(each.dtype, self.group * lanes) for p, each in neutrals.items()}
        with program.loop(0, self.group) as seed:
            for place, memory in by_seed.items():
                numbers[place] = _narrowed(memory[seed], operations[place].dtype)
            totals = {place: program.variable(neutral) for place, neutral in neutrals.items()}
            with program.loop(0, self.recipe.classes) as label:
                rows = {
                    place: batches.combined(self.draws(operations[place].inputs[0]), seed, label)
                    for place in places
                    if operations[place].name == marks.COMBINED.name and place not in self.written
                }
                with program.loop(0, batches.padded, lanes) as offset:
                    found = numbers | {place: at(offset) for place, at in rows.items()}
                    if rows and batches.prefetches and batches.size == 1:
                        batches.prefetch(0, seed, offset)
                    self.write_entries(stage, step, seed, label * batches.padded + offset, found)
                    columns = offset.astype(np.uint32) + program.constant(range(lanes), np.uint32)
                    for place, total in totals.items():
                        term = _widened(found[operations[place].inputs[0]])
                        term = xp.where(columns < self.recipe.width, term, neutrals[place])
                        total.value = sums[place].join(total.value, term)
            for place, total in totals.items():
                parts[place][seed * lanes] = total.value
        for place, own in parts.items():
            each = [own.load(index * lanes, lanes) for index in range(self.group)]
            joined = xp.lane_sums(each, sums[place].join)
            self.numbers[place] = _narrowed(joined, operations[place].dtype)
        self.written.update(place for place in places if place in self.plan.stored)

    def write_refresh(self, is_due: Value, target: int, point: int) -> None:
        program, due = self.program, self.in_memory(is_due)
        with (
            program.when(is_due.any(), likely=False),
            program.loop(0, self.group) as seed,
            program.when(due[seed] == 1),
        ):
            own = [self.vector(self.rule.vectors[each].before, seed) for each in (point, target)]
            sums = program.sums + self.item * self.size
            self.batches.full_gradient(own[0], own[1], self.work, sums)

    def write_step(self, step: Value) -> None:
        self.batches.keep_probes(step, self.vectors, self.stride, self.size)
        for stage, places in enumerate(self.plan.passes):
            for place, operation in enumerate(self.rule.operations):
                is_next = self.plan.stages[place] == stage and not operation.is_vector
                if is_next and place not in self.numbers:
                    self.write_number(place, step)
            if places:
                self.write_pass(stage, step)
        for is_due, target, point in self.rule.refreshes:
            self.write_refresh(self.numbers[is_due], target, point)

    def write(self) -> None:
        program, batches, slots = self.program, self.batches, self.rule.numbers
        stored = [
            program.numbers + (program.seeds * index + batches.first_seed)
            for index in range(len(slots))
        ]
        dtypes = [self.rule.operations[slot.before].dtype for slot in slots]
        carried = [
            program.variable(_widened(convert(own.load(0, self.group), dtype)))
            for own, dtype in zip(stored, dtypes, strict=True)
        ]
        with program.loop(program.start, program.stop, batches.steps) as block:
            steps = xp.minimum(program.stop - block, batches.steps)
            batches.draw_block(block * batches.size, steps * batches.size)
            with program.loop(0, steps) as taken:
                batches.first = taken * batches.size
                for slot, number, dtype in zip(slots, carried, dtypes, strict=True):
                    self.numbers[slot.before] = _narrowed(number.value, dtype)
                self.write_step(block + taken)
                for slot, number in zip(slots, carried, strict=True):
                    number.value = _widened(self.numbers[slot.after])
        for own, number in zip(stored, carried, strict=True):
            own[0] = convert(number.value, np.dtype(np.float64))
