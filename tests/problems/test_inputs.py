"""Sparse matrices are checked before anything reads them, and columns are matched by name."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import sgdjax as sj
from tests.toy import FEATURES, REAL, START

FRAME = pd.DataFrame(FEATURES, columns=list("abcd"))


def spoilt(layout, part, at, value):
    matrix = sparse.coo_array(FEATURES).asformat(layout)
    getattr(matrix, part)[at] = value
    return matrix


@pytest.mark.parametrize("storage", ["dense", "sparse"])
@pytest.mark.parametrize(
    ("layout", "part", "at", "value", "fault"),
    [
        ("csr", "indices", 1, 4, "column indices run from 0 to 4"),
        ("csr", "indices", 1, -1, "column indices run from -1"),
        ("csr", "indptr", 2, 0, "indptr must be 13 numbers"),
        ("csr", "indptr", -1, 10**6, "indptr must be 13 numbers"),
        ("csc", "indices", 1, 10**9, "row indices .* from 0 to 11"),
        ("bsr", "indices", 0, 9, "column indices"),
        ("coo", "row", 0, 12, "row indices"),
        ("coo", "col", 0, -3, "column indices"),
        ("lil", "rows", 5, [1], "rows and data differ"),
    ],
)
def test_a_sparse_matrix_with_bad_indices_is_refused(layout, part, at, value, fault, storage):
    with pytest.raises(ValueError, match=fault):
        sj.LeastSquares(spoilt(layout, part, at, value), REAL, storage=storage)


def test_every_way_in_checks_the_indices():
    problem, bad = sj.LeastSquares(FEATURES, REAL), spoilt("csr", "indices", 1, 10**9)
    for call in (
        lambda: problem.predict(START, bad),
        lambda: problem.with_data(bad, REAL),
        lambda: sj.KMeans(bad, 2),
    ):
        with pytest.raises(ValueError, match="not a valid sparse matrix"):
            call()


@pytest.mark.parametrize("layout", ["csr", "csc", "bsr", "coo", "dia", "lil", "dok"])
def test_every_sound_sparse_format_is_read(layout):
    problem = sj.LeastSquares(sparse.coo_array(FEATURES).asformat(layout), REAL, storage="sparse")
    np.testing.assert_array_equal(problem.linear_model().matrix.toarray(), FEATURES)


def test_columns_are_matched_by_name():
    problem = pickle.loads(pickle.dumps(sj.LeastSquares(FRAME, REAL)))
    other = FRAME.assign(note="text")[["d", "note", "b", "a", "c"]]
    for features in (other, FEATURES, pd.DataFrame(FEATURES)):
        np.testing.assert_allclose(problem.predict(START, features), FEATURES @ START, atol=1e-6)
    error = problem.with_data(other, REAL).error(START)
    assert error == pytest.approx(np.mean((FEATURES @ START - REAL) ** 2), rel=1e-5)
    nearest = np.argmin(np.sum((FEATURES[:, None] - FEATURES[:3]) ** 2, axis=2), axis=1)
    np.testing.assert_array_equal(sj.KMeans(FRAME, 3).predict(FEATURES[:3], other), nearest)


def test_columns_that_cannot_be_matched_are_refused():
    problem = sj.LeastSquares(FRAME, REAL)
    with pytest.raises(ValueError, match=r"no column 'b'.*to_numpy"):
        problem.predict(START, FRAME.rename(columns={"b": "B"}))
    with pytest.raises(ValueError, match="names repeat"):
        problem.predict(START, FRAME[["a", "a", "b", "c", "d"]])


def test_targets_in_another_order_than_their_rows_are_pointed_out():
    with pytest.warns(UserWarning, match="targets has the index of features in another order"):
        sj.LeastSquares(FRAME, pd.Series(REAL).sort_values())
