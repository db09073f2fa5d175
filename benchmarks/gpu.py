"""Check the Pallas kernel against the general path on a GPU, then time it against the optax loop.

python benchmarks/gpu.py [--interpret]
"""

import argparse
import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import jax
import numpy as np
from contenders import Task, general, optax_loop, ours
from timing import print_table, ratio, require_same_objective, timed

import sgdjax as sj

TASKS = (Task(569, 30, 512, 20_000), Task(32_561, 123, 512, 50_000))
TARGET, TOLERANCE = 20, 1e-4


def checks() -> Iterator[list[Any]]:
    decaying = sj.SGD(sj.schedules.bottou(0.2, 0.01), sampler=sj.Reshuffle(3))
    cases = [
        (sj.Logistic, 30, sj.SGD(0.1)),
        (sj.LeastSquares, 123, sj.Averaged(sj.SGD(0.1), start=100)),
        (sj.Huber, 784, sj.Averaged(decaying)),
        (sj.SquaredHinge, 2047, decaying),
    ]
    options = {"key": jax.random.key(0), "steps": 5_000, "at": [5_000], "seeds": 7, "metrics": []}
    for learner, width, method in cases:
        data, weights = Task(500, width, 1, 1).data(), np.linspace(0.5, 1.5, 500)
        problem = learner(*data, l2=0.01, intercept=True, weights=weights)
        fused, plain = (
            sj.monte_carlo(problem, method, backend=backend, progress=False, **options).x
            for backend in ("fused", "general")
        )
        difference = np.abs(fused - plain).max() / np.abs(plain).max()
        if not difference < TOLERANCE:
            raise SystemExit(f"{method} on {problem}: the paths differ by {difference:.1e}.")
        yield [problem, method, f"{difference:.1e}"]


def race(task: Task) -> list[Any]:
    found = [timed(run) for run in (ours(task, "fused"), general(task), optax_loop(task))]
    require_same_objective("the optax loop", found[0].result, found[2].result)
    cells = [f"{task.nanoseconds(each.median):,.2f} ({each.warm_up:.1f} s)" for each in found]
    return [task, *cells, ratio(found[2].median, found[0].median, TARGET)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--interpret", action="store_true", help="rehearse on the CPU instead")
    tasks, device = TASKS, jax.devices()[0]
    with contextlib.ExitStack() as stack:
        if parser.parse_args().interpret:
            stack.enter_context(jax.default_device(device := jax.devices("cpu")[0]))
            stack.enter_context(mock.patch("sgdjax.kernels.choice.platform_of", lambda _: "gpu"))
            tasks = (TASKS[0].but(seeds=32, steps=500),)
            print("Interpreted on the CPU: the times say nothing about a GPU.")
        elif device.platform != "gpu":
            raise SystemExit('JAX sees no GPU; `pip install ".[cuda]"`, or pass --interpret.')
        print(f"{device.device_kind}; jax {jax.__version__}.")
        print_table("Seed by seed", ["Problem", "Method", "Relative difference"], checks())
        header = ["Rows × features, seeds, steps", "Pallas", "general", "optax", "Over optax"]
        print_table("In ns a seed-step (and compilation)", header, map(race, tasks))


if __name__ == "__main__":
    main()
