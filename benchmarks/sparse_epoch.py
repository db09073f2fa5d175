"""One seed on a sparse matrix of RCV1's shape, against scikit-learn's `SGDClassifier`."""

import functools
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import scipy.sparse as sp
from contenders import host_objective
from sklearn.linear_model import SGDClassifier
from synthetic import RCV1_COLUMNS, RCV1_ROWS, rcv1_like
from timing import in_fresh_process, memory, print_table, ratio, reset_peak, timed

import sgdjax as sj

_L2 = 1e-5
_FIRST_GAIN = _L2**-0.25  # that of SGDClassifier's default schedule, which is Bottou's
# Whether it averages, and whether it shuffles.
_VARIANTS = {
    "SGD, shuffled": (False, True),
    "SGD, stored order": (False, False),
    "ASGD, shuffled": (True, True),
    "ASGD, stored order": (True, False),
}

Epoch = Callable[[bool, bool], np.ndarray]


def _ours(matrix: Any, labels: np.ndarray) -> Epoch:
    problem = sj.Logistic(matrix, labels, l2=_L2)
    options = {"key": jax.random.key(0), "steps": len(labels), "seeds": 1, "at": [len(labels)]}

    def epoch(averaged: bool, shuffled: bool) -> np.ndarray:
        sampler = sj.Reshuffle(1) if shuffled else sj.Cyclic(1)
        method = sj.SGD(sj.schedules.bottou(_FIRST_GAIN, _L2), sampler=sampler)
        method = sj.Averaged(method, start=1) if averaged else method
        return sj.monte_carlo(problem, method, metrics=[], progress=False, **options).x

    return epoch


def _theirs(matrix: Any, labels: np.ndarray) -> Epoch:
    options = {"alpha": _L2, "fit_intercept": False, "max_iter": 1, "tol": None, "random_state": 0}

    def epoch(averaged: bool, shuffled: bool) -> np.ndarray:
        model = SGDClassifier("log_loss", average=averaged, shuffle=shuffled, **options)
        return model.fit(matrix, labels).coef_

    return epoch


def _load(path: Path) -> tuple[Any, np.ndarray]:
    return sp.load_npz(path), np.load(path.with_suffix(".npy"))


def _first_fit(contender: Callable[..., Epoch], path: Path, cache: str) -> tuple[float, float]:
    """Seconds to set up and take one epoch, and the peak memory over the matrix's size."""
    os.environ["SGDJAX_CACHE"] = cache
    imports, (matrix, labels) = reset_peak(), _load(path)
    began = time.perf_counter()
    contender(matrix, labels)(False, True)
    size = matrix.data.nbytes + matrix.indices.nbytes + matrix.indptr.nbytes
    return time.perf_counter() - began, (memory("VmHWM") - imports) / size


def _epochs(path: Path) -> list[list[str]]:
    data, lines = _load(path), []
    epochs = [_ours(*data), _theirs(*data)]
    for name, variant in _VARIANTS.items():
        ours, theirs = (timed(functools.partial(epoch, *variant)) for epoch in epochs)
        reached = host_objective(np.concatenate([ours.result, theirs.result]), *data, _L2)
        # In stored order both take the very same steps; shuffled, each takes one random path.
        if not abs(reached[0] / reached[1] - 1) < (5e-3 if variant[1] else 1e-4):
            raise SystemExit(
                f"SGDClassifier reaches {reached[1]:.6f}, but sgdjax {reached[0]:.6f}."
            )
        lines.append(_line(name, ours.median, theirs.median))
    return lines


def _line(name: str, ours: float, theirs: float) -> list[str]:
    return [name, f"{ours:.2f} s", f"{theirs:.2f} s", ratio(theirs, ours)]


def _write(path: Path) -> None:
    matrix, labels = rcv1_like(RCV1_ROWS)
    sp.save_npz(path, matrix, compressed=False)
    np.save(path.with_suffix(".npy"), labels)


def sparse() -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "matrix.npz")
        _write(path)
        first, cached, theirs = (
            in_fresh_process(_first_fit, each, path, folder) for each in (_ours, _ours, _theirs)
        )
        lines = [
            *_epochs(path),
            _line("Building the problem and one shuffled epoch", cached[0], theirs[0]),
            _line("The same, compiling the kernel too", first[0], theirs[0]),
            ["Peak memory over the matrix's size", f"{first[1]:.1f}×", f"{theirs[1]:.1f}×", ""],
        ]
    title = f"One epoch of one seed on {RCV1_ROWS:,} × {RCV1_COLUMNS:,} sparse rows"
    print_table(title, ["", "sgdjax", "SGDClassifier", "Speed-up"], lines)
