"""Work out a delimited file's separator, title, header and decimal mark from its first lines."""

import csv
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

from ..base.errors import named
from .cells import MISSING, decimal_mark, depends_on_mark, looks_numeric, name_key

# A tie goes to the earlier one: "1,5;2,5" has decimal commas.
SEPARATORS = ("\t", ";", ",", "|")

Rows = list[list[str]]


@dataclass(frozen=True)
class Layout:
    separator: str
    rows_before_data: int
    header: list[str] | None
    width: int
    decimal: str | None


def split_rows(lines: Iterable[str], separator: str) -> Iterator[tuple[int, list[str]]]:
    """Each row with the line it starts on, which quoted line breaks set apart from its count."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    line = 1
    try:
        for row in reader:
            yield line, row
            line = reader.line_num + 1
    except csv.Error as error:
        raise csv.Error(f"line {line}: {error}") from None


def find_layout(
    lines: list[str], origin: str, names: Collection[str], header: bool | None, decimal: str | None
) -> Layout:
    """`names` are columns that the caller asked for: a row holding one of them is the header."""
    separator = _find_separator(lines, origin)
    numbered = list(split_rows(lines, separator))
    rows = [[cell.strip() for cell in row] for _, row in numbered]
    filled = [sum(map(bool, row)) for row in rows]
    if max(filled) < 2:
        raise ValueError(f"{origin} has no row with two values; it needs a target and a feature.")
    # A title fills few of the table's cells.
    enough = max(2, max(filled) // 2 + 1)
    full = [position for position, count in enumerate(filled) if count >= enough]
    if len(full) > 2 and filled[full[0]] < filled[full[1]]:
        second, third = rows[full[1]], rows[full[2]]
        if _has_number(third) and not _has_number(second):  # A title with a separator in it.
            del full[0]
    start = full[0]
    named = (position for position in full if _holds(rows[position], names))
    if header is not False and (position := next(named, None)) is not None:
        start, header = position, True
    if header is None:
        where = f"{origin}, line {numbered[start][0]}"
        header = _is_header(rows[start], [rows[position] for position in full[1:]], where)

    width = max(position for position, cell in enumerate(rows[start]) if cell) + 1
    if header:
        column_names, start = rows[start][:width], start + 1
    else:
        column_names, width = None, Counter(len(rows[at]) for at in full).most_common(1)[0][0]
        # A row of data with many gaps must not pass for a title.
        start = next(at for at, row in enumerate(rows) if at == start or _has_number(row))
    decimal = decimal or _find_decimal(numbered[start:], separator, origin)
    return Layout(separator, start, column_names, width, decimal)


def _find_separator(lines: list[str], origin: str) -> str:
    """The one that splits the most rows into the same number of cells."""

    def agreement(separator: str) -> int:
        try:
            widths = Counter(len(row) for _, row in split_rows(lines, separator) if len(row) > 1)
        except csv.Error:  # With the wrong separator a wide row is one overlong cell.
            return 0
        return max(widths.values(), default=0)

    best = max(SEPARATORS, key=agreement)
    if agreement(best) > 1:
        return best
    # Spaces come last, because they also occur inside cells.
    best = max((best, " "), key=agreement)
    if agreement(best):
        return best
    raise ValueError(
        f"{origin} has a single column, but needs a target and a feature; separate the columns "
        "with commas, semicolons or tabs."
    )


def _holds(row: list[str], names: Collection[str]) -> bool:
    return not {name_key(name) for name in names}.isdisjoint(map(name_key, row))


def _has_number(row: list[str]) -> bool:
    return any(map(looks_numeric, row))


def _is_header(row: list[str], below: Rows, where: str) -> bool:
    """A word above numbers is a name; a word that recurs below it is a category."""
    words_recur, words_above_numbers = [], False
    for position, cell in enumerate(row):
        if cell not in MISSING and not looks_numeric(cell):
            column = [other[position] for other in below if position < len(other)]
            words_recur.append(cell in column)
            words_above_numbers |= 2 * sum(map(looks_numeric, column)) > len(column)
    # pandas numbers unnamed columns 0, 1, 2, ... and saves that as the header.
    cells = [cell for cell in row if cell]
    counts_up = len(cells) > 2 and cells == [str(number) for number in range(len(cells))]
    if not _has_number(row) and (words_above_numbers or not any(words_recur)):
        return True
    if not words_above_numbers and not counts_up and (any(words_recur) or not words_recur):
        return False
    raise ValueError(
        f"{where} ({', '.join(row)[:60]}) could be column names or data; "
        f"pass {named('header', True)} or {named('header', False)}."
    )


def _find_decimal(numbered: list[tuple[int, list[str]]], separator: str, origin: str) -> str | None:
    cells = [(line, cell.strip()) for line, row in numbered for cell in row]
    if mark := decimal_mark({cell for _, cell in cells}):
        return mark
    for line, cell in cells:
        # Semicolons come from places where a point may group thousands.
        if depends_on_mark(cell) and ("," in cell or separator == ";"):
            raise ValueError(
                f"{origin}, line {line}: {cell!r} could have decimals or thousands; "
                f"say which mark starts the decimals with {named('decimal')}."
            )
    return None
