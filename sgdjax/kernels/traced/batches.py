"""The code for the marks: a batch's scores, slopes and rows, and SVRG's and SAGA's bookkeeping.

x is stored as a padded vector for each class; a problem with one score has one class. A number for
each draw is stored by slot, class and seed, with seeds running fastest.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from ...base import hashing
from ..draws import BLOCK, Draws, layout
from ..llvm import elementwise as xp
from ..llvm.program import INDEX, Array, Program
from ..llvm.values import Value
from ..losses import LossWriter
from ..recipe import Recipe

PASS_ROWS = 16  # that a full gradient takes at a time


class Batches(Draws):
    """`first` is the step's first draw within the block; the step's writer sets it."""

    first: Value

    def __init__(self, program: Program, recipe: Recipe, group: int, first_seed: Value):
        self.size, self.classes = recipe.sampler.batch_size, recipe.classes
        self.steps = max(BLOCK // self.size, 1)
        super().__init__(program, recipe, group, first_seed, self.steps * self.size)
        self.lanes, self.dtype = layout(recipe)[0], recipe.dtype
        loss = recipe.loss.read(program.loss_numbers, recipe.dtype)
        self.loss = LossWriter(program, loss, recipe.classes)

    def _zero(self, lanes: int, dtype: Any = None) -> Value:
        return self.program.constant(0, dtype or self.dtype, lanes)

    def _dot(self, point: Array, row: Array) -> Value:
        """Lane by lane. The padding of a point may hold anything, even NaN."""
        program, lanes = self.program, self.lanes
        last = self.padded - lanes
        is_inside = program.constant(np.arange(last, self.padded) < self.recipe.width, np.bool_)
        total = xp.where(is_inside, point.load(last, lanes), 0)
        sums = [program.variable(total * row.load(last, lanes).astype(self.dtype))]

        def add(offset: Any, turn: int) -> None:
            entries = row.load(offset, lanes).astype(self.dtype)
            sums[turn].value = xp.fma(point.load(offset, lanes), entries, sums[turn].value)

        looped = last // (4 * lanes) * 4 * lanes
        if looped:
            sums.append(program.variable(self._zero(lanes)))
            with program.loop(0, looped, 4 * lanes) as offset:
                for turn in range(4):
                    add(offset + turn * lanes, turn % 2)
        for rest in range(looped, last, lanes):
            add(rest, 0)
        return sum((each.value for each in sums[1:]), sums[0].value)

    def _dots(self, count: int, pair: Callable[[Value], tuple[Array, Array]], out: Array) -> None:
        """The scores of `count` pairs of a point and a row, for every class."""
        program, lanes = self.program, self.lanes
        parts = program.scratch(self.dtype, count * lanes)
        with program.loop(0, self.classes) as label:
            with program.loop(0, count) as index:
                point, row = pair(index)
                parts[index * lanes] = self._dot(point + label * self.padded, row)
            found = [parts.load(index * lanes, lanes) for index in range(count)]
            out[label * count] = xp.lane_sums(found)

    def _examples(self, slot: Value) -> tuple[Value, Value | None]:
        index = (self.first + slot) * self.group
        weights = self.weights.load(index, self.group) if self.recipe.has_weights else None
        return self.targets.load(index, self.group), weights

    def _at(self, numbers: Array, slot: Any) -> Array:
        return numbers + slot * (self.classes * self.group)

    def prefetch(self, slot: Any, seed: Value, offset: Value) -> None:
        self.row(self.first + slot + self.lookahead, seed).prefetch(offset)

    def scores(self, points: Array, stride: int, out: Array) -> None:
        """At a point for each seed, which lie `stride` apart."""
        program = self.program
        with program.loop(0, self.size) as slot:

            def pair(seed: Value) -> tuple[Array, Array]:
                if self.prefetches and self.size > 1:
                    with program.loop(0, self.padded, 64 // program.values.dtype.itemsize) as line:
                        self.prefetch(slot, seed, line)
                return points + seed * stride, self.row(self.first + slot, seed)

            self._dots(self.group, pair, self._at(out, slot))

    def slopes(self, scores: Array, out: Array) -> None:
        with self.program.loop(0, self.size) as slot:
            self.loss.slopes(self._at(scores, slot), *self._examples(slot), self._at(out, slot))

    def reweighted(self, numbers: Array, out: Array) -> None:
        with self.program.loop(0, self.size) as slot:
            weights = self.row_weights(self.first + slot)
            with self.program.loop(0, self.classes * self.group, self.group) as index:
                self._at(out, slot)[index] = (
                    self._at(numbers, slot).load(index, self.group) * weights
                )

    def mean_loss(self, scores: Array) -> Value:
        total = self.program.variable(self._zero(self.group))
        with self.program.loop(0, self.size) as slot:
            targets, weights = self._examples(slot)
            losses = self.loss.values(self._at(scores, slot), targets)
            if self.recipe.has_row_weights:
                losses = losses * self.row_weights(self.first + slot)
            total.value += (losses if weights is None else losses * weights) * (1 / self.size)
        return total.value

    def combined(self, numbers: Array, seed: Value, label: Value) -> Callable[[Value], Value]:
        """What gives a seed's sum of rows times their numbers, at an offset."""
        program, own = self.program, numbers + (label * self.group + seed)
        factor, row = own[0], self.row(self.first, seed)

        def at(offset: Value) -> Value:
            total = program.variable(factor * row.load(offset, self.lanes).astype(self.dtype))
            with program.loop(1, self.size) as slot:
                entries = self.row(self.first + slot, seed).load(offset, self.lanes)
                total.value = xp.fma(
                    self._at(own, slot)[0], entries.astype(self.dtype), total.value
                )
            return total.value

        return at

    def changes(self, fresh: Array, out: Array, *, writes: bool) -> None:
        program, classes = self.program, self.classes
        with program.loop(0, self.size) as slot, program.loop(0, self.group) as seed:
            table = program.table + (self.first_seed + seed) * (self.recipe.length * classes)
            rows = self.rows + ((self.first + slot) * self.group + seed)
            table.prefetch(rows[self.lookahead * self.group].astype(INDEX) * classes)
            entries = table + rows[0].astype(INDEX) * classes
            with program.loop(0, classes) as label:
                index = (slot * classes + label) * self.group + seed
                out[index] = fresh[index] - entries[label]
                if writes:
                    entries[label] = fresh[index]

    def coin(self, step: Value) -> Value:
        pairs = self.program.key_bits.load(self.first_seed * 2, 2 * self.group)
        key: Any = tuple(pairs.shuffle(range(word, 2 * self.group, 2)) for word in range(2))
        return hashing.random_bits(key, step.astype(np.uint32), hashing.NOISE)[0].astype(np.float32)

    def full_gradient(self, point: Array, out: Array, numbers: Array, sums: Array) -> None:
        """One seed's mean loss gradient. `numbers` and the float64 `sums` are working memory."""
        program, lanes, length = self.program, self.lanes, self.recipe.length
        targets, weights = (program.scratch(self.dtype, PASS_ROWS) for _ in range(2))
        with program.loop(0, self.classes * self.padded, lanes) as offset:
            sums[offset] = self._zero(lanes, np.float64)
        with program.loop(0, length, PASS_ROWS) as first:

            def place(index: Any) -> Value:
                return xp.minimum(first + index, length - 1)

            def row(index: Any) -> Array:
                return program.values + place(index) * self.padded

            with program.loop(0, PASS_ROWS) as index:
                weight = program.constant(1, self.dtype)
                weight = program.weights[place(index)] if self.recipe.has_weights else weight
                weights[index] = xp.where(first + index < length, weight, 0)
                targets[index] = program.targets[place(index)]
            self._dots(PASS_ROWS, lambda index: (point, row(index)), numbers)
            self.loss.slopes(
                numbers, targets.load(0, PASS_ROWS), weights.load(0, PASS_ROWS), numbers
            )
            with program.loop(0, self.classes) as label:
                slopes = [numbers[label * PASS_ROWS + index] for index in range(PASS_ROWS)]
                with program.loop(0, self.padded, lanes) as offset:
                    total, own = self._zero(lanes), sums + (label * self.padded + offset)
                    for turn, slope in enumerate(slopes):
                        entries = row(turn).load(offset, lanes).astype(self.dtype)
                        total = xp.fma(slope, entries, total)
                    own[0] = own.load(0, lanes) + total.astype(np.float64)
        with program.loop(0, self.classes * self.padded, lanes) as offset:
            out[offset] = sums.load(offset, lanes) * (1 / length)
