"""Small data of one shape, so that tests share compilations, and its gradients in plain NumPy."""

import functools

import jax
import numpy as np
from scipy.special import expit

EXAMPLES, WIDTH, STEPS = 12, 4, 40
KEY = jax.random.key(7)

_generator = np.random.default_rng(0)
FEATURES = _generator.normal(size=(EXAMPLES, WIDTH)) * (_generator.random((EXAMPLES, WIDTH)) < 0.7)
FEATURES[5] = 0
REAL = FEATURES @ np.array([1.0, -2.0, 0.0, 0.5]) + _generator.normal(size=EXAMPLES)
SIGNS = np.where(REAL + 2 * _generator.normal(size=EXAMPLES) > 0, 1.0, -1.0)
CLASSES = np.arange(EXAMPLES) % 3
WEIGHTS = _generator.uniform(0.2, 3, size=EXAMPLES)
START = _generator.normal(size=WIDTH)


@functools.cache
def rows_of(sampler, steps=STEPS, examples=EXAMPLES):
    """The batches that a run with KEY sees."""
    draw = jax.jit(jax.vmap(lambda step: sampler.draw(KEY, step, examples)))
    return np.asarray(draw(np.arange(steps, dtype=np.int32)))


def logistic_gradient(x, rows=slice(None)):
    """The mean gradient of the logistic loss on these rows, without a penalty."""
    features, signs = FEATURES[rows], SIGNS[rows]
    return -(signs * expit(-signs * (features @ x))) @ features / len(signs)


def logistic_hessian(x, rows=slice(None)):
    features = FEATURES[rows]
    odds = expit(features @ x)
    return (features.T * odds * (1 - odds)) @ features / len(features)


def soft_threshold(x, amount):
    return np.sign(x) * np.maximum(np.abs(x) - amount, 0)
