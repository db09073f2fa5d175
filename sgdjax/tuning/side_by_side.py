"""Which settings of a sweep run side by side, so that few seeds still fill vectors and cores."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ..base.threads import core_count
from ..core.loop import epoch_length
from ..engines.devices import Processes, checked_devices
from ..kernels.choice import pick_kernel
from ..kernels.host import LARGEST_GROUP, is_on_host
from ..kernels.refusal import NoKernel
from ..methods.base import Method
from ..problems.base import Problem

# Their states are all in memory at once.
_STATE_BYTES = 2**28
# With a few groups for each core, the last one to finish keeps the others waiting only briefly.
_GROUPS_A_CORE = 5


def runs_together(
    problem: Problem,
    methods: Sequence[Method],
    plans: list[dict[str, Any]],
    options: dict[str, Any],
) -> Iterator[list[int]]:
    """The methods' indices, in runs that share a plan and a CPU kernel. Others go alone."""
    mesh = Processes.of(checked_devices(options["devices"])).own_devices

    def kind(index: int) -> tuple[Any, ...]:
        """First how many such studies may run together."""
        kernel = None
        if options["backend"] != "general":
            with contextlib.suppress(NoKernel):
                kernel = pick_kernel(problem, methods[index], mesh, insist=False)
        if kernel is None or not is_on_host(kernel):
            return (1,)
        groups = -(-int(options["seeds"]) // LARGEST_GROUP)
        fitting = _STATE_BYTES // (options["seeds"] * kernel.seed_bytes(problem, methods[index]))
        size = max(min(_GROUPS_A_CORE * core_count() // groups, int(fitting)), 1)
        plan = [np.ravel(each).tolist() for each in plans[index].values()]
        return size, kernel, plan, epoch_length(problem, methods[index])

    for (size, *_), alike in itertools.groupby(range(len(methods)), kind):
        while indices := list(itertools.islice(alike, size)):
            yield indices
