"""Running compiled kernels on all cores."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ...base.threads import core_count, on_all_cores

_THREAD_WORK, _PART_WORK = 1e6, 2e8


class Call(NamedTuple):
    function: Callable[..., None]
    items: int
    work: float
    words: list[int]
    # A running part holds its code and arrays itself, since a second Ctrl-C abandons it.
    held: object


def run_together(calls: Sequence[Call]) -> None:
    """Share the items of independent calls out over the cores."""
    work, parts = sum(call.work for call in calls), []
    if work <= _THREAD_WORK:
        for call in calls:
            call.function(0, call.items, *call.words)
        return
    # Many short parts keep unequal cores busy, and Ctrl-C waits only for those under way.
    wanted = math.ceil(work / (_PART_WORK * core_count())) * core_count()
    for call in calls:
        count = min(call.items, math.ceil(wanted * (call.work / work)))
        edges = [call.items * part // count for part in range(count + 1)]
        parts += [(call, first, last) for first, last in itertools.pairwise(edges)]
    on_all_cores(lambda part: part[0].function(*part[1:], *part[0].words), parts)
