"""The fused path: one compiled kernel advances all of a process's seeds."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from ..base import hashing
from ..base.threads import core_count
from ..core.loop import is_initialiser
from ..kernels.host import HostKernel, advance_together, is_on_host
from .base import Engine, Job, Piece, chunked

_PIECE_BYTES = 2**25
_PIECE_SEEDS = 4096
_FULL_GROUP = 8


def _starts(job: Job, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Each seed's x0 and key."""
    seeds, x0 = job.own_seeds, job.start.open()
    if is_initialiser(x0) or str(jax.random.key_impl(job.key)) != "threefry2x32":
        states = (job.initial_states(chunk) for chunk in chunked(seeds, size))
        parts = zip(*((state.parameters, state.key_bits) for state in states), strict=True)
        x0, key_bits = (np.concatenate(part)[: len(seeds)] for part in parts)
        return x0, key_bits
    # This is `fold_in`, which would take longer to compile than many studies take to run.
    key = np.asarray(hashing.bits_of_key(job.key))[:, None]
    key_bits = np.stack(hashing.threefry((key[0], key[1]), np.zeros_like(seeds), seeds), axis=1)
    x0 = np.asarray(job.problem.begin(x0, job.key)[0])
    return np.broadcast_to(x0, (len(seeds), *x0.shape)), key_bits


def advance_engines(
    engines: Sequence[Engine], start: int, stop: int, probe_steps: np.ndarray
) -> None:
    """Advance the engines of several jobs on the same seeds. CPU kernels share their calls."""
    kernels = []
    for engine in engines:
        if isinstance(engine, FusedEngine) and isinstance(engine.kernel, HostKernel):
            kernels.append(engine.kernel)
        else:
            engine.advance(start, stop, probe_steps)
    advance_together(kernels, start, stop, probe_steps)


class FusedEngine(Engine):
    name = "fused"

    def __init__(self, job: Job, kernel: Any):
        super().__init__(job)
        seeds = job.own_seeds
        pieces = -(-len(seeds) // min(max(_PIECE_BYTES // job.state_bytes, 1), _PIECE_SEEDS))
        self.size = -(-len(seeds) // pieces)
        x0, self.key_bits = _starts(job, self.size)
        # Alone, few seeds are spread over all cores. Beside others they rather fill their vectors.
        most = -(-len(seeds) // _FULL_GROUP) if job.shares_cores else core_count()
        cores = [min(most, core_count())] * is_on_host(kernel)
        self.kernel = kernel(job.problem, job.method, x0, self.key_bits, *cores)

    def advance(self, start: int, stop: int, probe_steps: np.ndarray) -> None:
        self.kernel.advance(start, stop, probe_steps)

    def pieces(self, *, probes: bool = False) -> list[Piece]:
        x = self.kernel.probes() if probes else self.kernel.iterates()
        return [(part, None) for part in chunked(x, self.size)]

    def snapshot(self) -> list[np.ndarray]:
        return self.joined([self.kernel.arrays])

    def restore(self, arrays: list[np.ndarray], step: int) -> None:
        self.kernel.restore([self.job.processes.share(saved) for saved in arrays])
