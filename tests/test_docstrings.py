"""The example in every docstring runs, and prints what it says."""

import doctest
import importlib
import inspect
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sgdjax as sj

PACKAGE = Path(sj.__file__).parent
FILES = [path for path in sorted(PACKAGE.rglob("*.py")) if ">>> " in path.read_text("utf-8")]
# Users receive these and do not build them, or their examples stand with another name.
WITHOUT_EXAMPLE = {
    *("Advice", "Audit", "Batch", "Comparison", "Constants", "Dataset", "Exact", "Optimum"),
    *("Problem", "Report", "Result", "Sampler", "State", "Study", "Sweep", "Verdict", "Cost"),
    *("Decomposition", "Tradeoff", "Prediction", "HypothesesNotMet", "NoOptimum"),
}


@pytest.fixture(scope="module")
def given():
    """What docs/reference.md says that the examples assume."""
    data, key = sj.load_data("breast_cancer", standardize=True), jax.random.key(0)
    problem = sj.Logistic(data.features, data.targets, l2=0.01)
    study = sj.monte_carlo(problem, sj.SGD(0.005), key=key, steps=1000)
    modules = {"sj": sj, "jax": jax, "jnp": jnp, "np": np, "optax": optax}
    return modules | {"data": data, "key": key, "problem": problem, "study": study}


@pytest.mark.slow
@pytest.mark.parametrize("path", FILES, ids=lambda path: str(path.relative_to(PACKAGE)))
def test_the_examples_run(path, given, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = importlib.import_module(
        ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)
    )
    runner, report = doctest.DocTestRunner(), []
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        for found in doctest.DocTestFinder().find(module, globs=given):
            runner.run(found, out=report.append)
    assert not report, "".join(report)
    assert runner.tries == path.read_text("utf-8").count(">>> ")


def public():
    for name in sj.__all__:
        space = getattr(sj, name)
        yield from (
            [getattr(space, each) for each in space.__all__] if inspect.ismodule(space) else [space]
        )


def test_every_main_name_has_an_example():
    names = [each.__name__ for each in public() if ">>> " not in each.__doc__]
    assert set(names) <= WITHOUT_EXAMPLE
