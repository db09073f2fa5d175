"""The small data sets that come with scikit-learn."""

from importlib.util import find_spec
from pathlib import Path

import numpy as np

from .dataset import Dataset

NAMES = ("breast_cancer", "diabetes", "digits", "iris", "wine")

_CELL_MEASUREMENTS = (
    "radius",
    "texture",
    "perimeter",
    "area",
    "smoothness",
    "compactness",
    "concavity",
    "concave points",
    "symmetry",
    "fractal dimension",
)


def read_builtin(name: str) -> Dataset:
    if name == "breast_cancer" and (dataset := _breast_cancer_without_import()):
        return dataset
    from sklearn import datasets

    bunch = getattr(datasets, f"load_{name}")()
    features = np.ascontiguousarray(bunch.data, dtype=np.float64)
    return Dataset(features, bunch.target, tuple(map(str, bunch.feature_names)))


def _breast_cancer_without_import() -> Dataset | None:
    """Importing scikit-learn takes over a second, which every default run would pay."""
    package = find_spec("sklearn")
    if package is None or package.origin is None:
        return None
    path = Path(package.origin).parent / "datasets" / "data" / "breast_cancer.csv"
    if not path.is_file():  # The location is not part of scikit-learn's public interface.
        return None
    rows = np.loadtxt(path, delimiter=",", skiprows=1)
    names = tuple(
        statistic.format(measurement)
        for statistic in ("mean {}", "{} error", "worst {}")
        for measurement in _CELL_MEASUREMENTS
    )
    return Dataset(rows[:, :-1].copy(), rows[:, -1].astype(np.int64), names)
