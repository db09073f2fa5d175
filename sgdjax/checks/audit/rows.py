"""The audit's look at a sampler: are its rows uniform, and independent?"""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...base import hashing
from ...sampling import Sampler

_FEWEST_ROWS, _MOST_ROWS = 2**15, 2**22
_BUCKETS = 12
# Uniformity, repeats between steps, the next step's rows, and repeats within a batch.
_TESTS = 4


@jax.jit(static_argnames="length")
def draw_many(sampler: Any, key: jax.Array, length: int) -> jax.Array:
    """The rows of many consecutive steps (steps × slots); the first slot of a growing batch."""
    size, key_bits = 1 if sampler.grows else sampler.batch_size, hashing.bits_of_key(key)
    steps = jnp.arange(
        max(np.clip(50 * length, _FEWEST_ROWS, _MOST_ROWS) // size, 2), dtype=jnp.int32
    )
    if sampler.grows:
        return sampler.rows_in(key_bits, steps, 0, length)[:, None]
    return jax.vmap(lambda step: sampler.draw(hashing.as_key(key_bits), step, length))(steps)


def _equal_pairs(groups: np.ndarray) -> int:
    """How many pairs of equal entries there are within the rows of `groups`."""
    ordered = np.sort(groups, axis=1)
    starts = np.flatnonzero(np.diff(ordered, axis=1, prepend=-1))
    runs = np.diff(starts, append=ordered.size)
    return int(np.sum(runs * (runs - 1) // 2))


def _is_unlikely(count: int, expected: float, level: float) -> bool:
    """Pairwise independent coincidences vary no more than a Poisson count does."""
    from scipy.special import pdtr, pdtrc

    return min(pdtr(count, expected), pdtrc(count - 1, expected) if count else 1) < level / 2


def _uniformity(rows: np.ndarray, length: int, level: float) -> Iterator[str]:
    from scipy.special import chdtrc

    counts, expected = np.bincount(rows.ravel(), minlength=length), rows.size / length
    if chdtrc(length - 1, np.sum((counts - expected) ** 2) / expected) < level:
        seen = np.count_nonzero(counts)
        detail = f"the commonest came {counts.max() / expected:.3g} times as often as it should"
        if seen < length:
            detail = f"{rows.size:,} draws used only {seen:,} of the {length:,} rows"
        yield f"The rows are not uniform: {detail}."


def _independence(rows: np.ndarray, length: int, level: float) -> Iterator[str]:
    from scipy.special import chdtrc

    steps, size = rows.shape
    window = min(max(length // (2 * size), 2), steps)
    used = rows[: steps // window * window]
    repeats = _equal_pairs(used.reshape(-1, window * size)) - _equal_pairs(used)
    expected = len(used) * (window - 1) / 2 * size**2 / length
    if _is_unlikely(repeats, expected, level):
        cause = ", as in an epoch order" * (repeats < expected)
        yield (
            f"The steps are not independent: a row came again within {window:,} steps "
            f"{repeats:,} times, where chance gives {expected:,.0f}{cause}."
        )
        return
    buckets = int(min(_BUCKETS, length, (steps / 100) ** 0.5))
    if buckets > 1:
        pairs = rows[: steps // 2 * 2, 0].reshape(-1, 2) * buckets // length
        table = np.bincount(pairs @ [buckets, 1], minlength=buckets**2).reshape(buckets, buckets)
        product = np.outer(table.sum(axis=1), table.sum(axis=0)) / len(pairs)
        distance = np.sum((table - product) ** 2 / np.maximum(product, 1))
        if chdtrc((buckets - 1) ** 2, distance) < level:
            yield "The steps are not independent: one step's row foretells the next step's."


def _within_batches(rows: np.ndarray, length: int, claimed: Sampler, level: float) -> Iterator[str]:
    steps, size = rows.shape
    # The declared variance factor fixes how often two slots of a batch hold the same row.
    factor = np.ravel(np.asarray(claimed.variance_factors(1, length)))[0]
    expected = steps * size * (size * (1 + (length - 1) * factor) / length - 1) / 2
    repeats = 0 if size == 1 else _equal_pairs(rows)
    if expected < 1e-6 and repeats:
        yield "A batch holds a row twice, but the claim draws without replacement."
    elif size > 1 and expected >= 1e-6 and _is_unlikely(repeats, expected, level):
        yield (
            f"The rows of a batch are not independent: {repeats:,} pairs were equal, where "
            f"the claimed sampler gives {expected:,.0f}."
        )


def _evened(rows: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Give row j a stretch of [0, m) of length m·p_j. A uniform point in it is a uniform row."""
    ends, order = np.empty(len(weights)), np.argsort(weights)
    ends[order] = np.cumsum(1 / weights[order])
    points = ends[rows] - np.random.default_rng(0).random(rows.shape) / weights[rows]
    return np.clip(points.astype(np.int64), 0, len(weights) - 1)


def row_findings(
    drawn: Any, redrawn: Any, of_claim: Any, length: int, claimed: Sampler, level: float
) -> Iterator[str]:
    """`redrawn` comes from another key. `of_claim` is given when the claim is an epoch order."""
    rows, level = np.asarray(drawn, np.int64), level / _TESTS
    if rows.min() < 0 or rows.max() >= length:
        yield f"The rows run from {rows.min():,} to {rows.max():,}, outside 0..{length - 1:,}."
    elif of_claim is not None:
        if not np.array_equal(rows, of_claim):
            yield f"The rows are not those of the claimed {type(claimed).__name__}."
    elif length > 1:
        weights = claimed.row_weights(length)
        even = rows if weights is None else _evened(rows, np.asarray(weights, np.float64))
        uneven = list(_uniformity(even, length, level))
        if uneven and weights is not None:
            uneven = ["The rows are not drawn with the claimed probabilities."]
        yield from uneven or _independence(even, length, level)
        yield from () if uneven else _within_batches(even, length, claimed, level)
        if rows.shape[1] < length and np.array_equal(rows, redrawn):
            yield "The rows do not depend on the key, so every seed takes the same path."
