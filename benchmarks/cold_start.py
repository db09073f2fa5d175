"""The default `sgdjax study` against a bare optax script, each from a new process to its exit.

    python benchmarks/cold_start.py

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
from pathlib import Path

from timing import print_table

REPEATS, TARGET = 5, 2

BARE_SCRIPT = """
import sys
import jax, jax.numpy as jnp, numpy as np, optax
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
if "--no-plot" not in sys.argv:
    from matplotlib.figure import Figure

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


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "bare.py").write_text(BARE_SCRIPT)
        command, kept = ["-m", "sgdjax", "study"], f"{folder}/kernels"
        results = json.loads(launch([*command, "--json", "-"], folder, kept)[1])
        ours = results["study"]["metrics"]["gap"]["mean"][-1]
        theirs = float(launch(["bare.py"], folder, kept)[1])
        if abs(ours / theirs - 1) > 0.05:
            raise SystemExit(f"the script ends at a gap of {theirs:.4g}, but sgdjax at {ours:.4g}.")

        def row(name: str, flags: list[str]) -> list[str]:
            rounds = [
                [
                    launch(["bare.py", *flags], folder, kept)[0],
                    launch(command + flags, folder, tempfile.mkdtemp(dir=folder))[0],
                    launch(command + flags, folder, kept)[0],
                ]
                for _ in range(REPEATS)
            ]
            bare, *own = map(statistics.median, zip(*rounds, strict=True))
            return [name, f"{bare:.2f} s", *(f"{each:.2f} s ({each / bare:.2f}×)" for each in own)]

        print_table(
            f"Cold start: medians of {REPEATS}; the target is within {TARGET}× of the script",
            ["job", "bare optax script", "`sgdjax study`, first run", "with cached kernels"],
            (row(*job) for job in (("with a plot", []), ("without", ["--no-plot"]))),
        )


if __name__ == "__main__":
    main()
