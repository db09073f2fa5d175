"""`load_data`: check the options and pick the reader for a source."""

import os
import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from ..base.errors import named
from . import builtin
from .dataset import Dataset
from .files import first_lines, format_suffix, origin_of
from .libsvm import looks_like_libsvm, read_libsvm
from .npz import read_npz
from .scaling import standardized

if TYPE_CHECKING:
    import pandas as pd

# For each format: the kind of source that like= must match, and the options that apply.
_FORMATS = {
    "built-in data set": ("array", ()),
    "LIBSVM file": ("LIBSVM file", ()),
    "NumPy archive": ("array", ("target", "columns")),
    "DataFrame": ("table", ("target", "columns", "decimal")),
    "table": ("table", ("target", "columns", "decimal", "header")),
}


def load_data(
    source: "str | os.PathLike[str] | pd.DataFrame",
    *,
    target: str | int | None = None,
    columns: Sequence[str | int] | None = None,
    like: Dataset | None = None,
    standardize: bool = False,
    drop_missing: bool = False,
    header: bool | None = None,
    decimal: Literal[".", ","] | None = None,
) -> Dataset:
    """Load examples as float64 features and their targets.

    Args:
        source: A built-in name ("breast_cancer", "diabetes", "digits", "iris", "wine"), a pandas
            DataFrame, or the path of a LIBSVM, CSV, TSV or .npz file. Text files may be
            compressed as .gz, .bz2 or .xz.
        target: A table's column of targets, by name or position; an archive's array, by name.
        columns: The columns or arrays that become features; by default all but the target.
            A column of text becomes one 0/1 feature for each category.
        like: Training data whose columns, encoding, target and scaling this source is to get.
        standardize: Give every feature mean 0 and population standard deviation 1. A constant
            feature becomes 0.
        drop_missing: Drop the rows with a missing target or feature instead of refusing them.
        header: Whether a table's first row names its columns, where the file leaves it unclear.
        decimal: A table's decimal mark, where the file leaves it unclear.

    Raises:
        FileNotFoundError: `source` is neither a file nor a built-in name.
        ValueError: The data or an option is unusable. The message says where and why.

    Example:
        >>> load_data("iris", standardize=True)
        Dataset(150 rows, 4 features, standardized)
    """
    columns = _checked_columns(columns)
    _check_options(target, like, standardize, header, decimal)
    source, form = _identify(source, expects_table=target is not None)
    _check_fit(form, like, target=target, columns=columns, header=header, decimal=decimal)
    scaling = None if like is None else like._preparation.scaling

    if form == "built-in data set":
        dataset = builtin.read_builtin(str(source))
    elif form == "LIBSVM file":
        dataset = read_libsvm(
            Path(source), like, drop_missing, centred=standardize or bool(scaling)
        )
    elif form == "NumPy archive":
        dataset = read_npz(Path(source), target, columns, like, drop_missing)
    else:
        from . import encoding, table

        asked = [target, *(columns or ()), like and like._preparation.target]
        if form == "DataFrame":
            cells = table.from_frame(source, asked, decimal)
        else:
            names = [name for name in asked if isinstance(name, str)]
            cells = table.from_file(Path(source), names, header, decimal, like)
        dataset = encoding.encode(cells, target, columns, like, drop_missing)

    if like is None:
        return standardized(dataset, None) if standardize else dataset
    if dataset.features.shape[1] != like.features.shape[1]:
        raise ValueError(
            f"{origin_of(source)} has {dataset.features.shape[1]:,} features where "
            f"{named('like')} has {like.features.shape[1]:,}; arrays carry no column names, so "
            "save the same columns."
        )
    dataset = replace(dataset, feature_names=like.feature_names)
    return standardized(dataset, scaling) if scaling else dataset


def _is_column(value: object) -> bool:
    return isinstance(value, str | Integral) and not isinstance(value, bool)


def _checked_columns(columns: object) -> list[str | int] | None:
    if columns is None:
        return None
    listed = list(columns) if isinstance(columns, Iterable) and not isinstance(columns, str) else []
    if not listed or not all(map(_is_column, listed)):
        raise ValueError(f"columns={columns!r} must be a list of names or positions, like ['age'].")
    return listed


def _check_options(
    target: object, like: object, standardize: bool, header: object, decimal: object
) -> None:
    if target is not None and not _is_column(target):
        raise ValueError(f"target={target!r:.60} must be one column's name or position.")
    if header is not None and not isinstance(header, bool):
        raise ValueError(f"header={header!r} must be True, False or None; a title needs no option.")
    if decimal not in (None, ".", ","):
        raise ValueError(f"decimal={decimal!r} must be '.', ',' or None.")
    if like is not None and not isinstance(like, Dataset):
        raise ValueError(f"like={like!r:.60} must be what load_data returned for the training set.")
    if like is not None and standardize and like._preparation.scaling is None:
        raise ValueError(
            "standardize=True, but the data in like= is not standardized; "
            "load the training set with standardize=True, or neither."
        )


def _check_fit(form: str, like: Dataset | None, **options: object) -> None:
    kind, accepted = _FORMATS[form]
    for name, value in options.items():
        if value is not None and name not in accepted:
            shown = named(name, value if isinstance(value, bool) else repr(value))
            raise ValueError(f"{shown} does not apply to a {form}; leave it out.")
    if like is not None and like._preparation.kind != kind:
        raise ValueError(
            f"source is a {form}, whose columns cannot be matched to the {like._preparation.kind} "
            f"in {named('like')}; save both in the same format."
        )


def _identify(source: Any, expects_table: bool) -> tuple[Any, str]:
    """The source, as a Path if it is a file, and its key in `_FORMATS`."""
    # Whoever holds a DataFrame has imported pandas already.
    if "pandas" in sys.modules and isinstance(source, sys.modules["pandas"].DataFrame):
        return source, "DataFrame"
    if not isinstance(source, str | os.PathLike):
        raise ValueError(
            f"source is of type {type(source).__name__}; pass a built-in name, a path or a pandas "
            "DataFrame. Arrays need no loading: give them to a problem directly."
        )
    if source in builtin.NAMES:
        return source, "built-in data set"
    path = Path(os.path.expanduser(source))
    if not path.exists():
        raise FileNotFoundError(
            f"{origin_of(source)} is neither a file nor a built-in name; check the path, or use "
            f"one of {', '.join(builtin.NAMES)}."
        )
    if not path.is_file():
        what = "a directory" if path.is_dir() else "not a regular file"
        raise ValueError(f"{origin_of(source)} is {what}; pass the path of a data file.")
    if path.stat().st_size == 0:
        raise ValueError(f"{origin_of(source)} is empty; pass a file with data.")

    suffix = format_suffix(path)
    if suffix == ".npz":
        return path, "NumPy archive"
    if suffix in (".csv", ".tsv"):
        return path, "table"
    lines = first_lines(path)
    if looks_like_libsvm(lines):
        return path, "LIBSVM file"
    # LIBSVM rows without features are bare labels, and a test file may hold nothing else.
    has_cells = any(re.search(r"\S[\s,;|]+\S", line.partition("#")[0]) for line in lines)
    return path, "table" if expects_table or has_cells else "LIBSVM file"
