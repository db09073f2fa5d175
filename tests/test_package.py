import ast
import subprocess
import sys
from pathlib import Path

import sgdjax as sj

PACKAGE = Path(sj.__file__).parent
# A module imports only from its own line and those above it.
LAYERS = [
    "precision trees threads hashing tables compilation settings schedules sampling",
    "data",
    "problems",
    "methods",
    "metrics loop transforms",
    "kernels",
    "theory",
    "bounds predictions advice",
    "studies",
    "learning checks",
    "plot",
    "report",
    "cli __main__ __init__",
]


def test_importing_loads_nothing_heavy_and_sets_no_flag():
    script = """
import sys, jax
before = dict(jax.config.values)
import sgdjax
heavy = {"numba", "llvmlite", "pandas", "sklearn", "matplotlib", "tqdm"} & set(sys.modules)
assert not heavy, heavy
assert before == {name: jax.config.values[name] for name in before}
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def imported_layers(path):
    package = path.relative_to(PACKAGE).parts[:-1]
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = package[: len(package) - node.level + 1]
            for alias in node.names:
                yield (*base, *(node.module or alias.name).split("."))[0]


def test_imports_run_one_way():
    rank = {name: index for index, line in enumerate(LAYERS) for name in line.split()}
    for path in PACKAGE.rglob("*.py"):
        own = rank[path.relative_to(PACKAGE).parts[0].removesuffix(".py")]
        assert all(rank[name] <= own for name in imported_layers(path)), path


def test_it_ships_its_type_marker():
    assert (PACKAGE / "py.typed").is_file()
