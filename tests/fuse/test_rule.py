"""Each clause of the rule for what may be fused, and programs on which a matcher could trip."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from backends import targets
from jax import lax
from jax.experimental.compute_on import compute_on
from jax.experimental.xla_metadata import set_xla_metadata
from jax.nn import relu
from jax.sharding import Mesh, NamedSharding
from numpy.testing import assert_allclose, assert_array_equal
from spellings import EPS, llama, mean

import jaxnorm
from jaxnorm import explain, fuse
from jaxnorm._fuse import arithmetic, matching

X = np.float32([[1, -2, 3, 0.5]])
ONES, ZEROS = np.ones(4, np.float32), np.zeros(4, np.float32)
BF16, F16, F32 = jnp.bfloat16, jnp.float16, jnp.float32


def ln(x, **options):
    return jaxnorm.layer_norm(x, ONES, ZEROS, epsilon=1e-6, **options)


def bn(x):
    return jaxnorm.batch_norm(x.T)[0].T


def rms(x):
    return x * lax.rsqrt(mean(x * x) + EPS)


def left(function, *args):
    """The function gives the same bits under `fuse`. Returns the report's reason."""
    args = jax.tree.map(jnp.asarray, args)
    found, right = fuse(function)(*args), function(*args)
    assert found.dtype == right.dtype
    assert_array_equal(np.float64(found), np.float64(right))
    return explain(fuse(function), *args)[0].left


def on_host(function):
    if "f" not in compute_on.__code__.co_varnames[:1]:
        return compute_on("device_host")(function)
    return compute_on(
        function, compute_type="device_host", out_memory_spaces=jax.memory.Space.Device
    )


def sharded(function):
    mesh = Mesh(jax.devices("cpu")[:2], ("d",))
    return jax.jit(function, out_shardings=NamedSharding(mesh, jax.P(None, "d")))


def tagged(z):
    with set_xla_metadata(mark="kept"):
        return relu(z)


@pytest.mark.parametrize(
    ("after", "trace"),
    [
        (lambda z: on_host(relu)(z), "_xla_compute_type"),
        (lambda z: sharded(relu)(z), "sharding"),
        (lambda z: relu(sharded(lambda z: z)(z)), "sharding"),
        (tagged, "kept"),
        (jax.jit(tagged), "kept"),
    ],
    ids=["compute_on", "out_shardings", "out_shardings between", "metadata", "metadata in a jit"],
)
def test_a_neighbour_s_context_is_kept(after, trace):
    def function(x):
        return after(ln(x))

    (row,) = explain(fuse(function), X)
    assert not row.fused and row.left
    texts = [jax.jit(f).lower(X).as_text() for f in (fuse(function), function)]
    assert texts[0].count(trace) == texts[1].count(trace) > 0


def test_a_context_that_all_share_is_no_obstacle():
    with set_xla_metadata(mark="kept"):
        assert explain(fuse(lambda x: relu(ln(x))), X)[0].fused == ("relu",)


def test_a_hand_written_norm_with_two_contexts_is_left():
    def function(x):
        with set_xla_metadata(mark="kept"):
            square = mean(x * x)
        return x * lax.rsqrt(square + EPS)

    assert not targets(jax.jit(fuse(function)).lower(X).as_text())


ROUNDINGS = {
    "there and back": lambda x: relu(ln(x).astype(BF16).astype(F32)),
    "the norm's own": lambda x: relu(ln(x, dtype=BF16).astype(F32)),
    "before a wider residual": lambda x: ln(x, dtype=BF16) + x,
    "between half types": lambda x: relu((ln(x) * 1e5).astype(F16).astype(BF16)),
    "and narrow again": lambda x: ((ln(x).astype(BF16).astype(F32) - 1.33) * 99).astype(BF16),
    "inside the activation": lambda x: (z := ln(x)) * jax.nn.sigmoid(z.astype(BF16)).astype(F32),
    "inside a jit": lambda x: jax.jit(lambda z: relu(z.astype(F16)).astype(F32))(ln(x)),
}


@pytest.mark.parametrize("name", ROUNDINGS)
def test_a_rounding_is_kept(name):
    assert left(ROUNDINGS[name], X)


def test_the_value_of_a_kept_rounding():
    def rounded(z):
        return relu(z.astype(BF16).astype(F32))

    assert fuse(lambda x: rounded(ln(x)))(X)[0, 2] == 1.3359375
    assert ln(X, activation=lambda z: relu(z.astype(BF16).astype(F32)))[0, 2] == 1.3359375
    y = fuse(llama)(jnp.asarray(X, BF16), jnp.ones(4))
    assert y.dtype == F32 and (y.astype(BF16) == y).all()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * lax.rsqrt(mean(x * x) + EPS).astype(BF16).astype(F32),
        lambda x: x * lax.rsqrt(mean(x * x).astype(F16).astype(F32) + EPS),
    ],
)
def test_a_rounding_inside_a_hand_written_norm_is_kept(function):
    assert_array_equal(fuse(function)(jnp.asarray(X)), function(jnp.asarray(X)))


def test_an_epsilon_that_its_type_rounds_to_zero():
    def function(x):
        return x * lax.rsqrt(mean(x * x) + jnp.float32(1e-9).astype(F16))

    zeros = jnp.zeros((1, 4), F16)
    assert_array_equal(fuse(function)(zeros), function(zeros))


@pytest.mark.parametrize("norm", [ln, bn])
def test_a_wider_neighbour_is_not_narrowed(norm):
    with jax.enable_x64(True):
        wide = np.full(X.shape, 1e9)
        for after in (lambda y: y + wide, lambda y: ((y + wide) - wide).astype(F32)):
            assert left(lambda x, after=after: after(norm(x)), X)
        y = fuse(lambda x: ln(x, dtype="float64") + wide)(X)
    assert abs(y.item(0) - 1000000000.21) < 0.001


