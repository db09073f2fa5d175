"""Cutting a long run into short calls, so that it can show progress and be interrupted."""

import time
from collections.abc import Iterator
from typing import Any

from .devices import Processes

_SLICE_SECONDS = 0.25
# With very many chunks, each must still get enough steps to repay its call. Ctrl-C does not wait
# for the chunks that have not started.
_TURN_SECONDS = 0.02
_QUIET_SECONDS = 2.0
_LONGEST_SLICE = 2**20


class Slicer:
    def __init__(self, total: int, processes: Processes, show: bool, turns: int = 1):
        self.seconds = max(_SLICE_SECONDS, _TURN_SECONDS * turns)
        self.total, self.processes, self.length = total, processes, 1
        self.show = show and processes.is_writer
        self.began = time.monotonic()
        self.bar: Any = None

    def slices(self, start: int, stop: int) -> Iterator[tuple[int, int]]:
        """Pieces of start..stop, each sized by how long the caller took over the one before."""
        while start < stop:
            end, before = min(start + self.length, stop), time.monotonic()
            yield start, end
            used = self.processes.largest((time.monotonic() - before) / self.seconds)
            fitting = (end - start) / max(used, 1e-6)
            if end - start == self.length or fitting > self.length:
                self.length = int(max(min(fitting, 16 * self.length, _LONGEST_SLICE), 1))
            start = end
            self._report(start)

    def _report(self, step: int) -> None:
        if self.bar is not None:
            self.bar.update(step - self.bar.n)
        elif self.show and step < self.total and time.monotonic() - self.began > _QUIET_SECONDS:
            from tqdm import tqdm

            self.bar = tqdm(
                total=self.total, initial=step, unit="step", unit_scale=True, leave=False
            )

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()
