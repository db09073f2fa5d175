import subprocess
import sys
from pathlib import Path

import sgdjax as sj

PACKAGE = Path(sj.__file__).parent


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


def test_it_ships_its_type_marker():
    assert (PACKAGE / "py.typed").is_file()
