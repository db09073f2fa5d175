"""How long one run takes, without compiling and without recording."""

import time

import jax
import numpy as np

from ..base.trees import Sealed
from ..engines.base import Job
from ..engines.devices import Processes
from ..engines.pacing import Slicer
from ..methods.base import Method
from ..problems.base import Problem
from ..studies.monte_carlo import start_engine

# Anything shorter is timed several times, and the fastest counts.
_SHORT_SECONDS = 0.25
_REPEATS = 3
_ENOUGH_SECONDS = 0.01


class Clock:
    """Replays the first seed alone, so that its time is that of one run, not a share of many."""

    def __init__(
        self, problem: Problem, method: Method, start: Sealed, key: jax.Array, backend: str
    ):
        self.job = Job(problem, method, start, key, 1, Processes())
        self.engine = start_engine(self.job, backend)
        self.beginning = [np.array(array) for array in self.engine.snapshot()]
        self.no_probe = np.full(1, -1, np.int32)
        self.engine.advance(0, 1, self.no_probe)
        # A method may do real work before its first step, as SAGA does.
        self.starting = min(self._time_start() for _ in range(_REPEATS))

    def _time_start(self) -> float:
        began = time.perf_counter()
        jax.block_until_ready(self.job.initial_states(self.job.own_seeds))
        return time.perf_counter() - began

    def _replay(self, stops: np.ndarray, pace: Slicer) -> np.ndarray:
        self.engine.restore(self.beginning, 0)
        seconds = np.zeros(len(stops))
        for index, (first, stop) in enumerate(zip([0, *stops], stops, strict=False)):
            for start, end in pace.slices(int(first), int(stop)):
                began = time.perf_counter()
                self.engine.advance(start, end, self.no_probe)
                seconds[index] += time.perf_counter() - began
        return seconds

    def seconds(self, stops: np.ndarray) -> np.ndarray:
        """The time from the start to each of these increasing steps."""
        pace = Slicer(int(stops[-1]), self.job.processes, False)
        spans = self._replay(stops, pace)
        for _ in range(_REPEATS if spans.sum() < _SHORT_SECONDS else 0):
            spans = np.minimum(spans, self._replay(stops, pace))
        return self.starting + np.cumsum(spans)

    def steps_within(self, seconds: np.ndarray) -> np.ndarray:
        """How many steps fit in each of these times, if all steps take equally long."""
        steps = 1
        while (taken := self.seconds(np.array([steps]))[0] - self.starting) < _ENOUGH_SECONDS:
            steps *= 8
        return np.floor(np.maximum(seconds - self.starting, 0) * steps / taken)
