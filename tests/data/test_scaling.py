import math
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from sgdjax.data import load_data

pytestmark = pytest.mark.filterwarnings("error")


def standardized(column, **options):
    frame = pd.DataFrame({"a": column, "b": column, "y": 1})
    return load_data(frame, target="y", standardize=True, **options)


def exactly(column, training):
    values = [Fraction(each) for each in training.tolist()]
    mean = sum(values) / len(values)
    variance = sum((each - mean) ** 2 for each in values) / len(values)
    offsets = [Fraction(each) - mean for each in column.tolist()]
    return [math.sqrt(each**2 / variance) * (-1 if each < 0 else 1) for each in offsets]


@pytest.mark.parametrize("seed", range(30))
def test_shifted_and_badly_scaled_columns_match_exact_rationals(seed):
    random = np.random.default_rng(seed)
    scale, shift = 10 ** random.uniform(-250, 250), random.choice([-1, 1]) * 10 ** (seed / 2.1)
    draws = random.normal(size=400) if seed % 2 else np.arange(400) % 97 == 0
    train, test = np.split(scale * (shift + draws), [350])
    data = standardized(train)
    assert_allclose(data.features[:, 0], exactly(train, train), atol=1e-9, rtol=0)
    assert_allclose(standardized(test, like=data).features[:, 0], exactly(test, train), atol=1e-9)


def test_many_timestamps_in_microseconds():
    ticks = np.arange(200_000) % 7
    features = standardized(1_700_000_000_000_001 + ticks).features
    assert_allclose(features[:, 0], (ticks - ticks.mean()) / ticks.std(), atol=1e-9)


@pytest.mark.parametrize("value", [0.0, 0.1, -1e15 / 3, 1e-300])
def test_a_constant_becomes_zero(value):
    assert not standardized(np.full(1000, value)).features.any()


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        ([0.3, 0.1 + 0.2], [0, 0]),
        ([2**53 - 2, 2**53 - 1], [-1, 1]),
        ([2**60, 2**60 + 1], [0, 0]),
    ],
)
def test_differences_in_the_last_digit_are_announced(column, expected):
    with pytest.warns(UserWarning, match=r"'a'.*last digit") as caught:
        assert standardized(column).features[:, 0].tolist() == expected
    assert caught[0].filename == __file__


def test_ordinary_columns_get_the_plain_formula_to_the_bit():
    """A saved study knows its data by their bits."""
    raw = load_data("breast_cancer").features
    scaling = load_data("breast_cancer", standardize=True)._preparation.scaling
    assert_array_equal(scaling.mean, raw.mean(axis=0))
    assert not scaling.remainder.any()
