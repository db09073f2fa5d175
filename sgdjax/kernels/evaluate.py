"""The mean loss and its gradient at many iterates at once, in float64.

Recording can cost more than stepping, so one pass over the data serves a vector of seeds and
both results.
"""

from typing import Any

import numpy as np

from ..base.precision import notes, to_host
from ..base.threads import core_count
from ..problems.linear import Linear
from ..problems.rows import SparseRows
from .llvm import elementwise as xp
from .llvm.compiler import Kernel, aligned_zeros, cached
from .llvm.program import Program
from .llvm.values import Value
from .recipe import LossCode, loss_numbers, power_of_two_above

# Rows that share each load of x, and whose losses overlap in the pipeline.
_DENSE_ROWS, _SPARSE_ROWS = 8, 4
# A block of rows stays in the cache for all seeds. Summing by blocks also keeps the last digits.
_BLOCK = 64
_TEAM_BYTES = 2**20
_SPARSE_BELOW = 0.2


class _Writer:
    """Writes the code that adds a block of rows to the results of one vector of seeds."""

    def __init__(self, program: Program, vector: Value, lanes: int, is_sparse: bool):
        self.program, self.lanes, self.is_sparse = program, lanes, is_sparse
        first = vector * program.width * lanes
        self.x, self.gradient = program.x + first, program.gradients + first
        self.losses = program.losses + vector * lanes

    def each_entry(self, rows: list[Value], visit: Any) -> None:
        """Call visit(offset of the column, {position in `rows`: entry}) on all entries."""
        program = self.program
        if not self.is_sparse:
            starts = [program.values + row * program.width for row in rows]
            with program.loop(0, program.width) as column:
                entries = {index: start[column] for index, start in enumerate(starts)}
                visit(column * self.lanes, entries)
            return
        for index, row in enumerate(rows):
            with program.loop(program.starts[row], program.starts[row + 1]) as entry:
                offset = program.columns[entry].astype(np.uint64) * self.lanes
                visit(offset, {index: program.values[entry].astype(np.float64)})

    def write(self, block: Value, loss: Any, with_gradient: bool) -> None:
        program, lanes = self.program, self.lanes
        zero, count = (
            program.constant(0, np.float64, lanes),
            (_DENSE_ROWS, _SPARSE_ROWS)[self.is_sparse],
        )

        def add_scores(offset: Value, entries: dict[int, Value]) -> None:
            weights = self.x.load(offset, lanes)
            for index, entry in entries.items():
                scores[index].value = xp.fma(weights, entry, scores[index].value)

        def add_gradient(offset: Value, entries: dict[int, Value]) -> None:
            total = self.gradient.load(offset, lanes)
            for index, entry in entries.items():
                total = xp.fma(slopes[index], entry, total)
            self.gradient[offset] = total

        partial = program.variable(zero)
        with program.loop(block, xp.minimum(block + _BLOCK, program.length), count) as first:
            rows = [xp.minimum(first + index, program.length - 1) for index in range(count)]
            scores, slopes = [program.variable(zero) for _ in rows], []
            self.each_entry(rows, add_scores)
            for index, row in enumerate(rows):
                share = xp.where(first + index < program.length, program.shares[row], 0)
                score, target = scores[index].value, program.targets[row].spread(lanes)
                partial.value = xp.fma(share, loss.value(xp, score, target), partial.value)
                slopes.append(share * loss.slope(xp, score, target))
            if with_gradient:
                self.each_entry(rows, add_gradient)
        self.losses[0] = self.losses.load(0, lanes) + partial.value


@cached
def _kernel(
    code: LossCode, lanes: int, stored: np.dtype, is_sparse: bool, with_gradient: bool
) -> Kernel:
    def write_team(program: Program, processes: Value) -> None:
        loss = code.read(program.loss_numbers, np.float64)
        first, last = ((processes + end) * program.vectors // program.teams for end in range(2))
        with program.loop(0, program.length, _BLOCK) as block, program.loop(first, last) as vector:
            _Writer(program, vector, lanes, is_sparse).write(block, loss, with_gradient)

    floats = ("targets", "shares", "loss_numbers", "x", "gradients", "losses")
    arguments: dict[str, Any] = dict.fromkeys(floats, np.float64) | {"values": stored}
    arguments |= dict.fromkeys(("starts", "columns"), np.uint32)
    arguments |= dict.fromkeys(("length", "width", "vectors", "teams"), int)
    return Kernel(arguments, write_team)


def _data_arguments(problem: Linear) -> dict[str, np.ndarray]:
    rows, length = problem.rows, problem.num_examples
    columns: Any = ()
    starts: Any = ()
    if isinstance(rows, SparseRows):
        # Widened inside the kernel, since a float64 copy would be as large as the whole matrix.
        values = np.asarray(notes(rows.values).get("original", rows.values))
        values = values if values.dtype == np.float32 else values.astype(np.float64, copy=False)
        columns, starts = rows.columns, rows.starts
    else:
        values = problem.linear_model().matrix
        if np.count_nonzero(values) < min(_SPARSE_BELOW * values.size, 2**31):
            owners, columns = np.nonzero(values)
            values, starts = values[owners, columns], np.searchsorted(owners, np.arange(length + 1))
    weights = np.ones(length) if problem.stored_weights is None else to_host(problem.stored_weights)
    return {
        "values": np.ascontiguousarray(values),
        "columns": np.ascontiguousarray(columns, np.int32).view(np.uint32),
        "starts": np.ascontiguousarray(starts, np.int32).view(np.uint32),
        "targets": np.ascontiguousarray(to_host(problem.stored_targets)),
        "shares": weights / length,
        "loss_numbers": loss_numbers(problem.loss),
    }


def losses_and_gradients(
    problem: Linear, x: np.ndarray, with_gradient: bool
) -> tuple[np.ndarray, np.ndarray]:
    """For each row of x, the mean loss and (if asked, else zeros) its gradient. No penalties."""
    cache = notes(problem)
    if "evaluation" not in cache:
        cache["evaluation"] = _data_arguments(problem)
    data = cache["evaluation"]
    seeds, width = x.shape
    lanes = min(16, power_of_two_above(-(-seeds // core_count())))
    items = -(-seeds // lanes)
    interleaved, gradients = (aligned_zeros((items, width, lanes), np.float64) for _ in range(2))
    interleaved[:] = np.resize(x, (items, lanes, width)).transpose(0, 2, 1)
    losses = np.zeros(items * lanes)
    # A team of vectors makes one pass over the data, and is small enough to stay in the cache.
    fitting = max(_TEAM_BYTES // (16 * width * lanes), 1)
    teams = min(-(-items // (fitting * core_count())) * core_count(), items)
    layout = (data["values"].dtype, len(data["starts"]) > 0)
    _kernel(LossCode.of(problem.loss), lanes, *layout, with_gradient)(
        teams,
        seeds * (data["values"].size + 64 * problem.num_examples),
        x=interleaved,
        gradients=gradients,
        losses=losses,
        length=problem.num_examples,
        width=width,
        vectors=items,
        teams=teams,
        **data,
    )
    return losses[:seeds], gradients.transpose(0, 2, 1).reshape(-1, width)[:seeds]
