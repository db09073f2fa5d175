import importlib
import itertools
from collections import Counter, defaultdict
from pathlib import Path

import jax
import numpy as np
import pytest
from scipy.special import logsumexp


@pytest.fixture
def crf(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks" / "bottou")
    return importlib.import_module("crf")


@pytest.mark.parametrize("length", [1, 3, 5])
def test_likelihood_and_best_tags_match_enumeration(crf, length):
    random = np.random.default_rng(length)
    weights = {"emission": 3 * random.normal(size=(6, 3)), "transition": random.normal(size=(3, 3))}
    features, tags = random.integers(7, size=(5, 2)), random.integers(3, size=5)
    sentence = {"features": features, "tags": tags, "present": np.arange(5) < length}
    # Feature 6 is unknown, and weighs nothing.
    emitted = np.vstack([weights["emission"], np.zeros(3)])[features].sum(axis=1)
    scores = {
        path: emitted[np.arange(length), path].sum()
        + sum(weights["transition"][pair] for pair in itertools.pairwise(path))
        for path in itertools.product(range(3), repeat=length)
    }
    expected = logsumexp(list(scores.values())) - scores[tuple(tags[:length])]
    assert jax.jit(crf.negative_log_likelihood)(weights, sentence) == pytest.approx(expected, 1e-4)
    found = jax.jit(crf.best_tags)(weights, sentence)
    assert tuple(found[:length].tolist()) == max(scores, key=scores.get)


def test_chunks_follow_the_shared_tasks_rules(crf):
    tags = ["B-NP", "I-NP", "B-NP", "I-VP", "O", "I-NP"]
    assert crf.conll.chunks(tags) == {(0, 2, "NP"), (2, 3, "NP"), (3, 4, "VP"), (5, 6, "NP")}
    sentence = [("word", "NN", tag) for tag in tags]
    # Two of three guessed chunks are right, of four true ones.
    guessed = ["B-NP", "I-NP", "I-NP", "B-VP", "O", "B-NP"]
    assert crf.conll.chunk_f1([sentence], [guessed]) == pytest.approx(400 / 7)


@pytest.mark.slow
def test_the_baseline_and_the_weight_count_are_the_published_ones(crf, data_dir):
    train, test = (
        crf.conll.read(data_dir / f"conll2000_{part}.txt.gz") for part in ("train", "test")
    )
    counts = defaultdict(Counter)
    for _, part_of_speech, tag in itertools.chain(*train):
        counts[part_of_speech][tag] += 1
    guesses = [[counts[token[1]].most_common(1)[0][0] for token in one] for one in test]
    assert round(crf.conll.chunk_f1(test, guesses), 2) == 77.07
    vocabulary = crf.conll.Vocabulary(train)
    tags = len(vocabulary.tags)
    assert (len(vocabulary.features) + tags) * tags == 1_679_700
