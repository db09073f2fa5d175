"""The fused path: one compiled kernel advances all of a process's seeds."""

from typing import Any

import numpy as np

from .base import Engine, Job, Piece, chunked

_PIECE_BYTES = 2**25
_PIECE_SEEDS = 4096


class FusedEngine(Engine):
    name = "fused"

    def __init__(self, job: Job, kernel: Any):
        super().__init__(job)
        seeds = job.own_seeds
        pieces = -(-len(seeds) // min(max(_PIECE_BYTES // job.state_bytes, 1), _PIECE_SEEDS))
        self.size = -(-len(seeds) // pieces)
        states = (job.initial_states(chunk) for chunk in chunked(seeds, self.size))
        if getattr(kernel, "takes_states", False):
            self.kernel = kernel(job.problem, job.method, states, len(seeds))
            self.key_bits = self.kernel.key_bits
            return
        parts = zip(*((state.parameters, state.key_bits) for state in states), strict=True)
        x0, self.key_bits = (np.concatenate(part)[: len(seeds)] for part in parts)
        self.kernel = kernel(job.problem, job.method, x0, self.key_bits)

    def advance(self, start: int, stop: int, probe_steps: np.ndarray) -> None:
        self.kernel.advance(start, stop, probe_steps)

    def pieces(self, *, probes: bool = False) -> list[Piece]:
        x = self.kernel.probes() if probes else self.kernel.iterates()
        return [(part, None) for part in chunked(x, self.size)]

    def snapshot(self) -> list[np.ndarray]:
        return self.joined([self.kernel.arrays])

    def restore(self, arrays: list[np.ndarray], step: int) -> None:
        self.kernel.restore([self.job.processes.share(saved) for saved in arrays])
