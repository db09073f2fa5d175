"""The files that a command writes, none of which may take the place of the user's data."""

import argparse
import io
import json
import sys
import textwrap
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from ..base.tables import Table, plain_values, printable
from ..storage.archive import replacing, writable_path
from ..storage.fingerprints import versions
from .page import html_page

if TYPE_CHECKING:
    from matplotlib.axes import Axes

JSON_VERSION = 1
_WRAPPER = textwrap.TextWrapper(100, break_long_words=False, break_on_hyphens=False)
# A checkpoint needs no suffix to protect other files: it refuses whatever it did not write.
_SUFFIXES = {
    "plot": (".png", ".svg", ".pdf"),
    "html": (".html", ".htm"),
    "json": (".json",),
    "save": (".study",),
    "checkpoint": None,
}


def _is_same(one: Path, other: Path) -> bool:
    return one == other or (one.exists() and other.exists() and one.samefile(other))


class Outputs:
    """Checks every path when it is made, so that no run is lost to a typing mistake."""

    def __init__(self, options: argparse.Namespace):
        self.prints_json = options.json == "-"
        self.given = {
            flag: each for flag in _SUFFIXES if (each := vars(options).get(flag)) is not None
        }
        self.paths: dict[str, Path] = {}
        inputs = {"the data": options.file, "the test file": options.test}
        taken = {what: Path(each).expanduser().resolve() for what, each in inputs.items() if each}
        for flag, given in self.given.items():
            if flag == "json" and self.prints_json:
                continue
            path, suffixes = writable_path(flag, given), _SUFFIXES[flag]
            for what, other in taken.items():
                if _is_same(path, other):
                    raise ValueError(f"--{flag} {given!r} is also {what}; choose another name.")
            is_named_well = suffixes is None or path.suffix.lower() in suffixes
            if suffixes and not is_named_well and (flag == "plot" or path.exists()):
                harm = "is not a kind of image" if flag == "plot" else "would replace another file"
                raise ValueError(
                    f"--{flag} {given!r} {harm}; use a name that ends in {' or '.join(suffixes)}."
                )
            self.paths[flag] = taken[f"the file of --{flag}"] = path
        self.sentences: list[str] = []
        self.tables: list[Table] = []

    def _print(self, text: str) -> None:
        # A console without Unicode shows an escape for γ, where `print` would fail.
        encoding = sys.stdout.encoding or "utf-8"
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)

    def tell(self, sentences: list[str]) -> None:
        self.sentences = [printable(each) for each in sentences]
        if not self.prints_json:
            self._print("".join(f"{_WRAPPER.fill(each)}\n" for each in self.sentences))

    def show(self, table: Table) -> None:
        self.tables.append(table)
        if not self.prints_json:
            self._print(f"{table}\n")

    def _write(self, flag: str, contents: bytes) -> None:
        with replacing(self.paths[flag]) as file:
            file.write(contents)

    def finish(
        self, title: str, draw: "Callable[[Axes], Axes]", results: Mapping[str, object]
    ) -> None:
        """Write the plot that `draw` makes on an axis, the page, and the JSON."""
        text = json.dumps(plain_values({"version": JSON_VERSION, **results}), indent=1)
        if self.prints_json:
            self._print(text)
        elif "json" in self.paths:
            self._write("json", f"{text}\n".encode())
        if {"plot", "html"} & set(self.paths):
            self._write_pictures(title, draw)
        if self.paths and not self.prints_json:
            self._print(printable(f"Wrote {', '.join(self.given[flag] for flag in self.paths)}"))

    def _write_pictures(self, title: str, draw: "Callable[[Axes], Axes]") -> None:
        from matplotlib.figure import Figure

        figure = Figure(figsize=(8, 5.5), dpi=130, layout="constrained")
        ax = draw(figure.add_subplot())

        def rendered(form: str) -> bytes:
            buffer = io.BytesIO()
            figure.savefig(buffer, format=form)
            return buffer.getvalue()

        if "plot" in self.paths:
            self._write("plot", rendered(self.paths["plot"].suffix.lower()[1:]))
        if "html" in self.paths:
            footer = ", ".join(f"{name} {number}" for name, number in versions().items())
            description = f"A plot of {ax.get_ylabel()} against {ax.get_xlabel()}"
            page = html_page(
                title, self.sentences, self.tables, rendered("svg"), description, footer
            )
            self._write("html", page.encode())
