"""Writes the folder 0.1.0, which is never to be written again by newer code.

With that release installed, and its checkout (commit 649bbc7) in RELEASE:
python tests/release/record.py RELEASE
"""

import importlib.metadata
import inspect
import json
import re
import sys
import tempfile
from pathlib import Path

import programs

import sgdjax as sj
from sgdjax.cli.parser import build_parser

# Users receive these, and do not build them.
RECEIVED = {"Comparison", "Result", "State", "Study", "Sweep", "Cost", "Decomposition", "Tradeoff"}
RECEIVED |= {"Bound", "Prediction", "HypothesesNotMet", "NoOptimum", "Method", "Sampler"}


def arguments(function):
    """Each as its name, its kind and, if that is a plain value, its default."""
    found = []
    for each in inspect.signature(function).parameters.values():
        default = "required" if each.default is each.empty else repr(each.default)
        if not each.name.startswith("_") and each.name != "self":
            found.append(f"{each.name} {each.kind.name} {'any' if '<' in default else default}")
    return found


def names():
    spaces = {"": sj} | {f"{name}.": each for name, each in vars(sj).items() if name in sj.__all__}
    return {
        prefix + name: None if name in RECEIVED or not callable(each) else arguments(each)
        for prefix, space in spaces.items()
        if inspect.ismodule(space)
        for name, each in ((name, getattr(space, name)) for name in space.__all__)
    }


def attributes(thing, manual):
    """Those that the manual or the class's docstring names."""
    text, found = manual + (type(thing).__doc__ or ""), {}
    for name in dir(thing):
        if not name.startswith("_") and re.search(rf"[.`]{name}\b|  {name}[:,]|, {name}:", text):
            is_method = inspect.isfunction(getattr(type(thing), name, None))
            found[name] = arguments(getattr(type(thing), name)) if is_method else None
    return found


def main(release):
    assert importlib.metadata.version("sgdjax") == "0.1.0"
    pages = [release / "README.md", *release.glob("docs/*.md"), *release.glob("notebooks/*.ipynb")]
    manual = "".join(page.read_text() for page in pages if page.name != "contributing.md")
    with tempfile.TemporaryDirectory() as folder:
        surface = {
            "names": names(),
            "attributes": {
                kind: attributes(thing, manual) for kind, thing in programs.results().items()
            },
            "flags": programs.flags(build_parser()),
            "json": sorted(programs.json_fields(Path(folder))),
            "printed": programs.printed_forms(),
            "rows": programs.rows(),
        }
    text = json.dumps(surface, indent=1)
    one_line = re.sub(r"\n {3,}|\n  (?=[\]}])", " ", text)
    (programs.RECORDED / "surface.json").write_text(one_line + "\n")
    for name in programs.programs():
        with programs.program(name) as program:
            program.study(checkpoint=programs.RECORDED / f"{name}.study")
    programs.default_metrics(checkpoint=programs.RECORDED / "default-metrics.study")
    with programs.program("sgd") as program:
        program.study(backend="general").save(programs.RECORDED / "saved.study")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
