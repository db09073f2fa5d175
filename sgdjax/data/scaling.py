"""Standardise columns to mean 0 and population standard deviation 1."""

from dataclasses import replace
from typing import Any

import numpy as np

from ..base.errors import named
from .dataset import MAX_ENTRIES, Dataset, Scaling


def standardized(dataset: Dataset, scaling: Scaling | None) -> Dataset:
    """Apply `scaling`, or the data's own. Dense features are overwritten."""
    given = dataset.features
    features = given if isinstance(given, np.ndarray) else given.toarray()
    try:
        with np.errstate(over="raise"):
            scaling = scaling or _measure(features)
            features -= scaling.mean
            features /= scaling.deviation
    except FloatingPointError:
        raise ValueError(
            f"{named('standardize', True)} overflows float64; rescale the features with values "
            "near 1e308, or remove such values if they stand for missing ones."
        ) from None
    return replace(
        dataset,
        features=features if features is given else _as_csr(features),
        _preparation=replace(dataset._preparation, scaling=scaling),
    )


def _measure(features: np.ndarray) -> Scaling:
    low, high = features.min(axis=0), features.max(axis=0)
    # Rounding leaves a constant column a tiny deviation, so compare its extremes instead.
    constant = low == high
    mean = np.where(constant, low, features.mean(axis=0))
    # In units of the range the squares neither overflow nor vanish.
    spread = np.where(constant, 1.0, high - low)
    squares = np.zeros_like(mean)
    block_rows = max(1, 2**20 // len(mean))
    for start in range(0, len(features), block_rows):
        squares += np.square((features[start : start + block_rows] - mean) / spread).sum(axis=0)
    return Scaling(mean, np.where(constant, 1.0, spread * np.sqrt(squares / len(features))))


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
