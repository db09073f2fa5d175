"""Turn a table into features and targets: pick columns, drop gaps, one-hot encode."""

import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from ..base.errors import named
from .cells import looks_numeric, name_key
from .columns import Expected, Values, read_column
from .dataset import Column, Dataset, Preparation, complete_rows
from .scaling import MAX_ENTRIES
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
    read = dict(zip(positions, values, strict=True))
    if target_at is not None:
        read[target_at] = _read_target(table, target_at, like)
    gaps = {table.names[at]: pd.isna(column) for at, column in read.items()}
    rows = complete_rows(gaps, drop_missing, table.origin, table.place)
    values = [column[rows] for column in values]

    if like is None:
        assert target_at is not None
        described = tuple(map(_describe, [table.names[at] for at in positions], values))
        preparation = Preparation("table", 1, described, table.names[target_at], tuple(table.names))
        for at, column in zip(positions, described, strict=True):
            _question(column, len(values[0]), table.origin, table.columns[at].dtype == "category")
    else:
        preparation = like._preparation
    names = tuple(name for column in preparation.columns for name in column.features)
    features = _assemble(preparation.columns, values, len(names), table.origin)
    targets: Any = None
    if target_at is not None:
        labels = read[target_at][rows]
        targets = np.array(labels, dtype=np.float64 if isinstance(labels, np.ndarray) else str)
    return Dataset(features, targets, names, preparation)


def _select(
    table: RawTable,
    target: str | int | None,
    columns: Sequence[str | int] | None,
    like: Dataset | None,
) -> tuple[int | None, list[int]]:
    """The positions of the target, if there is one, and of the feature columns."""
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
        if len(found) != 1:
            has = f"{len(found)} columns of that name" if found else "no such column"
            raise ValueError(
                f"{asked}, but {table.origin} has {has}; its {count:,} columns, counted from 0, "
                f"are {listing}."
            )
        return found[0]

    target_at: int | None = None
    if target is not None:
        target_at = find(target, named("target", repr(target)))
    elif like is not None:
        name = str(like._preparation.target)
        if by_key[name_key(name)]:
            target_at = find(name, f"{named('like')} has the target {name!r}")
            # A file to predict on often has the column, and leaves it empty.
            target_at = None if table.columns[target_at].isna().all() else target_at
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
    if target_at is not None and target_at in positions:
        raise ValueError(
            f"the target {table.names[target_at]!r} is also a feature; take it out of "
            f"{named('columns')}, or choose another {named('target')}."
        )
    used = [table.names[at] for at in [*positions, target_at] if at is not None]
    [(name, times)] = Counter(used).most_common(1)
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


def _question(column: Column, rows: int, origin: str, is_declared: bool) -> None:
    """Refuse or warn of texts that are hardly meant as categories."""
    texts, count = column.categories, len(column.categories)
    told = f"{origin}: column {column.name!r} holds {count:,} different"
    way_out = f"and each becomes a feature; leave it out with {named('columns', ...)}"
    if count > max(IDENTIFIER_CATEGORIES, rows // 2):
        raise ValueError(f"{told} texts in {rows:,} rows, like an identifier, {way_out}.")
    if count > SUSPECT_CATEGORIES and all(map(_DATE.match, texts)):
        doubt = "dates or times"
    elif count > max(SUSPECT_CATEGORIES, rows // 2):
        doubt = "texts, like an identifier"
    elif numbers := [text for text in texts if all(map(looks_numeric, text.split()))]:
        doubt = f"texts, among them numbers such as {numbers[0]!r}"
    elif len(set(map(str.casefold, texts))) < count:
        doubt = "texts, some of them short codes that differ only in case"
    else:
        return
    if not is_declared:
        remedy = "correct it, or make it a 'category' column of a DataFrame"
        warnings.warn(f"{told} {doubt}, {way_out}, {remedy}.", stacklevel=4)


def _assemble(
    columns: Sequence[Column], values: list[Values], width: int, origin: str
) -> np.ndarray:
    rows = len(values[0])
    if rows * (width - len(columns)) > MAX_ENTRIES:
        widest = max(columns, key=lambda column: len(column.categories))
        raise ValueError(
            f"{origin}: one-hot encoding would make {rows:,} x {width:,} features, over the limit "
            f"of {MAX_ENTRIES:,} added entries; merge some categories of {widest.name!r}, "
            f"or leave it out with {named('columns', ...)}."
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
        start += len(column.categories) or 1
    return features
