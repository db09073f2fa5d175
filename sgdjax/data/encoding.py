"""Turn a table into features and targets: pick columns, drop gaps, one-hot encode."""

import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np
import pandas as pd

from ..base.errors import named
from .cells import name_key
from .columns import Expected, Values, read_column
from .dataset import MAX_ENTRIES, Column, Dataset, Preparation
from .missing import complete_rows
from .table import RawTable

# Above this many categories, a column that differs in most rows is taken for an identifier.
IDENTIFIER_CATEGORIES = 1000
# Above this many, such a column or one of dates gets a warning.
SUSPECT_CATEGORIES = 20

_DATE = re.compile(r"\d{4}-\d\d\b|\d{1,4}([-/. ])(\d\d?|[A-Za-z]{3,9})\1\d{1,4}|\d\d?:\d\d\b")


def encode(
    table: RawTable,
    target: str | int | None,
    columns: Sequence[str | int] | None,
    like: Dataset | None,
    drop_missing: bool,
) -> Dataset:
    target_at, positions = _select(table, target, columns, like)
    kinds: Sequence[Expected] = [None] * len(positions)
    if like is not None:
        kinds = [column.categories or "numbers" for column in like._preparation.columns]
    values = [read_column(table, at, kind) for at, kind in zip(positions, kinds, strict=True)]
    labels = _read_target(table, target_at, like)

    gaps = zip([*positions, target_at], map(pd.isna, [*values, labels]), strict=True)
    rows = complete_rows(
        {table.names[at]: gap for at, gap in gaps}, drop_missing, table.origin, table.place
    )
    values, labels = [column[rows] for column in values], labels[rows]

    if like is None:
        described = tuple(map(_describe, [table.names[at] for at in positions], values))
        preparation = Preparation(
            "table", columns=described, target=table.names[target_at], header=tuple(table.names)
        )
        _refuse_identifiers(described, len(labels), table.origin)
        for at, column in zip(positions, described, strict=True):
            if not isinstance(table.columns[at].dtype, pd.CategoricalDtype):
                _warn_of_suspect(column, len(labels), table.origin)
    else:
        preparation = like._preparation
    features = _assemble(preparation.columns, values, table.origin)
    targets = np.array(labels, dtype=np.float64 if isinstance(labels, np.ndarray) else str)
    names = tuple(name for column in preparation.columns for name in _feature_names(column))
    return Dataset(features, targets, names, preparation)


def _select(
    table: RawTable,
    target: str | int | None,
    columns: Sequence[str | int] | None,
    like: Dataset | None,
) -> tuple[int, list[int]]:
    """The positions of the target and of the feature columns."""
    by_key = defaultdict(list)
    for position, name in enumerate(table.names):
        by_key[name_key(name)].append(position)
    count = len(table.names)
    listing = ", ".join(map(repr, table.names[:20])) + (", ..." if count > 20 else "")

    def find(wanted: str | int, asked: str) -> int:
        if isinstance(wanted, str):
            close = by_key[name_key(wanted)]
            found = [at for at in close if table.names[at] == wanted] or close
        else:
            found = [wanted % count] if -count <= wanted < count else []
        if not found:
            raise ValueError(
                f"{asked}, but {table.origin} has no such column; its {count:,} "
                f"columns, counted from 0, are {listing}."
            )
        if len(found) > 1:
            raise ValueError(
                f"{asked}, but {table.origin} has {len(found)} columns of that "
                "name; give each column its own."
            )
        return found[0]

    if target is not None:
        target_at = find(target, named("target", repr(target)))
    elif like is not None:
        name = str(like._preparation.target)
        target_at = find(name, f"{named('like')} has the target {name!r}")
    else:
        raise ValueError(
            f"{table.origin} is a table, so it needs {named('target')}: a position such as -1 for "
            f"the last column, or one of {listing}."
        )
    chosen = [find(name, f"{named('columns')} lists {name!r}") for name in columns or ()]
    if like is not None:
        needed = [column.name for column in like._preparation.columns]
        positions = [find(name, f"{named('like')} needs {name!r}") for name in needed]
        if chosen and set(chosen) != set(positions):
            raise ValueError(f"columns={columns!r} differs from those of like=; leave it out.")
    else:
        positions = chosen or [at for at in range(count) if at != target_at]

    if not positions:
        raise ValueError(f"{table.origin} has no column besides the target; add a feature.")
    if target_at in positions:
        raise ValueError(
            f"the target {table.names[target_at]!r} is also a feature; take it out of "
            f"{named('columns')}, or choose another {named('target')}."
        )
    uses = Counter(table.names[at] for at in [*positions, target_at])
    name, times = uses.most_common(1)[0]
    if times > 1:
        raise ValueError(
            f"{table.origin}: the column {name!r} occurs {times} times; give each column its own "
            f"name, and list it once in {named('columns')}."
        )
    return target_at, positions


