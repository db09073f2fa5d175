"""Work out what the user did not say about a delimited file, from its first lines."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from ..base.errors import named
from .cells import MISSING, looks_numeric, name_key
from .dataset import Given

# A tie goes to the earlier one: "1,5;2,5" has decimal commas.
SEPARATORS = ("\t", ";", ",", "|")

# By the line that each starts on.
Rows = dict[int, list[str]]


class Layout(NamedTuple):
    separator: str
    usual_width: int
    starts_with_numbers: bool
    first_line: int = 1
    header: list[str] | None = None

    def is_comment(self, row: list[str]) -> bool:
        """A row of data may begin with # too, as a colour or a spreadsheet's #N/A does."""
        return row[0].startswith(("#", "%")) and (
            len(row) != self.usual_width
            or (self.starts_with_numbers and not re.match("#N/A|###|#[A-Z/0]+[!?]", row[0]))
        )


def split_rows(lines: Iterable[str], separator: str, skip: int) -> Iterator[tuple[int, list[str]]]:
    """Each row with the line it starts on, which quoted line breaks set apart from its count."""
    if separator == " ":
        lines = (line.replace("\t", " ").strip() + "\n" for line in lines)
    # A stray quotation mark in a comment must not swallow the rows below.
    lines = (s.replace('"', "") if s[:2] == "# " and s.count('"') % 2 else s for s in lines)
    reader, line = csv.reader(lines, delimiter=separator, skipinitialspace=True), skip + 1
    for row in reader:
        yield line, row
        line = skip + reader.line_num + 1


def find_layout(lines: list[str], origin: str, names: Collection[str], given: Given) -> Layout:
    """`lines` follow the skipped ones. A row that holds one of `names` is the header."""
    separator = given.separator or _find_separator(lines, given.decimal)
    split = split_rows(lines, separator, given.skip_rows or 0)
    rows = {line: cells for line, row in split if any(cells := [cell.strip() for cell in row])}
    plain = [row for row in rows.values() if len(row) > 1 and not row[0].startswith("#")]
    widths = Counter(len(row) for row in plain or rows.values())
    width = max(widths, key=lambda each: (widths[each], each), default=0)
    layout = Layout(separator, width, _are_mostly_numbers([row[0] for row in plain]))
    top = next((line for line, row in rows.items() if row[0].partition(" ")[0] != "#"), 0)
    body = {line: row for line, row in rows.items() if line >= top and not layout.is_comment(row)}
    if width < 2 or not body:
        raise ValueError(
            f"{origin} has a single column or no rows; it needs a target and a feature. If they "
            f"are there, name what stands between them with {named('separator')}."
        )
    start, is_header = _find_start(body, width, names, given)
    first, top, header = body[start], min(body), None
    # numpy.savetxt writes the header as a comment.
    above = [_uncommented(row, separator) for line, row in rows.items() if line < top]
    above = [row for row in above if len(row) == width and not all(map(looks_numeric, row))]
    is_above = above and (is_header is False or _holds(above[-1], names) > _holds(first, names))
    if is_above and given.header is not False:
        header = above[-1]
    elif is_header if given.header is None else given.header:
        header = first[: max(at for at, cell in enumerate(first) if cell) + 1]
        del body[start]
    body = {line: row for line, row in body.items() if line >= start}
    if header is None:
        is_unclear = len(first) < width and given.skip_rows is None
        is_unclear |= is_header is None and given.header is None
    else:
        is_unclear = separator == " " and len(header) > width
        header = [""] * _have_labels(list(body.values()), len(header)) + header
    if is_unclear:
        raise ValueError(
            f"{origin}, line {start} ({', '.join(first)[:60]}) could be names, data or a title "
            f"above {width} columns; pass {named('header', True)} (with a cell for each name), "
            f"{named('header', False)} or {named('skip_rows', start)}."
        )
    return layout._replace(first_line=start + (start not in body), header=header)


