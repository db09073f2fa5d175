"""Which rows to hold out."""

import jax
import numpy as np

from ..base import hashing
from ..base.errors import named
from ..base.settings import number

_BINS = 10
# Numbers are taken for classes if each comes this many times on average.
_REPEATS = 4


def held_out_rows(targets: np.ndarray | None, holdout: float, key: jax.Array) -> np.ndarray:
    """Evenly spaced rows of an order that is sorted by class and random within each."""
    if targets is None:
        raise ValueError("the data has no targets to split by; load a file that has them.")
    share, length = float(number("holdout", holdout, positive=True, below=1)), len(targets)
    labels, strata = np.unique(targets, return_inverse=True)
    has_classes = targets.dtype.kind != "f" and len(labels) <= _BINS
    has_classes |= targets.dtype.kind not in "iuf" or length >= _REPEATS * len(labels)
    if not has_classes:
        strata = np.searchsorted(np.sort(strata), strata) * _BINS // length
    counters = np.arange(length, dtype=np.uint32)
    words = np.asarray(hashing.bits_of_key(key))[:, None]
    lots, shifts = hashing.random_bits((words[0], words[1]), counters, hashing.PERMUTATION)
    size, is_held = round(share * length), np.zeros(length, bool)
    places = (np.arange(size) * length + int(shifts[0]) % length) // max(size, 1)
    is_held[np.lexsort((lots, strata))[places]] = True
    if has_classes:
        first = np.unique(strata, return_index=True)[1]
        is_held[first[np.bincount(strata, ~is_held) == 0]] = False
    if is_held.all() or not is_held.any():
        raise ValueError(
            f"{named('holdout', f'{share:g}')} of {length:,} rows leaves one part empty; try 0.2."
        )
    return is_held
