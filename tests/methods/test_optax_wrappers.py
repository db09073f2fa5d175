"""Optimisers that bend optax's conventions either work or are refused."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import contrib

import sgdjax as sj
from tests.toy import FEATURES, KEY, REAL, START

X0, STEPS = {"slopes": START[:3], "last": START[3]}, 6


def loss(x, example):
    features, target = example
    return (features[:3] @ x["slopes"] + features[3] * x["last"] - target) ** 2 / 2


def found_by(optimiser):
    problem, method = sj.FiniteSum(loss, (FEATURES, REAL)), sj.Optax(optimiser, sampler=sj.Cyclic())
    return sj.run(problem, method, X0, key=KEY, steps=STEPS, at=[0], metrics=[]).x


def by_hand(optimiser, extras=lambda objective: {}):
    def train(carry, example):
        x, state = carry
        given = extras(lambda x: loss(x, example))
        with jax.numpy_dtype_promotion("standard"):
            updates, state = optimiser.update(jax.grad(loss)(x, example), state, x, **given)
        return (optax.apply_updates(x, updates), state), None

    x0 = jax.tree.map(jnp.asarray, X0)
    return jax.lax.scan(train, (x0, optimiser.init(x0)), (FEATURES[:STEPS], REAL[:STEPS]))[0]


def assert_close(found, expected):
    for name in X0:
        assert np.abs(found[name] - X0[name]).max() > 1e-3
        np.testing.assert_allclose(found[name], expected[name], rtol=1e-5)


@pytest.mark.parametrize("opaque", [False, True])
def test_sam_gets_the_gradient_of_the_batch(opaque):
    sam = contrib.sam(optax.sgd(0.1), optax.sgd(0.05), opaque_mode=opaque)
    optimiser = optax.chain(optax.clip(5.0), sam)
    expected, _ = by_hand(optimiser, lambda own: {"grad_fn": lambda x, _: jax.grad(own)(x)})
    assert_close(found_by(optimiser), expected)


@pytest.mark.slow
def test_sophia_gets_the_objective_of_the_batch():
    optimiser = contrib.sophia(0.1)
    assert_close(found_by(optimiser), by_hand(optimiser, lambda own: {"obj_fn": own})[0])


def test_only_the_schedule_free_part_of_a_partition_is_read_out():
    parts = {"free": contrib.schedule_free_sgd(0.1, b1=0.8), "plain": optax.sgd(0.1)}
    optimiser = optax.partition(parts, {"slopes": "free", "last": "plain"})
    x, state = by_hand(optimiser)
    base = state.inner_states["free"].inner_state.z["slopes"]
    assert_close(found_by(optimiser), x | {"slopes": (x["slopes"] - 0.2 * base) / 0.8})


@pytest.mark.parametrize(
    ("optimiser", "message"),
    [
        (contrib.dpsgd(0.1, 1e6, 0.0, key=0), "DP-SGD.*write it as a Method"),
        (optax.lookahead(optax.sgd(0.1), 2, 0.5), "lookahead.*write it as a Method"),
        (optax.flatten(contrib.schedule_free_sgd(0.1)), "pass readout="),
        (optax.stateless_with_tree_map(lambda g, _: -g.sum()), r"'slopes'\]\(\).*'slopes'\]\(3,\)"),
    ],
)
def test_what_cannot_work_is_refused(optimiser, message):
    with pytest.raises(ValueError, match=message):
        found_by(optimiser)
