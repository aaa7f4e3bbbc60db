"""`compare`. No test here depends on how long anything takes."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flavours import assert_same, needs_nnx, nnx, normal
from flax import linen

import jaxnorm
from jaxnorm._fuse import comparison

X = normal((16, 8, 8))


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr(comparison, "_LEAST_SECONDS", 1e-9)


def loss(w, x, power, label="unused"):
    y = linen.LayerNorm(use_bias=False).apply({"params": {"scale": w["scale"]}}, x)
    return (linen.relu(y) ** power).mean() if power > 1 else y, {"label": label, "key": w["key"]}


W = {"scale": X[0, 0], "key": jax.random.key(0)}


@pytest.mark.parametrize(("power", "has_gradient"), [(2, True), (1, False)])
def test_the_report(power, has_gradient):
    report = jaxnorm.compare(loss, W, X, power, label="text")
    assert report.has_gradient == has_gradient
    assert report.difference < 1e-5
    for way in (report.stock, report.fused, report.save_memory):
        assert way.seconds > 0 and way.compile_seconds > 0 and way.temporary_bytes >= 0
    for text in (str(report), report._repr_html_()):
        assert all(word in text for word in ("save_memory", jax.__version__, "jaxnorm 0."))
        assert jax.devices()[0].device_kind in text


def test_the_difference_is_the_larger_of_the_result_s_and_the_gradient_s():
    args = W, X + 300, 2  # where Flax's variance has lost its digits
    fused, stock = (
        jax.jit(jax.value_and_grad(lambda s, x, f=f: f(W | {"scale": s}, x, 2)[0]))(
            X[0, 0], args[1]
        )
        for f in (jaxnorm.fuse(loss), loss)
    )
    gradients = np.linalg.norm(fused[1] - stock[1]) / np.linalg.norm(stock[1])
    assert jaxnorm.compare(loss, *args).difference == pytest.approx(gradients, 0.05)


def test_special_values_count_only_where_they_differ():
    special = np.float32([np.nan, np.inf, 3, 4])
    assert comparison._distance([special], [special]) == 0
    assert comparison._distance([special * [1, 1, 2, 2]], [special]) == 1
    assert comparison._distance([special], [np.ones(4)]) == math.inf


@needs_nnx
@pytest.mark.parametrize("ref", [False, True])
def test_nnx_modules_keep_their_state(ref):
    with nnx.var_defaults(ref=ref):
        norm = nnx.BatchNorm(8, rngs=nnx.Rngs(0))
    assert jaxnorm.compare(lambda norm, x: nnx.relu(norm(x)).mean(), norm, X).has_gradient
    assert not jaxnorm.compare(norm, X).has_gradient
    assert_same(norm.mean[...], np.zeros(8, np.float32))


def test_no_tracer_is_left_behind():
    log = []
    jaxnorm.compare(lambda x: log.append(x) or x, X)
    assert log == []


def test_a_gain_within_the_noise_is_called_so():
    report = jaxnorm.compare(jnp.sin, X)

    def way(*samples):
        return comparison.Measurement(float(np.median(samples)), 1, 1, list(samples))

    ways = way(1, 1, 1, 1, 1), way(0.7, 0.8, 0.9, 1.1, 1.2), way(0.8, 0.9, 0.9, 0.9, 0.95)
    report = dataclasses.replace(report, stock=ways[0], fused=ways[1], save_memory=ways[2])
    assert ["within the noise" in line for line in str(report).splitlines()[2:4]] == [True, False]


def test_a_way_that_runs_out_of_memory_is_a_row(monkeypatch):
    def huge(fn):
        def call(trained):
            value, results = fn(trained)
            return value, [jnp.full(2**46, a.sum()) for a in results]

        return call

    monkeypatch.setitem(comparison._WAYS, "stock", huge)
    report = jaxnorm.compare(jnp.sin, X)
    assert (report.stock.seconds, report.difference) == (None, None)
    assert report.fused.seconds and "out of memory" in str(report)


@pytest.mark.parametrize(
    ("fn", "x", "error", "message"),
    [
        (3, X, TypeError, "fn must be a function"),
        (jaxnorm.fuse(jnp.sin), X, ValueError, "fn must not be fused"),
        (jnp.sin, jax.ShapeDtypeStruct((2,), "float32"), TypeError, "must be real arrays"),
    ],
)
def test_errors(fn, x, error, message):
    with pytest.raises(error, match=message):
        jaxnorm.compare(fn, x)