def _find_separator(lines: list[str], decimal: str | None) -> str:
    """The one that splits the most rows into the same number of cells."""
    lines = [line for line in lines if not line.startswith("# ")]

    def agreement(separator: str) -> int:
        try:
            widths = Counter(len(row) for _, row in split_rows(lines, separator, 0) if len(row) > 1)
        except csv.Error:  # With the wrong separator a wide row is one overlong cell.
            return 0
        return max(widths.values(), default=0)

    best = max(SEPARATORS, key=agreement)
    own, spaces = agreement(best), agreement(" ")
    if spaces >= 2 * own:
        return " "
    # Spaces also occur inside cells, so in a close call it takes a cell of several numbers.
    if spaces > own or (spaces == own and best in ("\t", decimal)):
        for cell in (cell.strip() for _, row in split_rows(lines, best, 0) for cell in row):
            if " " in cell and all(map(looks_numeric, cell.split())) and not looks_numeric(cell):
                return " "
    return best


def _find_start(
    body: Rows, width: int, names: Collection[str], given: Given
) -> tuple[int, bool | None]:
    """The line below any title, and whether it looks like a header; None if it could be either."""
    filled = {line: sum(map(bool, row)) for line, row in body.items()}
    full = list(body)
    if given.skip_rows is None:
        # A title fills few of the table's cells.
        enough = max(2, min(max(filled.values()), width) // 2 + 1)
        full = [line for line in body if filled[line] >= enough] or full
        holders = [line for line in full if _holds(body[line], names)]
        is_lesser = len(full) > 2 and filled[full[0]] < filled[full[1]]
        if len(holders) == 1 and given.header is not False:
            full = holders
        elif is_lesser and _has_number(body[full[2]]) > _has_number(body[full[1]]):
            del full[0]
    start, below = full[0], [body[line] for line in full[1:]]
    is_header = _holds(body[start], names) or _is_header(body[start], below)
    if is_header and given.header is not False:
        return start, True
    # A row with many gaps must not pass for a title, least of all against the user's word.
    for line, row in body.items():
        is_whole = given.header is not None and len(row) >= width and any(row[1:])
        if line == start or is_whole or _has_number(row):
            break
    return line, is_header


def _uncommented(row: list[str], separator: str) -> list[str]:
    if row[0] == "#":
        return row[1:] if separator == " " else row
    return [row[0].lstrip("# "), *row[1:]]


def _holds(row: list[str], names: Collection[str]) -> bool:
    return not {name_key(name) for name in names}.isdisjoint(map(name_key, row))


def _has_number(row: list[str]) -> bool:
    return any(map(looks_numeric, row))


def _are_mostly_numbers(cells: list[str]) -> bool:
    return 2 * sum(map(looks_numeric, cells)) > len(cells)


def _have_labels(rows: list[list[str]], names: int) -> bool:
    """R writes a label before every row, and no name above the labels."""
    labels = {row[0] for row in rows if row[0].isdecimal() or not looks_numeric(row[0])}
    is_longer = all(len(row) == names + 1 for row in rows) and any(row[-1] for row in rows)
    return is_longer and len(labels) == len(rows)


def _is_header(row: list[str], below: list[list[str]]) -> bool | None:
    """A word above numbers is a name; a word that recurs below it is a category."""
    words_recur, words_above_numbers = [], False
    for position, cell in enumerate(row):
        if cell not in MISSING and not looks_numeric(cell):
            column = [other[position] for other in below if position < len(other)]
            words_recur.append(cell in column)
            words_above_numbers |= _are_mostly_numbers(column)
    # pandas numbers unnamed columns 0, 1, 2, ... and saves that as the header.
    cells = [cell for cell in row if cell]
    counts_up = len(cells) > 2 and cells == [str(number) for number in range(len(cells))]
    if not _has_number(row) and (words_above_numbers or not any(words_recur)):
        return True
    if not words_above_numbers and not counts_up and (any(words_recur) or not words_recur):
        return False
    return None