def _read_target(table: RawTable, position: int, like: Dataset | None) -> Values:
    if like is not None:
        is_text = like.targets.dtype.kind == "U"
        labels = tuple(np.unique(like.targets).tolist()) if is_text else ()
        return read_column(table, position, labels or "numbers")
    dtype = table.columns[position].dtype
    numbered = isinstance(dtype, pd.CategoricalDtype) and dtype.categories.dtype.kind in "biuf"
    return read_column(table, position, "numbers" if numbered else None)


def _describe(name: str, values: Values) -> Column:
    if isinstance(values, np.ndarray):
        return Column(name)
    return Column(name, tuple(values.categories[np.unique(values.codes)].tolist()))


def _feature_names(column: Column) -> list[str]:
    if column.categories is None:
        return [column.name]
    return [f"{column.name}={category}" for category in column.categories]


def _width(column: Column) -> int:
    return len(column.categories) if column.categories else 1


def _refuse_identifiers(columns: Sequence[Column], rows: int, origin: str) -> None:
    for column in columns:
        if _width(column) > max(IDENTIFIER_CATEGORIES, rows // 2):
            raise ValueError(
                f"{origin}: column {column.name!r} has {_width(column):,} different texts in "
                f"{rows:,} rows, like an identifier, and each would become a feature; "
                f"list the other columns in {named('columns', ...)}."
            )


def _warn_of_suspect(column: Column, rows: int, origin: str) -> None:
    if _width(column) <= SUSPECT_CATEGORIES:
        return
    if all(map(_DATE.match, column.categories or ())):
        kind, remedy = "dates or times", "turn it into numbers"
    elif _width(column) > rows // 2:
        kind, remedy = "texts, like an identifier", "make it a 'category' column"
    else:
        return
    warnings.warn(
        f"{origin}: column {column.name!r} holds {_width(column):,} different {kind}, and each "
        f"becomes a feature; leave it out with {named('columns', ...)}, or {remedy} in a "
        "DataFrame.",
        stacklevel=4,
    )


def _assemble(columns: Sequence[Column], values: Sequence[Values], origin: str) -> np.ndarray:
    rows, width = len(values[0]), sum(map(_width, columns))
    if rows * (width - len(columns)) > MAX_ENTRIES:
        widest = max(columns, key=_width)
        raise ValueError(
            f"{origin}: one-hot encoding would make {rows:,} x {width:,} features, over the limit "
            f"of {MAX_ENTRIES:,} added entries; column {widest.name!r} has {_width(widest):,} "
            f"categories, so merge them or leave it out with {named('columns', ...)}."
        )
    features = np.zeros((rows, width))
    start = 0
    for column, cells in zip(columns, values, strict=True):
        if isinstance(cells, np.ndarray):
            features[:, start] = cells
        else:
            codes = cells.set_categories(column.categories).codes.astype(np.intp)
            seen = np.flatnonzero(codes >= 0)  # A category unseen in training sets no feature.
            features[seen, start + codes[seen]] = 1
        start += _width(column)
    return features
