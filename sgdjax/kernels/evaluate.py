"""The mean loss and its gradient at many iterates at once, in float64.

Recording can cost more than stepping, so one pass over the data serves a vector of seeds and
both results.
"""

from typing import Any

import numpy as np

from ..precision import notes
from ..problems.host import HostLinear
from ..problems.rows import is_sparse
from ..threads import core_count
from . import elementwise as xp
from .compiler import Kernel, aligned_zeros, cached
from .program import Program
from .recipe import LossCode, loss_numbers, power_of_two_above
from .values import Value

_ROWS = 4  # rows that share each load of x, and whose losses overlap in the pipeline
_PARTIAL_SUM = 256  # rows summed before they join the total, which keeps its last digits
_SPARSE_BELOW = 0.2


def _write(
    program: Program, item: Value, code: LossCode, lanes: int, sparse: bool, with_gradient: bool
) -> None:
    loss, zero = code.read(program.loss_numbers, np.float64), program.constant(0, np.float64, lanes)
    x, gradient = (array + item * program.width * lanes for array in (program.x, program.gradients))

    def each_entry(rows: list[Value], visit: Any) -> None:
        """Call visit(offset of the column, {position in `rows`: entry}) on all entries."""
        if not sparse:
            starts = [program.values + row * program.width for row in rows]
            with program.loop(0, program.width) as column:
                visit(column * lanes, {index: start[column] for index, start in enumerate(starts)})
            return
        for index, row in enumerate(rows):
            with program.loop(program.starts[row], program.starts[row + 1]) as entry:
                visit(
                    program.columns[entry].astype(np.uint64) * lanes, {index: program.values[entry]}
                )

    def add_scores(offset: Value, entries: dict[int, Value]) -> None:
        weights = x.load(offset, lanes)
        for index, entry in entries.items():
            scores[index].value = xp.fma(weights, entry, scores[index].value)

    def add_gradient(offset: Value, entries: dict[int, Value]) -> None:
        total = gradient.load(offset, lanes)
        for index, entry in entries.items():
            total = xp.fma(slopes[index], entry, total)
        gradient[offset] = total

    total = program.variable(zero)
    with program.loop(0, program.length, _PARTIAL_SUM) as block:
        partial = program.variable(zero)
        with program.loop(block, xp.minimum(block + _PARTIAL_SUM, program.length), _ROWS) as first:
            rows = [xp.minimum(first + index, program.length - 1) for index in range(_ROWS)]
            scores = [program.variable(zero) for _ in rows]
            each_entry(rows, add_scores)
            slopes = []
            for index, row in enumerate(rows):
                share = xp.where(first + index < program.length, program.shares[row], 0)
                score, target = scores[index].value, program.targets[row].spread(lanes)
                partial.value = xp.fma(share, loss.value(xp, score, target), partial.value)
                slopes.append(share * loss.slope(xp, score, target))
            if with_gradient:
                each_entry(rows, add_gradient)
        total.value += partial.value
    program.losses[item * lanes] = total.value


@cached
def _kernel(*description: Any) -> Kernel:
    floats = ("values", "targets", "shares", "loss_numbers", "x", "gradients", "losses")
    arguments: dict[str, Any] = dict.fromkeys(floats, np.float64)
    arguments |= {"starts": np.uint32, "columns": np.uint32, "length": int, "width": int}
    return Kernel(arguments, lambda program, item: _write(program, item, *description))


def _matrix_arguments(host: HostLinear) -> dict[str, np.ndarray]:
    matrix, nothing = host.matrix, np.zeros(0, np.uint32)
    if is_sparse(matrix):
        values, columns, starts = matrix.data, matrix.indices, matrix.indptr
    elif np.count_nonzero(matrix) < min(_SPARSE_BELOW * matrix.size, 2**31):
        rows, columns = np.nonzero(matrix)
        values, starts = matrix[rows, columns], np.searchsorted(rows, np.arange(host.length + 1))
    else:
        return {"values": np.ascontiguousarray(matrix), "columns": nothing, "starts": nothing}
    columns, starts = (
        np.ascontiguousarray(part, np.int32).view(np.uint32) for part in (columns, starts)
    )
    return {"values": values, "columns": columns, "starts": starts}


def losses_and_gradients(
    host: HostLinear, x: np.ndarray, with_gradient: bool
) -> tuple[np.ndarray, np.ndarray]:
    """For each row of x, the mean loss and (if asked, else zeros) its gradient. No penalties."""
    cache = notes(host)
    if "matrix" not in cache:
        cache["matrix"] = _matrix_arguments(host)
    seeds, width = x.shape
    lanes = min(16, power_of_two_above(-(-seeds // core_count())))
    items = -(-seeds // lanes)
    interleaved, gradients = (aligned_zeros((items, width, lanes), np.float64) for _ in range(2))
    interleaved[:] = np.resize(x, (items, lanes, width)).transpose(0, 2, 1)
    losses = np.zeros(items * lanes)
    _kernel(LossCode.of(host.loss), lanes, len(cache["matrix"]["starts"]) > 0, with_gradient)(
        items,
        seeds * (cache["matrix"]["values"].size + 64 * host.length),
        targets=np.ascontiguousarray(host.targets),
        shares=host.shares,
        loss_numbers=loss_numbers(host.loss),
        x=interleaved,
        gradients=gradients,
        losses=losses,
        length=host.length,
        width=width,
        **cache["matrix"],
    )
    return losses[:seeds], gradients.transpose(0, 2, 1).reshape(-1, width)[:seeds]
