import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.datasets import dump_svmlight_file
from sklearn.preprocessing import StandardScaler

from sgdjax.data import libsvm, load_data


@pytest.fixture
def load(tmp_path):
    def load(text, **options):
        (tmp_path / "data").write_bytes(text.encode())
        return load_data(tmp_path / "data", **options)

    return load


@pytest.mark.parametrize(
    "text",
    [
        "+1 1:0.5 3:2\n-1\n-1 2:1e-3\n",
        "\ufeff+1 1:0.5 3:2 \r\n\r\n-1\r\n-1\t2:1e-3",
        "# title\n1 qid:4 1:.5 2:0 3:2 # note\n-1 qid:4\n-1 qid:5 2:0.001\n",
        "1 0:0.5 2:2\r-1\r-1 1:1e-3\r",
    ],
)
def test_spellings_of_one_file(load, text):
    data = load(text)
    assert (data.features.format, data.features.nnz) == ("csr", 3)
    assert data.features.indices.dtype == data.features.indptr.dtype == np.int32
    assert_array_equal(data.features.toarray(), [[0.5, 0, 2], [0, 0, 0], [0, 1e-3, 0]], strict=True)
    assert_array_equal(data.targets, [1, -1, -1])


@pytest.mark.parametrize(
    ("train", "test", "expected"),
    [
        ("1 1:1 3:1", "1 2:7", [0, 7, 0]),
        ("1 1:1 3:1", "1 3:7 4:8 900:9", [0, 0, 7]),
        ("1 0:1 2:1", "1 1:7 2:8", [0, 7, 8]),
        ("1 1:1 3:1", "1 0:6 1:7", [7, 0, 0]),
        ("1 1:1 3:1", "1", [0, 0, 0]),
    ],
    ids=["narrower", "wider", "lacks feature 0", "adds feature 0", "no features"],
)
def test_a_test_file_gets_the_training_columns(load, train, test, expected):
    assert_array_equal(load(test, like=load(train)).features.toarray(), [expected])


def test_standardising_centres_and_carries_over(load):
    dense = np.array([[1, 0, 5], [0, 0, 5], [8, 0, 5]])
    scaler = StandardScaler().fit(dense)
    train = load("1 1:1 3:5\n1 3:5\n0 1:8 3:5", standardize=True)
    test = load("1 2:4", like=train)
    assert train.features.format == test.features.format == "csr"
    assert_allclose(train.features.toarray(), scaler.transform(dense))
    assert_allclose(test.features.toarray(), scaler.transform([[0, 4, 0]]))


def test_blocks_join_up_in_little_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(libsvm, "BLOCK_CHARACTERS", 1 << 15)
    matrix = sparse.random(2000, 500, density=0.1, format="csr", random_state=0)
    path = str(tmp_path / "data")
    dump_svmlight_file(matrix, np.arange(2000), path, zero_based=True)
    tracemalloc.start()
    data = load_data(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_allclose(data.features.toarray(), matrix.toarray(), rtol=1e-14)
    assert_array_equal(data.targets, np.arange(2000))
    assert peak < 20 * matrix.nnz
    with open(path, "a") as file:
        file.write("1 oops\n")
    with pytest.raises(ValueError, match="line 2001: 'oops'"):
        load_data(path)


def test_the_widest_file_costs_nothing_until_it_is_centred(load):
    data = load("1 1:1 2147483646:2")
    assert data.features.shape == (1, len(data.feature_names)) == (1, 2147483646)
    assert data.feature_names[-1] == "x2147483646"
    assert data.feature_names[:2] == ["x1", "x2"]
    with pytest.raises(ValueError, match=r"standardize=True.*limit.*leave it out"):
        load("1 1:1 2147483646:2", standardize=True)


def test_a_file_too_large_to_centre_is_refused_before_it_is_all_read(load, monkeypatch):
    monkeypatch.setattr(libsvm, "BLOCK_CHARACTERS", 1000)
    with pytest.raises(ValueError, match="standardize=True"):
        load("1 1000000:1\n" * 1000 + "never reached", standardize=True)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("1 1000000000000:1", "index 1000000000000 is above the limit"),
        ("1 2147483647:1", "above the limit"),
        ("1 3:1 2:1", "index 2 follows 3"),
        ("1 -2:1", "'-2:1' is not index:value"),
        ("1 2:0,5", "'2:0,5' is not a finite number"),
        ("1 2:inf", "'2:inf' is not a finite number"),
        ("spam 2:1", "label 'spam'"),
        ("1,3 2:1", "several labels"),
    ],
)
def test_a_bad_line_is_named(load, line, message):
    with pytest.raises(ValueError, match=f"line 3: .*{message}"):
        load(f"1 1:1\n\n{line}\n")


def test_nan_is_a_missing_value(load):
    text = "1 1:1\n\n2 1:3 2:nan\nnan 1:4\n5 2:6\n"
    with pytest.raises(ValueError, match=r"1 in 'label', 1 in 'x2'.*line 3.*drop_missing"):
        load(text)
    data = load(text, drop_missing=True)
    assert_array_equal(data.features.toarray(), [[1, 0], [0, 6]])
    assert_array_equal(data.targets, [1, 5])


@pytest.mark.parametrize(("text", "message"), [("1\n2\n", "no features"), ("# a b", "no examples")])
def test_files_with_nothing_to_learn_from(load, text, message):
    with pytest.raises(ValueError, match=message):
        load(text)


@pytest.mark.parametrize(
    ("name", "rows", "width", "non_zeros"),
    [
        ("heart_scale", 270, 13, 3378),
        ("a9a.bz2", 32561, 123, 451592),
        ("a9a.t.bz2", 16281, 123, 225731),
        ("w8a.xz", 49749, 300, 579586),
        ("mushrooms.gz", 8124, 112, 170604),
        ("rcv1_sample.gz", 1000, 47117, 77739),
        ("rcv1_sample.t.gz", 500, 47042, 39448),
        ("dna.scale.gz", 2000, 180, 91233),
        ("dna.scale.t.gz", 1186, 180, 53669),
        ("abalone_scale.gz", 4176, 8, 32072),
    ],
)
def test_real_files(data_dir, name, rows, width, non_zeros):
    features = load_data(data_dir / name).features
    assert (*features.shape, features.nnz) == (rows, width, non_zeros)
