"""The Pallas kernel, interpreted on the CPU and lowered for CUDA. No GPU is involved."""

import jax
import numpy as np
import pytest

import sgdjax as sj
from sgdjax.engines.devices import seed_mesh
from sgdjax.kernels import choice, gpu
from tests.kernels.test_kernels import (
    CASES,
    KEY,
    assert_same_paths,
    problem_of,
    run_case,
    sgd,
    study,
)


@pytest.fixture
def launches(monkeypatch):
    """Choose kernels as on a GPU, and list the launches."""
    seen, advance = [], gpu.advance
    monkeypatch.setattr(choice, "platform_of", lambda _: "gpu")
    monkeypatch.setattr(gpu, "advance", lambda *given: seen.append(given) or advance(*given))
    monkeypatch.setattr(gpu, "_DRAWS_A_SEED", 64)
    return seen


@pytest.mark.parametrize("name", ["plain", "wide", "tiny penalty"])
def test_equals_the_general_path(name, launches):
    learner, width, options, method, seeds = CASES[name]
    found = study(problem_of(learner, width, **options), method, seeds, "fused")
    assert len(launches) >= 300 // 64
    assert_same_paths(found, run_case(name, "general"))


def test_resumes_from_a_checkpoint(launches, tmp_path):
    def run(steps, **options):
        options |= {"key": KEY, "steps": steps, "at": [50], "seeds": 37, "metrics": "objective"}
        return sj.monte_carlo(problem_of(sj.Logistic, 30), sgd(), backend="fused", **options)

    run(50, checkpoint=tmp_path / "file")
    resumed = run(120, checkpoint=tmp_path / "file")
    assert resumed.resumed_from == 50
    np.testing.assert_array_equal(resumed.x, run(120).x)


@pytest.mark.parametrize(
    ("learner", "method"),
    [
        (sj.Logistic, sgd()),
        (sj.LeastSquares, sj.Averaged(sgd())),
        (sj.Huber, sj.Averaged(sgd(batch=3))),
        (sj.Hinge, sgd()),
        (sj.SquaredHinge, sgd()),
    ],
)
def test_lowers_for_cuda_without_a_matrix_product(learner, method):
    problem, mesh = problem_of(learner, 130, weighted=True), seed_mesh(jax.devices()[:1])
    kernel = gpu.PallasSGD(problem, method, np.zeros((2, 130)), np.ones((2, 2), np.uint32), mesh)
    arguments = kernel.arguments(0, 10, np.zeros(2, np.int32))
    traced = gpu.advance.trace(kernel.recipe, mesh, False, *arguments)
    assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "dot_general" not in str(traced.jaxpr)


def test_is_chosen_only_on_request(launches):
    assert study(problem_of(sj.Logistic, 30), sgd(), 37, "auto").backend == "general"
    assert not launches


@pytest.mark.parametrize(
    ("width", "momentum", "reason"), [(3, 0.5, "momentum"), (2049, 0, "2,048")]
)
def test_says_what_it_cannot_do(width, momentum, reason, launches):
    with pytest.raises(ValueError, match=f"the GPU kernel.*{reason}"):
        study(problem_of(sj.Logistic, width), sgd(momentum=momentum), 2, "fused")
