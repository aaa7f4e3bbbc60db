"""Haiku keeps a model's state beside its results."""

import jax
import pytest
from formulas import X, assert_close

import jaxnorm

hk = pytest.importorskip("haiku", exc_type=ImportError)


def test_fuse_inside_a_transform():
    def network(wrap):
        def forward(x):
            y = wrap(
                lambda: hk.dropout(hk.next_rng_key(), 0.5, hk.BatchNorm(True, True, 0.9)(x, True))
            )()
            return hk.dropout(hk.next_rng_key(), 0.5, y)

        return hk.transform_with_state(forward)

    key, stock, fused = jax.random.key(0), network(lambda f: f), network(jaxnorm.fuse)
    variables = stock.init(key, X)
    assert_close(fused.init(key, X), variables)
    assert_close(fused.apply(*variables, key, X), stock.apply(*variables, key, X))
