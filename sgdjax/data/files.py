"""Open a data file as text, and say in words why that failed."""

import bz2
import gzip
import lzma
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from ..base.errors import named

OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_RESAVE = (
    'save it with the UTF-8 encoding ("CSV UTF-8" in a spreadsheet), or read it with pandas and '
    "pass the DataFrame"
)


def origin_of(source: object) -> str:
    return named("source", f"'{source}'")


def format_suffix(path: Path) -> str:
    """The extension under any compression: ".csv" for "train.CSV.gz"."""
    inner = path.with_suffix("") if path.suffix.lower() in OPENERS else path
    return inner.suffix.lower()


def _is_wide(start: bytes) -> bool:
    """Without its byte-order mark, UTF-16 passes for UTF-8 with a NUL beside every letter."""
    has_mark = start.startswith((b"\xff\xfe", b"\xfe\xff"))
    return has_mark or (len(start) > 3 and not (any(start[::2]) and any(start[1::2])))


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    opener = OPENERS.get(path.suffix.lower(), open)
    try:
        with opener(path, "rt", encoding="utf-8-sig") as text:
            if _is_wide(text.buffer.peek(64)[:64]):
                raise ValueError(
                    f"{origin_of(path)} is UTF-16 or UTF-32, not UTF-8 text; {_RESAVE}."
                )
            yield text
    except UnicodeDecodeError as error:
        # Damage can garble the text before the archive's checksum is reached.
        verdict = "is" if opener is open else "is damaged or is"
        raise ValueError(
            f"{origin_of(path)} {verdict} not UTF-8 text (byte {error.object[error.start]:#04x}); "
            f"{_RESAVE}. A compressed file must end in .gz, .bz2 or .xz."
        ) from None
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        if getattr(error, "errno", None):
            raise ValueError(f"{origin_of(path)} cannot be read: {error}.") from error
        raise ValueError(
            f"{origin_of(path)} is damaged or is not a {path.suffix} archive ({error}); "
            "download or compress it again."
        ) from error


def first_lines(path: Path) -> list[str]:
    """Enough of a file to tell its format by, however long its lines are."""
    with open_text(path) as text:
        lines = [*text.readlines(1 << 17), *islice(text, 8)]
        if not any(map(str.strip, lines)) and not any(map(str.strip, text)):
            raise ValueError(f"{origin_of(path)} is empty; pass a file with data.")
    return lines
