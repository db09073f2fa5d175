"""A table's cells as they came, from a delimited file or a DataFrame."""

import csv
from array import array
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd

from .cells import MISSING, name_key
from .dataset import Dataset
from .files import first_lines, open_text, origin_of
from .layout import Layout, find_layout, split_rows


@dataclass(frozen=True)
class RawTable:
    names: Sequence[str]
    columns: Sequence[pd.Series]
    decimal: str | None
    # For messages: the source, and where the row at a position is to be found in it.
    origin: str
    place: Callable[[int], str]


def from_frame(frame: pd.DataFrame, asked: Collection[object], decimal: str | None) -> RawTable:
    if len(frame) == 0:
        raise ValueError("source is a DataFrame without rows; pass one with data.")
    for position, label in enumerate(frame.columns):
        if isinstance(label, int) and label != position and label in asked:
            raise ValueError(
                f"{label} could be a position or the label of the DataFrame's column at position "
                f"{position}; give target= and columns= labels as strings, like '{label}'."
            )
    names = [str(name).strip() for name in frame.columns]
    columns = [column for _, column in frame.items()]
    return RawTable(names, columns, decimal, "the DataFrame", lambda row: f"row {frame.index[row]}")


def from_file(
    path: Path,
    asked: Collection[str],
    header: bool | None,
    decimal: str | None,
    like: Dataset | None,
) -> RawTable:
    origin = origin_of(path)
    try:
        layout = find_layout(first_lines(path), origin, asked, header, decimal)
        lines, widest = _survey(path, layout, origin)
        frame = _read(path, layout, widest, like)
    except (csv.Error, pd.errors.ParserError) as error:
        raise ValueError(
            f"{origin} cannot be split into cells ({str(error).strip()}); "
            "look for a quotation mark that is not closed."
        ) from None
    if not lines.all():
        frame, lines = frame[lines > 0], lines[lines > 0]

    names = layout.header or [""] * layout.width
    kept = [at for at, name in enumerate(names) if name or frame[at].notna().any()]
    # pandas and R save their row labels as a first column without a name.
    if layout.header and names[0] in ("", "Unnamed: 0") and kept[0] == 0 and frame[0].is_unique:
        kept = kept[1:]
    names = [names[at] or f"x{position}" for position, at in enumerate(kept)]
    if like is not None and layout.header is None:
        if len(names) != len(like._preparation.header):
            raise ValueError(
                f"{origin} has no header and {len(names)} columns, where the training table has "
                f"{len(like._preparation.header)}; give both files the same columns, or a header."
            )
        names = list(like._preparation.header)
    columns = [frame[at] for at in kept]
    return RawTable(names, columns, layout.decimal, origin, lambda row: f"line {lines[row]}")


def _survey(path: Path, layout: Layout, origin: str) -> tuple[np.ndarray, int]:
    """Each row's line (0 if the row is empty), which pandas does not keep, and the most cells."""
    lines, widest = array("q"), layout.width
    with open_text(path) as text:
        for line, row in islice(split_rows(text, layout.separator), layout.rows_before_data, None):
            lines.append(line if any(map(str.strip, row)) else 0)
            if len(row) > layout.width:
                widest = max(widest, len(row))
                if extra := "".join(row[layout.width :]).strip():
                    raise ValueError(
                        f"{origin}, line {line}: {extra[:40]!r} lies beyond the table's "
                        f"{layout.width} columns; name every column in the header, and put "
                        f"quotation marks around cells that contain {layout.separator!r}."
                    )
    if not any(lines):
        raise ValueError(f"{origin} has a header but no rows of data.")
    return np.array(lines), widest


def _read(path: Path, layout: Layout, widest: int, like: Dataset | None) -> pd.DataFrame:
    text_columns = {}
    if like is not None:
        # A category such as "01" must stay text even if the test file has no other.
        keys = {name_key(column.name) for column in like._preparation.columns if column.categories}
        if like.targets.dtype.kind == "U":
            keys.add(name_key(str(like._preparation.target)))
        names = layout.header or like._preparation.header
        text_columns = {at: str for at, name in enumerate(names) if name_key(name) in keys}
    with open_text(path) as text:
        for _ in islice(split_rows(text, layout.separator), layout.rows_before_data):
            pass
        return pd.read_csv(
            text,
            sep=layout.separator,
            decimal=layout.decimal or ".",
            header=None,
            names=range(widest),
            dtype=text_columns,
            na_values=MISSING,
            keep_default_na=False,
            skip_blank_lines=False,
            skipinitialspace=True,
            low_memory=False,
        )
