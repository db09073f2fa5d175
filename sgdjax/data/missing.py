"""Refuse missing values, or drop their rows."""

from collections.abc import Callable, Mapping
from functools import reduce

import numpy as np

from ..base.errors import named


def complete_rows(
    gaps: Mapping[str, np.ndarray], drop: bool, origin: str, place: Callable[[int], str]
) -> np.ndarray | slice:
    """An index of the rows to keep, given for each column the rows where it is missing."""
    gaps = {name: gap for name, gap in gaps.items() if gap.any()}
    if not gaps:
        return slice(None)
    incomplete = reduce(np.logical_or, gaps.values())
    if drop and not incomplete.all():
        return ~incomplete
    counts = [f"{gap.sum():,} in {name!r}" for name, gap in gaps.items()]
    listing = ", ".join(counts[:8]) + (", ..." if len(counts) > 8 else "")
    if incomplete.all():
        raise ValueError(
            f"{origin} has missing values in every row ({listing}); fill them in, or leave "
            f"those columns out with {named('columns', ...)}."
        )
    raise ValueError(
        f"{origin} has missing values ({listing}), the first in {place(int(incomplete.argmax()))}; "
        f"fill them in, or pass {named('drop_missing', True)} to drop "
        f"{incomplete.sum():,} of the {len(incomplete):,} rows."
    )
