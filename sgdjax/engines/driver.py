"""The one loop that takes many seeds through a run, in calls short enough to be interrupted."""

import itertools
import time
from collections.abc import Iterator, Sequence

import numpy as np

from ..base.errors import named
from ..core.metrics import probe_step
from ..kernels.choice import pick_kernel
from ..kernels.refusal import NoKernel
from .base import Engine, Job
from .fused import FusedEngine, advance_engines
from .general import GeneralEngine
from .memory import bytes_of

_SLICE_SECONDS = 0.25
# With very many chunks, each must still get enough steps to repay its call. Ctrl-C does not wait
# for the chunks that have not started.
_TURN_SECONDS = 0.02
_LONGEST_SLICE = 2**20
QUIET_SECONDS = 2.0


def require_backend(backend: str) -> None:
    if backend not in ("auto", "general", "fused"):
        raise ValueError(f"backend={backend!r} is unknown; use 'auto', 'general' or 'fused'.")


def _start_engine(job: Job, backend: str, kept: int) -> Engine:
    if backend != "general":
        try:
            if job.with_states:
                raise NoKernel("a StateMetric reads the method's memory")
            kernel = pick_kernel(
                job.problem, job.method, job.processes.own_devices, insist=backend == "fused"
            )
        except NoKernel as reason:
            if backend == "fused":
                raise ValueError(
                    f"{named('backend', repr(backend))} has no kernel for this study: {reason}. "
                    f"Use {named('backend', repr('auto'))}."
                ) from None
        else:
            declared = getattr(kernel, "seed_bytes", lambda *_: 3 * job.state_bytes)
            job.require_room(declared(job.problem, job.method), kept)
            return FusedEngine(job, kernel)
    job.require_room(job.state_bytes + job.with_probes * bytes_of(job.outline.parameters), kept)
    return GeneralEngine(job)


class Driver:
    """Advances an engine in slices of steps, each sized by how long the one before it took."""

    def __init__(self, job: Job, backend: str, kept: int = 0):
        """Refuses a job that does not fit beside the `kept` bytes of each seed's records."""
        self.job, self.engine, self.length = job, _start_engine(job, backend, kept), 1
        self.seconds = max(_SLICE_SECONDS, _TURN_SECONDS * self.engine.turns)
        self.engines = [self.engine]  # to which the engines of other methods may be added

    def _advance(self, start: int, stop: int, probes: np.ndarray) -> None:
        began = time.monotonic()
        advance_engines(self.engines, start, stop, probes)
        used = self.job.processes.largest((time.monotonic() - began) / self.seconds)
        fitting = (stop - start) / max(used, 1e-6)
        if stop - start == self.length or fitting > self.length:
            self.length = int(max(min(fitting, 16 * self.length, _LONGEST_SLICE), 1))

    def pauses(self, stops: Sequence[int], step: int = 0, progress: bool = False) -> Iterator[int]:
        """Run from `step` through the rising `stops`, pausing first and after every slice."""
        from tqdm import tqdm

        probes = np.full(len(self.engine.key_bits), -1, np.int32)
        looks = {"unit": "step", "unit_scale": True, "leave": False, "delay": QUIET_SECONDS}
        is_quiet = not (progress and self.job.processes.is_writer)
        with tqdm(total=stops[-1], initial=step, disable=is_quiet, **looks) as bar:
            yield step
            for previous, stop in itertools.pairwise([0, *stops]):
                if self.job.with_probes:
                    probes = probe_step(np, self.engine.key_bits, previous, stop)
                while step < stop:
                    start, step = step, min(step + self.length, stop)
                    self._advance(start, step, probes)
                    bar.update(step - start)
                    yield step

    def visits(self, stops: np.ndarray, progress: bool = False) -> Iterator[int]:
        """Run from the start, pausing once at each of the rising `stops`."""
        wanted = set(stops.tolist())
        return (step for step in self.pauses(sorted(wanted), 0, progress) if step in wanted)
