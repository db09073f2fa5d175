"""One seed on a sparse matrix of RCV1's shape, against scikit-learn's `SGDClassifier`."""

import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import scipy.sparse as sp
from contenders import host_objective
from synthetic import RCV1_COLUMNS, RCV1_ROWS, rcv1_like
from timing import in_fresh_process, memory, print_table, ratio, reset_peak, timed

import sgdjax as sj

_L2, _EPOCHS = 1e-5, 2
_FIRST_GAIN = _L2**-0.25  # that of SGDClassifier's default schedule, which is Bottou's


def _ours(matrix: Any, labels: np.ndarray, averaged: bool, shuffled: bool) -> Any:
    problem = sj.Logistic(matrix, labels, l2=_L2)
    sampler = sj.Reshuffle(1) if shuffled else sj.Cyclic(1)
    method = sj.SGD(sj.schedules.bottou(_FIRST_GAIN, _L2), sampler=sampler)
    options = {"key": jax.random.key(0), "steps": _EPOCHS * len(labels), "seeds": 1}
    options |= {"at": [options["steps"]], "progress": False}
    method = sj.Averaged(method, start=1) if averaged else method
    return lambda metrics=(): sj.monte_carlo(problem, method, metrics=metrics, **options).x


def _theirs(matrix: Any, labels: np.ndarray, averaged: bool, shuffled: bool) -> Any:
    from sklearn.linear_model import SGDClassifier

    model = SGDClassifier(
        "log_loss",
        alpha=_L2,
        fit_intercept=False,
        average=averaged,
        shuffle=shuffled,
        max_iter=_EPOCHS,
        tol=None,
        random_state=0,
    )
    return lambda: model.fit(matrix, labels).coef_


def _measure(path: Path, is_ours: bool, *variant: bool) -> tuple[float, float, float, float]:
    """Seconds an epoch, seconds to set up, peak memory over the matrix's size, objective."""
    import sklearn.linear_model  # noqa: F401

    imports = reset_peak()
    matrix, labels = sp.load_npz(path), np.load(path.with_suffix(".npy"))
    began = time.perf_counter()
    run = (_ours if is_ours else _theirs)(matrix, labels, *variant)
    set_up, peak = time.perf_counter() - began, memory("VmHWM")
    timing = timed(run)
    if is_ours:
        run("objective")  # off the clock, since scikit-learn records nothing, but not off the gauge
    peak = max(peak, memory("VmHWM")) - imports
    size = matrix.data.nbytes + matrix.indices.nbytes + matrix.indptr.nbytes
    reached = host_objective(timing.result, matrix, labels, _L2)[0]
    return timing.median / _EPOCHS, set_up + timing.warm_up, peak / size, reached


def _rows(path: Path, columns: int, variants: list[tuple[bool, bool]]) -> Iterator[list[str]]:
    matrix, labels = rcv1_like(RCV1_ROWS, columns)
    sp.save_npz(path, matrix, compressed=False)
    np.save(path.with_suffix(".npy"), labels)
    del matrix
    for averaged, shuffled in variants:
        ours, theirs = (
            in_fresh_process(_measure, path, is_ours, averaged, shuffled)
            for is_ours in (True, False)
        )
        # In stored order both take the very same steps; shuffled, each takes one random path.
        if not abs(ours[3] / theirs[3] - 1) < (5e-3 if shuffled else 1e-4):
            raise SystemExit(f"SGDClassifier reaches {theirs[3]:.6f}, but sgdjax {ours[3]:.6f}.")
        yield [
            f"{columns:,}",
            "ASGD" if averaged else "SGD",
            "shuffled" if shuffled else "stored",
            f"{ours[0]:.3f}",
            f"{theirs[0]:.3f}",
            ratio(theirs[0], ours[0], 2 if columns == RCV1_COLUMNS else None),
            f"{ours[1]:.1f}",
            f"{ours[2]:.1f}× / {theirs[2]:.1f}×",
            f"{ours[3]:.5f} / {theirs[3]:.5f}",
        ]


def sparse() -> None:
    def rows(path: Path) -> Iterator[list[str]]:
        orders = (True, False)
        yield from _rows(
            path, RCV1_COLUMNS, [(a, order) for a in (False, True) for order in orders]
        )
        yield from _rows(path, 10 * RCV1_COLUMNS, [(False, True)])

    header = ["Columns", "Method", "Order", "sgdjax, s", "SGDClassifier, s", "Speed-up"]
    header += ["Our set-up, s", "Peak memory over the matrix, ours / theirs", "Objective"]
    with tempfile.TemporaryDirectory() as folder:
        title = f"One epoch of one seed on {RCV1_ROWS:,} sparse rows"
        print_table(title, header, rows(Path(folder, "matrix.npz")))
