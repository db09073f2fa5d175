"""The estimate that decides whether a study fits."""

import tracemalloc

import numpy as np
import pytest

import sgdjax as sj
from sgdjax.engines import base
from tests.toy import FEATURES, KEY, REAL

DENSE, SPARSE = (sj.LeastSquares(FEATURES, REAL, storage=each) for each in ("dense", "sparse"))
ONE_STEP = {"steps": 1, "at": [1], "metrics": ["objective"]}
STUDIES = {
    "array metric": (DENSE, 1, {"steps": 40, "metrics": {"many": lambda x: x.repeat(50)}}),
    "sparse kernel's rows": (SPARSE, 2**13, ONE_STEP),
    "sparse kernel's block": (SPARSE, 1, ONE_STEP | {"seeds": 4000}),
    "records": (DENSE, 1, {"steps": 40, "seeds": 4000}),
}


@pytest.mark.parametrize("name", STUDIES)
def test_the_estimate_is_near_what_numpy_allocates(name, monkeypatch):
    problem, size, options = STUDIES[name]
    method, estimates = sj.SGD(0.01, sampler=sj.WithReplacement(size)), []
    monkeypatch.setattr(base, "require_memory", lambda needed, *_: estimates.append(needed))
    sj.monte_carlo(problem, method, key=KEY, **{"seeds": 64} | options)
    tracemalloc.start()
    try:
        sj.monte_carlo(problem, method, key=KEY, **{"seeds": 64} | options)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak / 1.3 < max(estimates) < 1.5 * peak


def test_a_refusal_states_a_small_need_in_figures(monkeypatch):
    monkeypatch.setenv("SGDJAX_MEMORY_GB", "0.1")
    # Three copies of 1,000 seeds × 10,000 numbers, in float64.
    with pytest.raises(ValueError, match=r"about 0\.24 GB, above the limit of 0\.1 GB"):
        options = ONE_STEP | {"metrics": {"many": lambda x: np.zeros(10_000)}}
        sj.monte_carlo(DENSE, sj.SGD(0.01), key=KEY, seeds=1000, **options)


@pytest.mark.parametrize("setting", ["nan", "-1", "much"])
def test_a_limit_that_is_no_limit_is_refused(setting, monkeypatch):
    monkeypatch.setenv("SGDJAX_MEMORY_GB", setting)
    with pytest.raises(ValueError, match="not a positive number"):
        sj.monte_carlo(DENSE, sj.SGD(0.01), key=KEY, steps=1)


def test_a_sweep_counts_every_metric_of_every_study(monkeypatch):
    monkeypatch.setenv("SGDJAX_MEMORY_GB", "0.1")
    options = ONE_STEP | {"metrics": ["gap", {"many": lambda x: np.zeros(1000)}], "seeds": 1000}
    with pytest.raises(ValueError, match=r"20 studies of 1,000 seeds would need about 0\.16 GB"):
        sj.sweep(DENSE, sj.SGD, grid=np.linspace(0.01, 0.1, 20), key=KEY, **options)
