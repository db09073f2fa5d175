"""The bound for epoch orders, against every permutation of tiny problems."""

import itertools

import numpy as np
import pytest

import sgdjax as sj
from tests.toy import EXAMPLES, FEATURES, KEY, REAL, rows_of

SLOPES = {
    sj.LeastSquares: lambda z, y: z - y,
    sj.Logistic: lambda z, y: -y / (1 + np.exp(np.minimum(y * z, 500))),
}


def distances(problem, rows, targets, step_size, x0, size, orders):
    """The mean of |x - x*|² after each epoch; `orders` is paths × epochs × rows."""
    x, best, found = np.tile(x0, (len(orders), 1)), sj.optimum(problem).x, []
    penalised = np.append(np.ones(len(x0) - 1), 1 - problem.intercept)
    for order in orders.transpose(1, 2, 0):
        for batch in order.reshape(-1, size, len(orders)):
            slopes = SLOPES[type(problem)](np.sum(rows[batch] * x, axis=-1), targets[batch])
            gradient = np.mean(slopes[..., None] * rows[batch], axis=0)
            x = x - step_size * (gradient + problem.l2 * penalised * x)
        found.append(np.mean(np.sum((x - best) ** 2, axis=1)))
    return np.array(found)


def largest_ratio(trials):
    generator, largest = np.random.default_rng(0), 0.0
    for _ in range(trials):
        length, size = [(2, 1), (3, 1), (4, 1), (4, 2)][generator.integers(4)]
        learner, width = list(SLOPES)[generator.integers(2)], generator.integers(1, 3)
        features = generator.normal(size=(length, width)) * 10 ** generator.uniform(-1, 1)
        features = np.sign(features) if generator.random() < 0.3 else features
        targets = np.resize([1.0, -1.0], length)
        intercept = learner is sj.LeastSquares and generator.random() < 0.3
        l2 = 10 ** generator.uniform(-2, 1) * (learner is sj.Logistic or generator.random() < 0.7)
        problem = learner(features, targets, l2=l2, intercept=intercept)
        rows = np.column_stack([features, np.ones((length, int(intercept)))])
        x0 = sj.optimum(problem).x + generator.normal(size=rows.shape[1]) * generator.choice([0, 1])
        steps = length // size
        cap = generator.choice([1, 1 / np.sqrt(steps * (steps + 1)), 0.03])
        step_size = cap / sj.constants(problem).max_smoothness
        permutations = list(itertools.permutations(range(length)))
        for sampler, orders in (
            (sj.Reshuffle, list(itertools.product(permutations, repeat=3 if length == 4 else 4))),
            (sj.ShuffleOnce, [[order] * 30 for order in permutations]),
        ):
            try:
                bound = sj.bounds.reshuffling(problem, sj.SGD(step_size, sampler=sampler(size)), x0)
            except sj.HypothesesNotMet:
                continue
            truth = distances(problem, rows, targets, step_size, x0, size, np.array(orders))
            limits = bound(steps * np.arange(1, len(truth) + 1))
            largest = max(largest, np.max(truth / (limits + 1e-20)))
    return largest


@pytest.mark.parametrize("trials", [60, pytest.param(1000, marks=pytest.mark.slow)])
def test_no_permutation_average_exceeds_the_bound_and_some_come_close(trials):
    assert 0.9 < largest_ratio(trials) <= 1 + 1e-9


def test_the_floor_falls_with_the_square_of_the_step():
    problem = sj.LeastSquares(FEATURES, REAL, l2=0.5)
    methods = (sj.SGD(step, sampler=sj.ShuffleOnce()) for step in (1e-4, 1e-5))
    long, short = (sj.bounds.reshuffling(problem, method).noise_floor for method in methods)
    assert long / short == pytest.approx(100, rel=0.01)


@pytest.mark.parametrize(
    ("method", "reason"),
    [
        (sj.SGD(0.01), "not an epoch order"),
        (sj.SGD(0.01, sampler=sj.Cyclic()), "not an epoch order"),
        (sj.SGD(0.01, sampler=sj.Reshuffle(5)), "batches of 5 do not divide"),
        (sj.SGD(1.0, sampler=sj.Reshuffle()), "above 1/L_max"),
        (sj.SGD(0.01, sampler=sj.Reshuffle(), momentum=0.5), "momentum"),
        (sj.Averaged(sj.SGD(0.01, sampler=sj.Reshuffle())), "averaging"),
    ],
)
def test_what_the_proof_does_not_cover_is_refused(method, reason):
    with pytest.raises(sj.HypothesesNotMet, match=reason):
        sj.bounds.reshuffling(sj.LeastSquares(FEATURES, REAL, l2=0.5), method)


def test_one_shuffle_repeats_the_first_epoch_of_reshuffling():
    once, fresh = (rows_of(kind(), 3 * EXAMPLES) for kind in (sj.ShuffleOnce, sj.Reshuffle))
    np.testing.assert_array_equal(once, np.tile(fresh[:EXAMPLES], (3, 1)))
    assert (once != fresh).any()


@pytest.mark.parametrize("sampler", [sj.Reshuffle(), sj.ShuffleOnce(3), sj.Cyclic(5)])
def test_after_the_first_epoch_the_recorded_steps_are_epoch_ends(sampler):
    problem, method = sj.LeastSquares(FEATURES, REAL, l2=0.5), sj.SGD(0.01, sampler=sampler)
    study = sj.monte_carlo(problem, method, key=KEY, steps=1001, seeds=32, metrics="distance_sq")
    seen = study.steps[:-1] * sampler.batch_size
    offsets = (seen[seen > EXAMPLES] + EXAMPLES / 2) % EXAMPLES - EXAMPLES / 2
    assert study.steps[-1] == 1001 and len(offsets) > 15
    assert np.abs(offsets).max() <= (sampler.batch_size / 2 if EXAMPLES % sampler.batch_size else 0)
    status = "consistent" if sampler.is_shuffled else "hypotheses not met"
    assert sj.check(study)["reshuffling"].status == status
