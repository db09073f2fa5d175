"""What `load_data` returns, and what it remembers so that a test file can match."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, overload

import numpy as np

if TYPE_CHECKING:
    from scipy.sparse import csr_matrix

# The most entries that standardising or one-hot encoding may fill in: 4 GB of float64.
MAX_ENTRIES = 500_000_000


@dataclass(frozen=True)
class Column:
    """A column of a table: numeric, or one feature for each of its categories."""

    name: str
    categories: tuple[str, ...] | None = None


@dataclass(frozen=True, eq=False)
class Scaling:
    mean: np.ndarray
    deviation: np.ndarray


@dataclass(frozen=True, eq=False)
class Preparation:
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
        targets: A NumPy array with one number or string label an example.
        feature_names: A sequence with one name a column of `features`.
    """

    features: "np.ndarray | csr_matrix"
    targets: np.ndarray
    feature_names: Sequence[str]
    _preparation: Preparation = field(default_factory=Preparation)

    def __repr__(self) -> str:
        rows, width = self.features.shape
        notes = [f"{rows:,} rows", f"{width:,} features"]
        if hasattr(self.features, "nnz"):
            notes.append(f"{self.features.nnz:,} non-zeros")
        if self._preparation.scaling is not None:
            notes.append("standardized")
        return f"Dataset({', '.join(notes)})"


class NumberedNames(Sequence[str]):
    """Names such as "x1", made on demand because a sparse file can have a billion features."""

    def __init__(self, numbers: range) -> None:
        self._numbers = numbers

    def __len__(self) -> int:
        return len(self._numbers)

    @overload
    def __getitem__(self, position: int) -> str: ...
    @overload
    def __getitem__(self, position: slice) -> Sequence[str]: ...
    def __getitem__(self, position: int | slice) -> str | Sequence[str]:
        if isinstance(position, slice):
            return NumberedNames(self._numbers[position])
        return f"x{self._numbers[position]}"

    def __eq__(self, other: object) -> bool:
        if isinstance(other, NumberedNames):
            return self._numbers == other._numbers
        if isinstance(other, list | tuple):
            return len(self) == len(other) and list(self) == list(other)
        return NotImplemented

    def __repr__(self) -> str:
        if len(self) <= 6:
            return repr(list(self))
        return f"[{self[0]!r}, {self[1]!r}, ..., {self[-1]!r}]"
