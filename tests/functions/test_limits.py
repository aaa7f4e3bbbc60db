"""Very many elements, and several threads at once."""

from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from trial import Trial

import jaxnorm


@pytest.mark.parametrize("masked", [False, True])
def test_counts_above_what_float32_can_step_through(backend, masked):
    size = 2**24 + 2**21
    x = np.zeros((size, 1), jnp.bfloat16)
    x[2**24 :] = 9  # one in nine
    mask = np.ones((size, 1), bool) if masked else None
    moments = backend.run(lambda x, mask: jaxnorm.moments(x, mask=mask), x, mask)
    assert_allclose(np.ravel(moments), [size, 1, 8], rtol=2e-6)


def test_calls_from_several_threads(backend):
    trial = Trial("group", (2, 2100, 32), groups=4, activation="silu")
    operands, dy, _ = trial.problem()
    compiled = jax.jit(trial.both_ways).lower(operands, dy).compile()
    inputs = [operands | {"x": operands["x"] ** power} for power in (1, 2, 3, 4)]
    expected = [jax.device_get(compiled(arrays, dy)) for arrays in inputs]
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda arrays: jax.device_get(compiled(arrays, dy)), inputs * 4)
    jax.tree.map(assert_array_equal, list(results), expected * 4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("norm", "shape", "axis"),
    [
        ("batch", (2**25 + 2**13, 64), -1),
        ("batch", (2**31 + 2**19, 1), -1),
        ("instance", (2, 2, 2**29 + 2**17), 1),
    ],
)
def test_more_than_two_to_the_31_elements(norm, shape, axis):
    """Along its longest axis x is -1, -1, 1, 1, ..., so y is x. dy is 3, 1, 3, 1, ..."""
    long = int(np.argmax(shape))

    def repeating(*pattern):
        tiled = np.tile(np.array(pattern, jnp.bfloat16), shape[long] // 4)
        return np.broadcast_to(
            np.expand_dims(tiled, [i for i in range(len(shape)) if i != long]), shape
        )

    def function(x, bias):
        options = {"axis": axis, "epsilon": 0, "implementation": "native"}
        if norm == "batch":
            return jaxnorm.batch_norm(x, None, bias, **options)[0]
        return jaxnorm.instance_norm(x, None, bias, **options)

    def assert_repeats(values, *pattern):
        values = np.moveaxis(np.asarray(values), long, 0)
        for start in range(0, len(values), 2**20):
            piece = values[start : start + 2**20].astype(np.float32)
            assert np.abs(piece.reshape(-1, 4, piece[0].size) - np.c_[[*pattern]]).max() < 1e-5

    with jax.default_device(jax.devices("cpu")[0]):
        x, bias = jnp.asarray(repeating(-1, -1, 1, 1)), jnp.zeros(shape[axis])
        assert x.size > 2**31
        assert_repeats(jax.jit(function)(x, bias), -1, -1, 1, 1)
        dy = jnp.asarray(repeating(3, 1, 3, 1))
        dx, dbias = jax.jit(lambda x, b, dy: jax.vjp(function, x, b)[1](dy))(x, bias, dy)
    assert_repeats(dx, 1, -1, 1, -1)
    assert_allclose(dbias, 2 * x.size / shape[axis], rtol=1e-6)