@pytest.mark.parametrize("norm", [ln, bn])
@pytest.mark.parametrize("jitted", [False, True])
@pytest.mark.parametrize(
    ("after", "t"),
    [
        (lambda y, t: y / t, 0.0),
        (lambda y, t: y / (t * ONES), 0.0),
        (lambda y, t: y / 0.0, 0.0),
        (lambda y, t: y * t, np.inf),
        (lambda y, t: y * np.inf, 0.0),
        (lambda y, t: y * (1 / (t * ONES)), 0.0),
        (lambda y, t: y * (t * ONES) ** -1, 0.0),
        (lambda y, t: y * jnp.exp(t * ONES), 100.0),
        (lambda y, t: y * np.float32([np.inf, 1, 2, -np.inf]), 0.0),
        (lambda y, t: (y + t) * 2, -np.inf),
    ],
)
def test_infinities_come_out_as_they_would(after, t, jitted, norm):
    def function(x, t):
        return jnp.tanh(after(norm(x), t))

    args = jnp.asarray(X), jnp.float32(t)
    y = (jax.jit(fuse(function)) if jitted else fuse(function))(*args)
    assert np.abs(y).max() == 1
    assert_allclose(y, function(*args), rtol=1e-6, equal_nan=False)


@pytest.mark.parametrize(
    ("norm", "shape", "is_fused"),
    [
        (lambda x: jaxnorm.batch_norm(x)[0], (4096, 1, 1, 512), False),
        (lambda x: jaxnorm.batch_norm(x)[0], (64, 14, 14, 512), True),
        (jaxnorm.layer_norm, (4096, 1, 2, 512), False),
        (jaxnorm.layer_norm, (16, 16, 16, 512), True),
    ],
)
def test_a_factor_for_each_sample_needs_enough_positions(norm, shape, is_fused):
    types = (jax.ShapeDtypeStruct(each, F32) for each in (shape, (shape[0], 1, 1, 1)))
    (row,) = explain(fuse(lambda x, factor: norm(x) * factor), *types)
    assert row.fused == ("modulation",) if is_fused else "slower" in row.left


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x: jaxnorm.layer_norm(x + 1.0), (1, 1)),
        (lambda x: jaxnorm.layer_norm(x + x.sum()) + 2.0, (1,)),
        (lambda x: jnp.where(False, x * x[0], x) * lax.rsqrt(mean(x * x) + EPS), (2, 4)),
        (lambda x: jnp.where(True, x * x[0], x) * lax.rsqrt(mean(x * x) + EPS), (2, 4)),
        (rms, (0, 4)),
        (rms, (4, 0)),
        (rms, (1, 1)),
    ],
)
def test_degenerate_programs(function, shape):
    x = jnp.arange(1.0, 1 + np.prod(shape)).reshape(shape)
    assert_allclose(fuse(function)(x), function(x), rtol=1e-6)


@pytest.mark.parametrize(
    ("owner", "method", "norm"),
    [(matching.Matcher, "after", ln), (arithmetic.Reader, "results", rms)],
)
def test_a_fault_of_ours_only_warns(monkeypatch, owner, method, norm):
    monkeypatch.setattr(owner, method, lambda *_: 1 / 0)
    with pytest.warns(UserWarning, match="a fault in jaxnorm.*ZeroDivisionError"):
        assert_array_equal(
            fuse(lambda x: relu(norm(x)))(jnp.asarray(X)), relu(norm(jnp.asarray(X)))
        )


DONATING = jax.jit(jnp.cos, donate_argnums=0)


@pytest.mark.parametrize(
    "donate",
    [
        jax.checkpoint(lambda y: DONATING(y)),
        lambda y: DONATING(lax.stop_gradient(y)),
        lambda y: jnp.cos(jax.device_put(y, jax.devices()[-1], donate=True)) @ np.eye(4, dtype=F32),
    ],
    ids=["in a body", "by another name", "by device_put"],
)
def test_a_norm_is_not_moved_past_a_donation(donate):
    def function(x):
        y = jnp.sin(x)
        return ln(y) + jax.device_put(donate(y), jax.devices()[0])

    assert "donated" in left(function, X)


def test_an_unrelated_sum_does_not_hide_a_norm():
    for other in (jnp.mean, lambda x: x.sum(-1), lambda x: (x * x).sum()):
        assert len(explain(fuse(lambda x, f=other: (f(x), rms(x))), jnp.ones((2, 3, 4)))) == 1


def test_the_work_does_not_grow_with_the_square_of_x_s_consumers(monkeypatch):
    reads, results = [], arithmetic.Reader.results
    monkeypatch.setattr(arithmetic.Reader, "results", lambda *a: reads.append(1) or results(*a))

    def work(count):
        reads.clear()
        jax.make_jaxpr(fuse(lambda x: [jnp.sqrt((x * (x + i)).sum()) for i in range(count)]))(X)
        return len(reads)

    assert 0 < work(80) <= 4 * work(20)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint])
def test_an_inner_default_implementation_reaches_hand_written_norms(wrap):
    def kernels(outer, inner):
        def function(x):
            with jaxnorm.default_implementation(inner):
                y = wrap(functools.partial(rms))(x)
            return y

        with jaxnorm.default_implementation(outer):
            return targets(jax.jit(fuse(function)).lower(X).as_text())

    assert kernels(None, "xla") == []
    assert kernels("xla", "native") == kernels("xla", None) == ["jaxnorm_forward"]


def test_the_report_names_the_activation_that_a_log_has_cost():
    (row,) = explain(fuse(lambda x: ((h := ln(x)).std(), relu(h))), X)
    assert row.left == "relu: its input has a second consumer"
