"""Random programs with special values, roundings, contexts, refs and degenerate shapes.

They run eagerly, where XLA leaves no rounding out.
"""

import contextlib
import os
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.xla_metadata import set_xla_metadata
from lookalikes import KNOWN
from spellings import WRITTEN_OUT

import jaxnorm

SHAPES = [(2, 3, 4)] * 6 + [(1, 1, 1), (1, 1, 4), (2, 1, 1), (0, 3, 4)]
SPECIAL = [0.0, np.inf, -np.inf, np.nan]
FIRST = int(os.environ.get("JAXNORM_SEED", 0))
SEEDS = range(FIRST, FIRST + int(os.environ.get("JAXNORM_TRIALS", 40)))


def program(seed, x, other, state):
    """Its result, and the largest step of the types that a value passed through."""
    draw, step_size = random.Random(seed), 1e-5

    def small():
        values = jnp.cos(jnp.arange(x.shape[-1]) + draw.random()) + 2
        special = draw.choice(SPECIAL)
        return draw.choice(
            [values, values, 1.5, special, 1 / (values * 0), special + other.sum() * 0]
        )

    def context():
        return set_xla_metadata(mark="a") if draw.random() < 0.15 else contextlib.nullcontext()

    given = draw.choice(
        [lambda: x, lambda: x + other, lambda: x + 1.0, lambda: jnp.where(False, other, x)]
    )()
    weight = jnp.linspace(1, 2, x.shape[-1])
    written_out = [f for name, f in WRITTEN_OUT.items() if name != "std"]  # which has no epsilon
    norms = [
        lambda: jaxnorm.layer_norm(given, weight, weight),
        lambda: jaxnorm.rms_norm(given),
        lambda: jaxnorm.batch_norm(given, weight, weight)[0],
        lambda: jaxnorm.group_norm(given, num_groups=1),
        lambda: draw.choice(written_out)(given, weight),
    ]
    with context():
        y = draw.choice(norms)()
    for step in draw.choices("mmrrcaas", k=3):
        with context():
            if step == "m":
                y = draw.choice([jnp.add, jnp.subtract, jnp.multiply, jnp.divide])(y, small())
            elif step == "r":
                y = y + jnp.where(other > 1, draw.choice([1.0, *SPECIAL]), other)
            elif step == "c":
                narrow = draw.choice([jnp.bfloat16, jnp.float16])
                y, step_size = (
                    y.astype(narrow).astype(y.dtype),
                    max(step_size, jnp.finfo(narrow).eps),
                )
            elif step == "a":
                y = draw.choice(KNOWN)[1](y)
            else:
                state[...] += jnp.nan_to_num(jnp.tanh(y)).sum()
    return y, float(step_size)


@pytest.mark.parametrize("seed", SEEDS)
def test_it_means_the_same(seed):
    rng = np.random.default_rng(seed)
    x, other = jnp.float32(rng.standard_normal((2, *SHAPES[seed % len(SHAPES)])))
    states = [jax.new_ref(jnp.zeros(())) for _ in "ab"]
    right, step = program(seed, x, other, states[0])
    found, _ = jaxnorm.fuse(program)(seed, x, other, states[1])
    assert jax.typeof(found) == jax.typeof(right)
    # A value next to a tie may round to either side. Losing the rounding would move them all.
    np.testing.assert_allclose(found, right, rtol=16 * step, atol=16 * step)
    assert np.isclose(found, right, 5e-5, 5e-5, equal_nan=True).sum() >= 0.8 * found.size
    np.testing.assert_allclose(states[1][...], states[0][...], atol=100 * step)
    if seed % 200 == 0:
        jax.clear_caches()
