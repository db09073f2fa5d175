"""The least time that this machine could take over a step, from two tiny kernels."""

import functools
import time

import numpy as np
from contenders import Task

from sgdjax.base.precision import aligned_zeros
from sgdjax.base.threads import core_count
from sgdjax.kernels.llvm import elementwise as xp
from sgdjax.kernels.llvm.compiler import Kernel

_LANES, _CHAINS = 16, 12
_TURN = _LANES * _CHAINS


@functools.cache
def _kernel(reads: bool) -> Kernel:
    def write(program, item):
        sums = [program.variable(program.values.load(i * _LANES, _LANES)) for i in range(_CHAINS)]
        fixed = program.values.load(0, _LANES)
        with program.loop(0, program.passes), program.loop(0, program.length, _TURN) as first:
            for index, total in enumerate(sums):
                read = program.values.load(first + index * _LANES, _LANES) if reads else fixed
                total.value = xp.fma(read, fixed, total.value)
        program.sums[item * _LANES] = functools.reduce(xp.maximum, (each.value for each in sums))

    return Kernel({"values": np.float32, "sums": np.float32, "length": int, "passes": int}, write)


@functools.cache
def bytes_per_second(size: int, *, reads: bool) -> float:
    """All cores multiply and add `size` bytes again and again, read in order or from registers."""
    length, passes, cores = -(-size // (4 * _TURN)) * _TURN, 4 * 10**9 // size + 1, core_count()
    values, sums = aligned_zeros((length,), np.float32), np.zeros(cores * _LANES, np.float32)
    values[:], seconds = 1e-3, []
    for _ in range(5):
        began = time.perf_counter()
        _kernel(reads)(
            cores, length * passes, values=values, sums=sums, length=length, passes=passes
        )
        seconds.append(time.perf_counter() - began)
    return 4 * length * passes * cores / min(seconds)


def least_nanoseconds(task: Task) -> tuple[float, float]:
    """For one step of one seed: the arithmetic alone, and reading the rows alone."""
    row = task.features * np.dtype(task.dtype).itemsize
    idle = core_count() / min(task.seeds, core_count())
    # Each row meets x twice, and x shrinks once.
    arithmetic = (2 * task.batch + 1) * row / bytes_per_second(2**14, reads=False)
    reading = task.batch * row / bytes_per_second(task.rows * row, reads=True)
    return 1e9 * idle * arithmetic, 1e9 * idle * reading
