"""Inputs that other libraries' norms get wrong, on one device and on every back end."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from trial import Trial

import jaxnorm

pytestmark = pytest.mark.numerics

NORMS = {
    "batch": lambda x, *args, **options: jaxnorm.batch_norm(x, *args, **options)[0],
    "group": lambda x, *args, **options: jaxnorm.group_norm(x, *args, num_groups=1, **options),
    "instance": jaxnorm.instance_norm,
}
each_norm = pytest.mark.parametrize("norm", NORMS.values(), ids=list(NORMS))
each_axis = pytest.mark.parametrize("axis", [-1, 1])


def channel(*values, dtype=np.float32):
    return np.array(values, dtype).reshape(1, -1, 1)


def standardized(x, axes):
    x = x.astype(np.float64)
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)


@each_norm
@pytest.mark.parametrize(
    ("x", "dtype"),
    [
        (channel(9999, 10001), None),
        (channel(-300, 300, dtype=np.float16), None),
        (channel(60000, 70000), np.float16),
    ],
    ids=["cancellation", "half overflow", "early rounding"],
)
def test_two_values_become_minus_and_plus_one(backend, norm, x, dtype):
    y = backend.run(lambda x: norm(x, dtype=dtype, epsilon=0), x)
    assert_allclose(y.ravel(), [-1, 1], rtol=1e-6)


def test_variance_does_not_cancel(backend):
    assert_array_equal(backend.run(jaxnorm.moments, channel(9999, 10001)), [[2], [10000], [1]])


@pytest.mark.parametrize(("name", "axes"), [("batch", (0, 1, 2)), ("group", (1, 2, 3))])
def test_large_mean(backend, name, axes):
    x = np.random.default_rng(0).normal(1000, 1, (16, 32, 32, 32)).astype(np.float32)
    assert np.abs(backend.run(NORMS[name], x) - standardized(x, axes)).max() < 5e-6


@each_norm
@each_axis
@pytest.mark.parametrize("shape", [(1, 100, 1), (3, 333, 7)])
def test_constant_channel_gives_the_bias_exactly(backend, norm, axis, shape):
    x = np.moveaxis(np.full(shape, 1e10 / 3, np.float32), -1, axis)
    bias = np.full(shape[-1], 0.3, np.float32)
    assert_array_equal(backend.run(lambda x: norm(x, 7 * bias, bias, axis=axis), x), bias[0])


@each_axis
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("length", [128, 256, 512, 1024])
def test_a_few_values_before_a_flat_tail(backend, axis, length, masked):
    """The first values mislead a pivot, and equal terms all round the same way."""
    rng = np.random.default_rng(0)
    leading = np.arange(length)[:, None] < rng.integers(1, length // 2, 2048)
    x = (rng.uniform(-1, 1, 2048) + leading * rng.uniform(1, 3, 2048)).astype(np.float32)
    mask = np.ones((1, 1, 1), bool) if masked else None
    moments = backend.run(
        lambda x: jaxnorm.moments(x, axis=axis, mask=mask), np.moveaxis(x[None], -1, axis)
    )
    assert_allclose(moments.var, x.var(0, np.float64), rtol=5e-6)


def test_given_statistics_are_not_rounded_to_half(backend):
    x = channel(100.5, dtype=jnp.bfloat16)
    y = backend.run(jaxnorm.normalize, x, np.float32([100.25]), np.float32([0.01]))
    assert y.dtype == jnp.bfloat16 and y.item() == 2.5


def test_long_sums(backend):
    x = np.random.default_rng(0).standard_normal((1, 224, 224, 160, 1), np.float32)
    y = backend.run(jaxnorm.instance_norm, x)
    assert np.abs(y - standardized(x, (1, 2, 3))).max() < 2e-6


@pytest.mark.parametrize("shape", [(31, 31, 2), (15, 15, 15, 1), (60, 30, 2)], ids=str)
def test_the_variance_of_a_small_array_of_zeros_and_ones(backend, shape):
    x = np.float32(np.random.default_rng(0).random(shape) < 0.2)
    expected = np.float64(x).reshape(-1, shape[-1]).var(0)
    np.testing.assert_allclose(backend.run(jaxnorm.moments, x).var, expected, rtol=2e-6)


def test_moments_of_half_parts_merge_in_float32(backend):
    parts = np.random.default_rng(0).normal(3, 2, (150, 500, 1)).astype(np.float16)
    merged = backend.run(lambda x: jaxnorm.merge_moments(jax.vmap(jaxnorm.moments)(x)), parts)
    assert {value.dtype for value in merged} == {np.dtype(np.float32)}
    exact = parts.astype(np.float64)
    assert_allclose(np.ravel(merged), [75000, exact.mean(), exact.var()], rtol=1e-6)


def test_everything_masked(backend):
    def step(x, scale, bias):
        def forward(*operands):
            return jaxnorm.batch_norm(*operands, mask=False, residual=x, activation="relu")

        y, pull_back, moments = jax.vjp(forward, x, scale, bias, has_aux=True)
        return y, moments, pull_back(jnp.ones_like(y))

    y, moments, gradients = backend.run(step, channel(1, -4), np.float32([2]), np.float32([3]))
    assert_array_equal(y.ravel(), [4, 0])
    assert_array_equal(moments, 0)
    assert_array_equal(gradients[0], 0)
    assert_array_equal(gradients[1:], [[0], [1]])


@each_norm
@pytest.mark.parametrize("shape", [(0, 1), (0, 3, 2), (2, 0, 2), (2, 3, 0)])
def test_empty_arrays(implementation, norm, shape):
    x, scale = np.zeros(shape, np.float32), np.ones(shape[-1], np.float32)
    y, pull_back = jax.vjp(lambda x, s: norm(x, s, s, residual=x, activation="relu"), x, scale)
    dx, dscale = pull_back(y)
    assert y.shape == dx.shape == shape
    assert_array_equal(dscale, np.zeros_like(scale))
    if 0 in shape[:-1]:
        assert_array_equal(jaxnorm.moments(x), np.zeros((3, shape[-1])))


@pytest.mark.parametrize(
    "trial",
    [
        Trial("batch", (4, 9, 8), mask="lengths"),
        Trial("batch", (4, 8, 40), axis=1, mask="random", residual="float32", activation="relu"),
        Trial("group", (4, 9, 6), groups=2, mask="random", pre_bias="sample", activation="silu"),
        Trial("instance", (4, 9, 6), mask="lengths", residual="float32", activation="silu"),
        Trial("given", (4, 9, 6), mask="samples", residual="float32", activation="leaky_relu"),
    ],
    ids=str,
)
@pytest.mark.parametrize("junk", [np.nan, np.inf, -3e38])
def test_unused_padding_reaches_nothing(backend, trial, junk):
    operands, dy, _ = trial.problem()
    mask = np.broadcast_to(operands["mask"], dy.shape)
    dy = np.where(mask, dy, 0)
    spoiled = {k: np.where(mask, operands[k], junk) for k in operands.keys() & {"x", "residual"}}
    expected = backend.run(trial.both_ways, operands, dy)
    results = backend.run(trial.both_ways, operands | spoiled, dy)
    if np.isnan(junk):
        assert np.isnan(results["y"][~mask]).all(), "masked positions are still normalized"
    for found in (results, expected):
        found["y"] = np.where(mask, found["y"], 0)
    for name, value in results.items():
        assert np.isfinite(value).all(), name
        assert_allclose(value, expected[name], rtol=1e-6, atol=1e-6, err_msg=name)


def test_frozen_statistics(backend):
    def loss(x, scale, bias):
        return jaxnorm.normalize(x, jnp.ones(1), jnp.full(1, 4.0), scale, bias, epsilon=0).sum()

    gradient = jax.grad(loss, (0, 1, 2))
    dx, *rest = backend.run(gradient, channel(1, 5), np.float32([3]), np.float32([0]))
    assert_array_equal(dx, 1.5)
    assert_array_equal(rest, 2)
    dx, *_ = backend.run(gradient, channel(1, np.inf), np.float32([3]), np.float32([0]))
    assert_array_equal(dx, 1.5)


def test_two_forwards_one_backward(backend):
    real, fake = np.random.default_rng(0).standard_normal((2, 6, 5), np.float32)

    def critic(scale, x):
        return jaxnorm.batch_norm(x, scale, activation="silu")[0].sum()

    def gradients(scale):
        both = jax.grad(lambda scale: critic(scale, real) - critic(scale, fake))(scale)
        return both, jax.grad(critic)(scale, real) - jax.grad(critic)(scale, fake)

    assert_allclose(*backend.run(gradients, np.ones(5, np.float32)), atol=1e-6)


def test_gradients_flow_through_the_moments(backend):
    x = np.random.default_rng(0).standard_normal((6, 5), np.float32)

    def gradients(x):
        def score(moments):
            return (3 * moments.mean + moments.var).sum()

        return (
            jax.grad(lambda x: score(jaxnorm.batch_norm(x, activation="relu")[1]))(x),
            jax.grad(lambda x: score(jaxnorm.moments(x)))(x),
        )

    for dx in backend.run(gradients, x):
        assert_allclose(dx, (3 + 2 * (x - x.mean(0))) / 6, atol=1e-6)


@pytest.mark.parametrize("shape", [(140000, 1), (65536, 1, 1, 1)])
def test_long_batch(backend, shape):
    Trial("batch", shape).check(backend)


@pytest.mark.parametrize("activation", ["relu", "leaky_relu"])
def test_slope_at_zero_is_jax_s(backend, activation):
    def loss(bias, residual):
        x = jnp.ones((4, 8))
        return jaxnorm.batch_norm(x, None, bias, residual=residual, activation=activation)[0].sum()

    slope = jax.grad(getattr(jax.nn, activation))(0.0)
    with jax.set_mesh(jax.sharding.Mesh([backend.device], ("only",))):
        for residual in (None, jnp.zeros((4, 8))):
            assert_array_equal(backend.run(jax.grad(loss), jnp.zeros(8), residual), 4 * slope)


def test_silu_over_the_whole_range(backend):
    z = np.concatenate([np.linspace(-110, 110, 4001), [-3e38, -1e10, 1e10, 3e38]])
    z = z.astype(np.float32)[:, None]

    def silu(z):
        return jaxnorm.normalize(z, jnp.zeros(1), jnp.ones(1), epsilon=0, activation="silu")

    sigmoid = np.exp(-np.logaddexp(0, -z.astype(np.float64)))
    assert_allclose(backend.run(silu, z), z * sigmoid, rtol=1e-6, atol=1e-7)
    slope = backend.run(jax.grad(lambda z: silu(z).sum()), z)
    assert_allclose(slope, sigmoid * (1 + z * (1 - sigmoid)), rtol=0, atol=2e-7)


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16])
def test_every_half_value_converts_and_rounds_to_even(backend, dtype):
    every = np.arange(2**16, dtype=np.uint16).view(dtype).reshape(-1, 16)
    exact = every.astype(np.float32)
    # XLA flushes float32's subnormals, which are also bfloat16's.
    normal = ~(np.abs(exact) < 1e-30)

    def identity(x, residual, out):
        zeros = jnp.zeros(16)
        return jaxnorm.normalize(x, zeros, zeros + 1, epsilon=0, residual=residual, dtype=out)

    widened = backend.run(lambda x: identity(x, None, np.float32), every)
    assert_array_equal(widened[normal], exact[normal])
    tie = 1 << (12 if dtype == np.float16 else 15)
    for extra in (tie - 1, tie, tie + 1):
        values = (exact.view(np.uint32) + extra).view(np.float32)
        rounded = backend.run(lambda r: identity(jnp.zeros(r.shape, dtype), r, dtype), values)
        with np.errstate(all="ignore"):
            expected = values.astype(dtype).astype(np.float32)
        assert_array_equal(rounded.astype(np.float32)[normal], expected[normal])


@pytest.mark.parametrize("junk", [np.nan, np.inf])
@pytest.mark.parametrize(
    ("trial", "spoiled"),
    [
        (Trial("batch", (8, 90, 3), activation="relu"), np.s_[:, :, 1]),
        (Trial("batch", (8, 3, 5), axis=1), np.s_[:, 1]),
        (Trial("group", (8, 90, 6), groups=3, activation="silu"), np.s_[1, :, :2]),
        (Trial("instance", (8, 3, 90), axis=1, activation="relu"), np.s_[1, 1]),
    ],
    ids=lambda value: str(value) if isinstance(value, Trial) else "",
)
def test_a_bad_value_spoils_only_its_own_statistic(backend, trial, spoiled, junk):
    operands, dy, _ = trial.problem()
    expected = backend.run(trial.both_ways, operands, dy)
    operands["x"] = operands["x"].copy()
    operands["x"][1, 1, 1] = junk
    results = backend.run(trial.both_ways, operands, dy)
    inside = np.zeros(dy.shape, bool)
    inside[spoiled] = True
    assert np.isnan(results["y"][inside]).all()
    for name in ("y", "dx"):
        assert_array_equal(results[name][~inside], expected[name][~inside])


def test_the_same_bits_every_time(backend):
    trial = Trial("group", (3, 2000, 48), groups=4, activation="silu")
    operands, dy, _ = trial.problem()
    first, second = (backend.run(trial.both_ways, operands, dy) for _ in range(2))
    jax.tree.map(assert_array_equal, first, second)


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.float64])
@pytest.mark.parametrize("length", [2, 3000])
def test_an_overflow_is_not_hidden(backend, dtype, length):
    """One square overflows, or only their sum."""
    largest = float(jnp.finfo(dtype).max)
    sizes = np.array([largest**0.8, largest / 4, largest**0.5 / 8])
    x = (sizes[:, None] * np.resize([1, 3], length)).astype(dtype)

    def norms(x):
        columns = x.T[None]
        centered = [norm(columns)[0].T for norm in (NORMS["batch"], jaxnorm.instance_norm)]
        return [
            *centered,
            jaxnorm.batch_norm(x[None], axis=1)[0][0],
            jaxnorm.layer_norm(x),
        ], jaxnorm.rms_norm(x)

    with jax.enable_x64(dtype == np.float64):
        centered, rms = jax.tree.map(lambda y: np.asarray(y, float), backend.run(norms, x))
    for y, right in [*((y, [-1, 1]) for y in centered), (rms, np.array([1, 3]) / 5**0.5)]:
        assert (np.isnan(y) | np.isclose(y, np.resize(right, length), rtol=0.02)).all()


def test_beside_an_infinity_rms_norm_gives_zeros_as_flax_does(backend):
    y = backend.run(jaxnorm.rms_norm, np.float32([[1, -np.inf, 2], [1, np.nan, 2], [2, 2, 2]]))
    assert_allclose(y, [[0, np.nan, 0], [np.nan] * 3, [1] * 3], rtol=1e-5)


def test_a_wider_operand_is_not_narrowed(backend):
    x, wide = np.float32([[1, -2, 3, 0.5]]), np.full((1, 4), 1e9)

    def norms(x, wide):
        return (
            jaxnorm.layer_norm(x, residual=wide, dtype="float64") - 1e9,
            jaxnorm.layer_norm(x, None, wide[0], dtype="float64") - 1e9,
            jaxnorm.add_layer_norm(x, 0 * x, None, 0.25 - wide[0], residual=wide - 0.25)[0],
            jaxnorm.batch_norm(x.T, residual=wide.T, dtype="float64")[0].T - 1e9,
        ), jaxnorm.batch_norm(x.T, dtype="float64")[1]

    with jax.enable_x64(True):
        results, moments = backend.run(norms, x, wide)
    assert_allclose(np.concatenate(results), standardized(x, 1).repeat(4, 0), atol=1e-6)
    assert moments.mean.dtype == np.float32


@pytest.mark.parametrize("wrap", [lambda f: f, jaxnorm.fuse], ids=["alone", "fuse"])
def test_a_float64_island(backend, wrap):
    def island(x, scale):
        with jax.enable_x64(True):
            wide = x.astype("float64") + 1e9
            by_hand = wide - wide.mean(-1, keepdims=True)
            by_hand /= jnp.sqrt((by_hand**2).mean(-1, keepdims=True) + 1e-5)
            y = jax.nn.relu(jaxnorm.layer_norm(wide, scale)) + NORMS["batch"](wide.T).T + by_hand
            return y.astype("float32")

    def formula(x, scale):
        y = jax.nn.standardize(x, epsilon=1e-5)
        return jax.nn.relu(y * scale) + 2 * y

    def both_ways(function):
        return lambda *args: (
            function(*args),
            jax.grad(lambda *a: function(*a)[0, 0], (0, 1))(*args),
        )

    args = np.float32([[1, -2, 3, 0.5]]), np.float32([1, 2, 3, 4])
    found, right = backend.run(both_ways(wrap(island)), *args), both_ways(formula)(*args)
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=2e-6), found, right)
    assert_allclose(wrap(island)(*args), right[0], atol=2e-6)


def test_padding_reaches_no_gradient_through_your_own_activation(backend):
    x, mask = channel(1, 3, 4, np.nan), channel(1, 1, 1, 0, dtype=bool)

    def loss(x, scale, slope, mask):
        y = NORMS["batch"](x, scale, mask=mask, activation=lambda z: jnp.tanh(slope * z))
        return (y[:, :3] ** 3).sum()

    gradient, ones = jax.grad(loss, (0, 1, 2)), np.ones(1, np.float32)
    dx, *rest = backend.run(gradient, x, ones, 2.0, mask)
    right = gradient(x[:, :3], ones, 2.0, None)
    assert dx[0, 3] == 0
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-5), (dx[:, :3], *rest), right)
