"""The Pallas kernel and the general path on a GPU, against the optax loop there.

    python benchmarks/gpu.py

It stops with an error if the kernel leaves the general path, or the loop reaches another objective.
"""

from typing import Any

import jax
import numpy as np
from contenders import L2, STEP_SIZE, Task, general, optax_loop, ours, recording_optax_loop
from timing import print_table, ratio, require_same_objective, timed

import sgdjax as sj

SMALL, LONG = Task(569, 30, 512, 20_000), Task(32_561, 123, 512, 50_000)
SHORT = LONG.but(steps=5_000)
FUSED = (
    SMALL,
    LONG,
    Task(5_000, 784, 256, 10_000),
    SHORT.but(seeds=16_384),
    SHORT.but(batch=16),
)
GENERAL = (SHORT.but(adam=True), SMALL.but(steps=5_000, hidden=32))
TASK = "Rows × features, seeds, steps"


def fused_row(task: Task) -> list[Any]:
    fused, plain, loop = map(timed, (ours(task, "fused"), general(task), optax_loop(task)))
    np.testing.assert_allclose(fused.result, plain.result, rtol=1e-5)
    require_same_objective("the optax loop", fused.result, loop.result)
    cells = [f"{1e3 * each.median:,.1f} ({each.warm_up:.1f} s)" for each in (fused, plain, loop)]
    return [task, *cells, ratio(loop.median, fused.median), ratio(loop.median, plain.median)]


def general_row(task: Task) -> list[Any]:
    plain, loop = timed(general(task)), timed(optax_loop(task))
    require_same_objective("the optax loop", plain.result, loop.result)
    cells = [f"{1e3 * each.median:,.1f} ({each.warm_up:.1f} s)" for each in (plain, loop)]
    return [task, "", *cells, "", ratio(loop.median, plain.median)]


def recording_row(task: Task) -> list[Any]:
    problem, method = sj.Logistic(*task.data(), l2=L2), sj.SGD(STEP_SIZE)

    def study(backend: str) -> sj.Study:
        options = {"steps": task.steps, "seeds": task.seeds, "backend": backend, "progress": False}
        return sj.monte_carlo(problem, method, key=jax.random.key(0), **options)

    best = sj.optimum(problem)
    fused, plain = timed(lambda: study("fused")), timed(lambda: study("general"))
    at = fused.result.steps
    loop = timed(recording_optax_loop(task.data(), L2, STEP_SIZE, task.seeds, at, best))
    require_same_objective("the optax loop", fused.result["gap"][:, -1], loop.result)
    cells = [f"{1e3 * each.median:,.1f} ({each.warm_up:.1f} s)" for each in (fused, plain, loop)]
    ratios = [ratio(loop.median, each.median) for each in (fused, plain)]
    return [f"{task}, the default metrics at {len(at)} steps", *cells, *ratios]


def main() -> None:
    device = jax.devices()[0]
    if device.platform != "gpu":
        raise SystemExit('JAX sees no GPU; run `pip install ".[cuda]"` on a machine that has one.')
    print(f"{device.device_kind}; jax {jax.__version__}.")
    jobs = {fused_row: FUSED, recording_row: [LONG], general_row: GENERAL}
    header = [TASK, "kernel", "general", "optax", "kernel over optax", "general over optax"]
    rows = (row(task) for row, tasks in jobs.items() for task in tasks)
    print_table("The whole call, in ms (and compilation)", header, rows)


if __name__ == "__main__":
    main()
