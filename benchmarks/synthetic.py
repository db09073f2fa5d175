"""Synthetic text-like data with the shape of RCV1. It is not RCV1."""

import numpy as np
import scipy.sparse as sp

RCV1_ROWS = 781_265
RCV1_COLUMNS = 47_152

_BLOCK_ROWS = 4096
# Words drawn per row; repeats merge, which leaves about 75 non-zeros.
_MEAN_WORDS = 77.5
# Word r has frequency proportional to 1 / (r + offset): Zipf without stop words.
_ZIPF_OFFSET = 30.0
# Label noise relative to the spread of the true scores.
_NOISE = 0.16


def rcv1_like(
    rows: int, columns: int = RCV1_COLUMNS, seed: int = 0
) -> tuple[sp.csr_matrix, np.ndarray]:
    """Draw float32 TF-IDF rows of unit norm, and labels -1 or +1.

    The labels come from a noisy linear model, which itself errs on about 5% of
    rows. The model depends on `columns` alone, so another `seed` gives a test set.
    """
    fixed = np.random.default_rng([0, columns])
    ranks = np.arange(columns)
    # Frequent words are scattered over the columns, as in a real vocabulary.
    column_of_rank = fixed.permutation(columns).astype(np.int32)
    rarity = np.empty(columns)
    rarity[column_of_rank] = np.log(ranks + _ZIPF_OFFSET)
    # Frequent words carry most of the signal, so that it can be learnt.
    truth = np.empty(columns)
    truth[column_of_rank] = fixed.normal(size=columns) / np.sqrt(1 + ranks / 300)
    pilot = _block(fixed, _lengths(fixed, _BLOCK_ROWS), column_of_rank, rarity) @ truth
    threshold, noise = np.median(pilot), _NOISE * pilot.std()
    # Every row has about the same sum, so this balances the classes without a bias.
    sums = _block(fixed, _lengths(fixed, _BLOCK_ROWS), column_of_rank, rarity).sum(1)
    truth -= threshold / sums.mean()

    random = np.random.default_rng([1, seed])
    lengths = _lengths(random, rows)
    values = np.empty(lengths.sum(), np.float32)
    indices = np.empty(lengths.sum(), np.int32)
    starts = np.zeros(rows + 1, np.int64)
    labels = np.empty(rows, np.float32)
    for first in range(0, rows, _BLOCK_ROWS):
        last = min(first + _BLOCK_ROWS, rows)
        block = _block(random, lengths[first:last], column_of_rank, rarity)
        starts[first + 1 : last + 1] = starts[first] + block.indptr[1:]
        values[starts[first] : starts[last]] = block.data
        indices[starts[first] : starts[last]] = block.indices
        scores = block @ truth + noise * random.normal(size=last - first)
        labels[first:last] = np.where(scores > 0, 1, -1)
    used = starts[-1]
    matrix = sp.csr_matrix((values[:used], indices[:used], starts), (rows, columns))
    return matrix, labels


def _lengths(random: np.random.Generator, rows: int) -> np.ndarray:
    spread = 0.6
    centre = np.log(_MEAN_WORDS) - spread**2 / 2
    return np.ceil(random.lognormal(centre, spread, rows)).astype(np.int64)


def _block(
    random: np.random.Generator,
    lengths: np.ndarray,
    column_of_rank: np.ndarray,
    rarity: np.ndarray,
) -> sp.csr_matrix:
    columns = len(column_of_rank)
    growth = 1 + columns / _ZIPF_OFFSET
    ranks = _ZIPF_OFFSET * (growth ** random.random(lengths.sum()) - 1)
    words = column_of_rank[np.minimum(ranks.astype(np.int64), columns - 1)]
    starts = np.concatenate([[0], np.cumsum(lengths)])
    block = sp.csr_matrix((np.ones(len(words)), words, starts), (len(lengths), columns))
    block.sum_duplicates()
    block.data = (1 + np.log(block.data)) * rarity[block.indices]
    norms = np.sqrt(np.add.reduceat(block.data**2, block.indptr[:-1]))
    block.data /= np.repeat(norms, np.diff(block.indptr))
    return block
