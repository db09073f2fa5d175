"""Expectations by brute force, written from the update equations alone."""

import itertools

import numpy as np

import sgdjax as sj


def least_squares(rows, targets, **options):
    rows = np.asarray(rows, float)
    return sj.LeastSquares(rows.reshape(len(rows), -1), np.asarray(targets, float), **options)


def random_rows(seed, length=12, width=3):
    generator = np.random.default_rng(seed)
    rows = generator.normal(size=(length, width)) * generator.uniform(0.3, 2, width)
    return rows, generator.normal(size=length), 2 * generator.normal(size=width)


def tight_problem(length=200, width=4):
    """f_j = |x - b_j|²/2, on which the fixed-step bound at the step 1 is an equality."""
    points = np.random.default_rng(0).normal(size=(length, width))
    variance = points.var(axis=0).sum()
    known = dict(smoothness=1, strong_convexity=1, variance_bound=variance)
    problem = sj.FiniteSum(_half_distance_sq, points, constants=known, minimiser=points.mean(0))
    return problem, np.full(width, 3.0), variance


def _half_distance_sq(x, point):
    return ((x - point) ** 2).sum() / 2


def all_paths(
    gradients, x0, step_sizes, batch_sizes=None, *, replacement=True, momenta=None, prox=None
):
    """The iterates of every equally likely sequence of batches: steps × paths × features.

    `gradients(x)` maps paths × features to paths × examples × features.
    """
    history = np.asarray(x0, float)[None, None]
    for step, step_size in enumerate(step_sizes):
        x, previous = history[-1], history[max(step - 1, 0)]
        each = gradients(x)
        size, rows = 1 if batch_sizes is None else batch_sizes[step], range(each.shape[1])
        draw = (
            itertools.product(rows, repeat=size)
            if replacement
            else itertools.combinations(rows, size)
        )
        batches = np.array(list(draw))
        moved = x[:, None] - step_size * each[:, batches].mean(axis=2)
        moved += (0 if momenta is None else momenta[step]) * (x - previous)[:, None]
        moved = moved if prox is None else prox(moved, step_size)
        history = np.repeat(history, len(batches), axis=1)
        history = np.concatenate([history, moved.reshape(1, -1, x.shape[1])])
    return history


def weighted_means(history, weights):
    weights = np.asarray(weights, float)[: len(history), None, None]
    return np.cumsum(weights * history, axis=0) / np.cumsum(weights, axis=0)
