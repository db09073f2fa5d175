"""`load_data`: pick the reader for a source."""

from pathlib import Path
from typing import Any

from sgdjax.data import builtin
from sgdjax.data.dataset import Dataset
from sgdjax.data.scaling import standardized


def load_data(
    source: Any,
    *,
    target: str | int | None = None,
    like: Dataset | None = None,
    standardize: bool = False,
) -> Dataset:
    """Load a built-in data set or a LIBSVM file."""
    if source in builtin.NAMES:
        dataset = builtin.read_builtin(source)
    else:
        from sgdjax.data.libsvm import read_libsvm

        if not Path(source).exists():
            raise FileNotFoundError(f"source='{source}' is neither a file nor a built-in name.")
        dataset = read_libsvm(Path(source), like)
    scaling = None if like is None else like._recipe.scaling
    return standardized(dataset, scaling) if standardize or scaling else dataset
