"""`sgdjax study` against a bare optax script, and `sgdjax compare`, from a new process to its exit.

Both run 256 seeds for 10,000 steps on the breast-cancer data, record the objective at about 50
steps, and subtract f*. The command also picks its step, records four more metrics and checks the
theorems. Python's bytecode is cached on both sides, as it is after `pip install`.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from timing import print_table

REPEATS = 3

BARE_SCRIPT = """
import jax, jax.numpy as jnp, numpy as np, optax
from matplotlib.figure import Figure
from sklearn.datasets import load_breast_cancer

rows, labels = load_breast_cancer(return_X_y=True)
rows = (rows - rows.mean(0)) / rows.std(0) * (2 * labels - 1)[:, None]
best = np.zeros(30)
for _ in range(20):
    wrong = 1 / (1 + np.exp(rows @ best))
    hessian = rows.T * wrong * (1 - wrong) @ rows / len(rows) + 0.01 * np.eye(30)
    best -= np.linalg.solve(hessian, 0.01 * best - wrong @ rows / len(rows))
gain = 1 / (2 * (np.sum(rows**2, axis=1).max() / 4 + 0.01))
optimiser = optax.sgd(lambda step: gain / (1 + 0.01 * gain * step))
rows = jnp.asarray(rows)

def loss(x, rows):
    return jnp.mean(jax.nn.softplus(-rows @ x)) + 0.005 * x @ x

def step(carry, key):
    x, state = carry
    gradient = jax.grad(loss)(x, rows[jax.random.randint(key, (), 0, len(rows))])
    update, state = optimiser.update(gradient, state)
    return (optax.apply_updates(x, update), state), None

def stretch(carry, keys):
    carry = jax.lax.scan(step, carry, keys)[0]
    return carry, loss(carry[0], rows)

def run(key):
    x = jnp.zeros(30)
    return jax.lax.scan(stretch, (x, optimiser.init(x)), jax.random.split(key, (50, 200)))[1]

values = jax.jit(jax.vmap(run))(jax.random.split(jax.random.key(0), 256))
gaps = np.mean(np.asarray(values), axis=0) - float(loss(best, rows))
print(gaps[-1])
figure = Figure()
figure.add_subplot().loglog(200 * np.arange(1, 51), gaps)
figure.savefig("bare.png")
"""


def launch(arguments: list[str], folder: str, cache: str) -> tuple[float, str]:
    settings = {"SGDJAX_CACHE": cache, "PYTHONPYCACHEPREFIX": f"{folder}/bytecode"}
    environment = os.environ | settings | {"PYTHONDONTWRITEBYTECODE": ""}
    began = time.perf_counter()
    output = subprocess.check_output([sys.executable, *arguments], cwd=folder, env=environment)
    return time.perf_counter() - began, output.decode()


def cold_start(a9a: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "bare.py").write_text(BARE_SCRIPT)
        command, kept = ["-m", "sgdjax", "study"], f"{folder}/kernels"
        results = json.loads(launch([*command, "--json", "-"], folder, kept)[1])
        ours = results["study"]["metrics"]["gap"]["mean"][-1]
        theirs = float(launch(["bare.py"], folder, kept)[1])
        if abs(ours / theirs - 1) > 0.05:
            raise SystemExit(f"the script ends at a gap of {theirs:.4g}, but sgdjax at {ours:.4g}.")

        def seconds(arguments: list[str], repeats: int, cache: str | None = kept) -> str:
            caches = (cache or tempfile.mkdtemp(dir=folder) for _ in range(repeats))
            return f"{statistics.median(launch(arguments, folder, c)[0] for c in caches):.1f}"

        def rows() -> Iterator[list[str]]:
            yield ["the bare script", seconds(["bare.py"], REPEATS), ""]
            yield ["`sgdjax study`", seconds(command, REPEATS, None), seconds(command, REPEATS)]
            if a9a.is_file():
                compare = ["-m", "sgdjax", "compare", str(a9a.resolve())]
                times = [seconds(compare, 1, f"{folder}/compared") for _ in range(2)]
                yield ["`sgdjax compare a9a.bz2`", *times]

        header = ["Command", "First run", "With cached kernels"]
        print_table("From a new process to its exit, in seconds", header, rows())
