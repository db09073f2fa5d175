"""Standardise columns to mean 0 and population standard deviation 1."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..base.errors import named

# The most entries that standardising or one-hot encoding may fill in: 4 GB of float64.
MAX_ENTRIES = 500_000_000
# Values this many units in the last place apart may differ by rounding alone, as 0.1 + 0.2 and 0.3.
_ROUNDING = 8


class Scaling(NamedTuple):
    mean: np.ndarray
    remainder: np.ndarray  # What float64 loses of the mean of a column far from zero.
    deviation: np.ndarray

    def then(self, later: "Scaling") -> "Scaling":
        shift = self.remainder + self.deviation * (later.mean + later.remainder)
        return Scaling(self.mean, shift, self.deviation * later.deviation)


def standardized(given: Any, names: Sequence[str], scaling: Scaling | None) -> tuple[Any, Scaling]:
    """The features under `scaling`, or under their own. Dense ones are overwritten."""
    features = given if isinstance(given, np.ndarray) else given.toarray()
    try:
        with np.errstate(over="raise", divide="raise"):
            scaling = scaling or _measure(features, names)
            features -= scaling.mean
            features -= scaling.remainder
            features /= scaling.deviation
    except FloatingPointError:
        raise ValueError(
            f"{named('standardize', True)} overflows float64; rescale the features with values "
            "near 1e308 or 1e-323, or remove such values if they stand for missing ones."
        ) from None
    return features if features is given else _as_csr(features), scaling


def _measure(features: np.ndarray, names: Sequence[str]) -> Scaling:
    low, high = features.min(axis=0), features.max(axis=0)
    size = np.maximum(high, -low)
    is_blurred = (high - low <= _ROUNDING * np.spacing(size)) & ((low < high) | (size > 2**53))
    if blurred := np.flatnonzero(is_blurred).tolist():
        warnings.warn(
            f"{[names[at] for at in blurred[:8]]} vary at most in the last digit that float64 "
            "keeps. Unless they hold whole numbers, that is taken for rounding and they become 0; "
            "if the differences are real, subtract an offset before loading.",
            stacklevel=5,
        )
    for at in blurred:
        if (features[:, at] % 1).any():
            features[:, at] = high[at] = low[at]
    # In units of the range the squares neither overflow nor vanish.
    mean, spread = np.clip(features.mean(axis=0), low, high), np.where(low < high, high - low, 1)
    rows = max(1, 2**20 // len(mean))
    blocks = [features[start : start + rows] for start in range(0, len(features), rows)]
    remainder = sum((block - mean).sum(axis=0) for block in blocks) / len(features)
    # Saved studies identify their data to the bit, so a correction that is not needed is left out.
    remainder = np.where(np.abs(remainder) > 1e-11 * spread, remainder, 0)
    squares = sum(np.square((block - mean - remainder) / spread).sum(axis=0) for block in blocks)
    return Scaling(mean, remainder, np.where(squares, spread * np.sqrt(squares / len(features)), 1))


def check_room_to_centre(rows: int, width: int, non_zeros: int) -> None:
    # The column statistics cost about eight rows. A file stored nearly dense hardly grows.
    if (rows + 8) * width > max(MAX_ENTRIES, 2 * non_zeros):
        raise ValueError(
            f"{named('standardize', True)} would fill in the zeros of at least {rows:,} x "
            f"{width:,} sparse features, over the limit of {MAX_ENTRIES:,} entries; leave it out "
            "(for the training file too), and scale without centring if you need to, as "
            "sklearn.preprocessing.maxabs_scale(data.features) does."
        )


def _as_csr(features: np.ndarray) -> Any:
    """Reuses the array's memory, where SciPy's conversion would take several times as much."""
    from scipy import sparse

    rows, width = features.shape
    indices = np.tile(np.arange(width, dtype=np.int32), rows)
    matrix = sparse.csr_matrix(
        (features.ravel(), indices, np.arange(rows + 1) * width), shape=features.shape
    )
    matrix.eliminate_zeros()
    return matrix
