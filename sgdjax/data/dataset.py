"""What the readers share: the options for a table, the result, and the rule for missing values."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import jax
import numpy as np

from ..base.errors import named
from .holdout import held_out_rows
from .scaling import Scaling, standardized

if TYPE_CHECKING:
    from scipy.sparse import csr_matrix


class Given(NamedTuple):
    """What the user said about a table. Only what is None is guessed."""

    separator: str | None
    skip_rows: int | None
    header: bool | None
    decimal: str | None


class Column(NamedTuple):
    """A column of a table: numeric, or one feature for each of its categories."""

    name: str
    categories: tuple[str, ...] = ()

    @property
    def features(self) -> list[str]:
        return [f"{self.name}={category}" for category in self.categories] or [self.name]


class Preparation(NamedTuple):
    """How a source became features, which `like=` repeats on another source."""

    kind: Literal["array", "LIBSVM file", "table"] = "array"
    first_index: int = 1
    columns: tuple[Column, ...] = ()
    target: str | None = None
    header: tuple[str, ...] = ()
    scaling: Scaling | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """Examples ready for a problem, as `load_data` returns them.

    Attributes:
        features: One float64 row an example. A SciPy CSR matrix from a LIBSVM file, else a
            NumPy array.
        targets: A NumPy array with one number or string label an example. None if the file,
            read with `like=`, has no targets.
        feature_names: A sequence with one name a column of `features`.
    """

    features: "np.ndarray | csr_matrix"
    targets: np.ndarray
    feature_names: Sequence[str]
    _preparation: Preparation = field(default_factory=Preparation)

    def __repr__(self) -> str:
        rows, width = self.features.shape
        stored = f", {self.features.nnz:,} non-zeros" if hasattr(self.features, "nnz") else ""
        scaled = ", standardized" if self._preparation.scaling else ""
        return f"Dataset({rows:,} rows, {width:,} features{stored}{scaled})"

    def _scaled(self, scaling: Scaling | None) -> "Dataset":
        features, scaling = standardized(self.features, self.feature_names, scaling)
        preparation = self._preparation._replace(scaling=scaling)
        return replace(self, features=features, _preparation=preparation)

    def split(self, holdout: float, *, key: jax.Array) -> tuple["Dataset", "Dataset"]:
        """A training part and a held-out one, each with the same mix of classes or target sizes.

        Standardized data is scaled anew from the training part alone, so that nothing leaks.

        Args:
            holdout: the share of the rows to hold out. Every class keeps a row for training.

        Examples:
            >>> train, test = sj.load_data("iris", standardize=True).split(0.2, key=key)
            >>> test
            Dataset(30 rows, 4 features, standardized)
        """
        is_held = held_out_rows(self.targets, holdout, key)
        train, test = (
            replace(self, features=self.features[rows], targets=self.targets[rows])
            for rows in (~is_held, is_held)
        )
        if (before := self._preparation.scaling) is None:
            return train, test
        features, scaling = standardized(train.features, self.feature_names, None)
        whole = self._preparation._replace(scaling=before.then(scaling))
        return (
            replace(train, features=features, _preparation=whole),
            replace(test._scaled(scaling), _preparation=whole),
        )


class NumberedNames(Sequence[str]):
    """Names such as "x1", made on demand because a sparse file can have a billion features."""

    def __init__(self, numbers: range) -> None:
        self._numbers = numbers

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, position: int | slice) -> Any:
        if isinstance(position, slice):
            return NumberedNames(self._numbers[position])
        return f"x{self._numbers[position]}"

    def __eq__(self, other: object) -> bool:
        if isinstance(other, NumberedNames):
            return self._numbers == other._numbers
        return isinstance(other, list | tuple) and len(self) == len(other) and [*self] == [*other]

    def __repr__(self) -> str:
        if len(self) <= 6:
            return repr(list(self))
        return f"[{self[0]!r}, {self[1]!r}, ..., {self[-1]!r}]"


def complete_rows(
    gaps: Mapping[str, np.ndarray], drop: bool, origin: str, place: Callable[[int], str]
) -> np.ndarray | slice:
    """An index of the rows to keep, given for each column the rows where it is missing."""
    counts = [f"{gap.sum():,} in {name!r}" for name, gap in gaps.items() if gap.any()]
    if not counts:
        return slice(None)
    incomplete = reduce(np.logical_or, gaps.values())
    if drop and not incomplete.all():
        return ~incomplete
    where = "every row" if incomplete.all() else f"{incomplete.sum():,} of {len(incomplete):,} rows"
    listing = ", ".join(counts[:8]) + (", ..." if len(counts) > 8 else "")
    raise ValueError(
        f"{origin} has missing values in {where} ({listing}), the first in "
        f"{place(int(incomplete.argmax()))}; fill them in, leave those columns out, or pass "
        f"{named('drop_missing', True)} to drop those rows."
    )
