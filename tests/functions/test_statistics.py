"""merge_moments and update_running."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxnorm import Moments, merge_moments, moments, update_running

OLD = np.float32([5]), np.float32([7])


def of(*values):
    return moments(np.float32(values).reshape(-1, 1))


def merged(*parts):
    return np.ravel(merge_moments(jax.tree.map(lambda *rows: jnp.stack(rows), *parts)))


def test_merge_weighs_by_count():
    assert_array_equal(merged(of(0, 0, 0), of(10)), [4, 2.5, 18.75])
    assert_array_equal(merged(of(0, 2), of(10, 12)), [4, 6, 26])
    assert_array_equal(merged(of(9999), of(10001)), [2, 10000, 1])


def test_merge_ignores_empty_parts_whatever_they_hold():
    junk = Moments(jnp.zeros(1), jnp.full(1, np.nan), jnp.full(1, np.inf))
    assert_array_equal(merged(junk, of(1, 3)), [2, 2, 1])
    assert_array_equal(merged(junk, junk), 0)
    assert_array_equal(merge_moments(Moments(*np.zeros((3, 0, 2)))), np.zeros((3, 2)))


def test_merge_widens_half_and_integer_input():
    half = jnp.float16([[60000], [60000]])
    result = merge_moments(Moments(np.array([[50000], [70000]]), half, half))
    assert result.count.dtype == result.mean.dtype == result.var.dtype == np.float32
    assert_allclose(np.ravel(result), [120000, 60000, 60000], rtol=1e-6)


def test_gradient_of_merge():
    x = np.random.default_rng(0).standard_normal((3, 4, 2), np.float32)
    gradient = jax.grad(lambda x: merge_moments(jax.vmap(moments)(x)).var.sum())(x)
    assert_allclose(gradient, (x - x.mean((0, 1))) / 6, atol=1e-6)


@pytest.mark.parametrize(
    ("batch", "options", "expected"),
    [
        ((1, 3), {"momentum": 0.0}, [2, 1]),
        ((1, 3), {"momentum": 0.0, "unbiased": True}, [2, 2]),
        ((1, 3), {"momentum": 0.75}, [4.25, 5.5]),
        ((1, 3), {"momentum": 1}, [5, 7]),
        ((1,), {"momentum": 0.5}, [3, 3.5]),
        ((1,), {"momentum": 0.5, "unbiased": True}, [3, 7]),
        ((), {"momentum": 0.5}, [5, 7]),
        ((1, np.inf), {"momentum": 0.5, "skip_nonfinite": True}, [5, 7]),
        ((-1e30, 1e30), {"momentum": 0.5, "skip_nonfinite": True}, [5, 7]),
    ],
)
def test_update(implementation, batch, options, expected):
    assert_array_equal(np.ravel(update_running(*OLD, of(*batch), **options)), expected)


def test_update_decides_channel_by_channel_and_hides_nothing_by_default():
    batch = moments(np.float32([[1, 1], [3, np.nan]]))
    old = np.zeros((2, 2), np.float32)
    assert_array_equal(update_running(*old, batch, momentum=0.0)[0], [2, np.nan])
    assert_array_equal(update_running(*old, batch, momentum=0.0, skip_nonfinite=True)[0], [2, 0])


def test_update_takes_a_traced_momentum_and_keeps_the_state_s_type():
    old = jax.tree.map(jnp.bfloat16, OLD)
    with jax.numpy_dtype_promotion("strict"):
        new = jax.jit(lambda momentum: update_running(*old, of(1, 3), momentum=momentum))(0.75)
    assert [(value.dtype, value.item()) for value in new] == [
        (jnp.bfloat16, v) for v in (4.25, 5.5)
    ]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: update_running(*OLD, of(1), momentum=1.5), ValueError, "from 0 to 1, got 1.5"),
        (lambda: update_running(*OLD, of(1), momentum=None), TypeError, "momentum must be"),
        (lambda: update_running(*OLD, OLD, momentum=0.5), TypeError, "must be a jaxnorm.Moments"),
        (lambda: update_running(0, 1, of(1), momentum=0.5), ValueError, "must have the shape"),
        (lambda: merge_moments(of(1)), ValueError, r"\[K, C\] arrays"),
        (lambda: merge_moments(Moments(1, *OLD)), ValueError, "one shape"),
    ],
)
def test_wrong_argument(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("sequence", [tuple, list])
@pytest.mark.parametrize("length", [1, 2, 3, 4])
def test_a_sequence_of_moments_is_merged(sequence, length):
    result = merge_moments(sequence(of(2 * i, 2 * i + 1) for i in range(length)))
    values = np.arange(2 * length)
    assert_allclose(np.ravel(result), [values.size, values.mean(), values.var()], rtol=1e-6)


def test_running_statistics_with_jit_disabled():
    zero, one = np.float32([0]), np.float32([1])
    with jax.disable_jit():
        mean, var = update_running(zero, one, of(1, 3), momentum=0.99)
    assert_allclose([mean[0], var[0]], [0.02, 1], rtol=1e-5)
