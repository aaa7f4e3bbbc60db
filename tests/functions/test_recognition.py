"""Which callables are fused as an activation, and the values at and far from the kinks."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from formulas import X, assert_close
from lookalikes import KNOWN, LOOKALIKES
from numpy.testing import assert_allclose

import jaxnorm
from jaxnorm._core.activations import ACTIVATIONS


def fused(activation, x=X):
    (row,) = jaxnorm.explain(lambda: jaxnorm.instance_norm(x, activation=activation))
    return row.fused


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64"])
@pytest.mark.parametrize(("name", "function"), KNOWN, ids=[name for name, _ in KNOWN])
def test_a_known_activation_is_fused_however_it_is_written(name, function, dtype):
    with jax.enable_x64(dtype == "float64"):
        x = jnp.asarray(X, dtype)
        assert fused(function, x) == (name,)
        (row,) = jaxnorm.explain(jaxnorm.fuse(lambda: function(jaxnorm.instance_norm(x))))
    assert row.fused == (name,)


@pytest.mark.parametrize("name", LOOKALIKES)
def test_a_lookalike_is_not(name):
    assert fused(LOOKALIKES[name]) == ()
    (row,) = jaxnorm.explain(jaxnorm.fuse(lambda: LOOKALIKES[name](jaxnorm.instance_norm(X))))
    assert set(row.fused) <= {"modulation"}


def test_a_closure_is_read_anew_when_its_slope_changes():
    def norm(slope):
        return jaxnorm.instance_norm(X, activation=lambda z: jax.nn.leaky_relu(z, slope))

    for slope in (0.1, 0.3):
        assert_close(norm(slope), jax.nn.leaky_relu(jaxnorm.instance_norm(X), slope))
    assert_close(jax.grad(lambda slope: norm(slope).sum())(0.1), jnp.minimum(norm(1.0), 0).sum())


def test_a_callable_that_has_state_is_called_once():
    calls = []

    def counting(z):
        calls.append(z)
        return jax.nn.relu(z)

    jaxnorm.instance_norm(X, activation=counting)
    assert len(calls) == 1


def test_a_callable_is_read_for_the_shape_that_it_gets():
    def by_rank(z):
        return jax.nn.relu(z) if z.ndim == 2 else jax.nn.silu(z)

    assert [fused(by_rank, x) for x in (X[0], X)] == [("relu",), ("silu",)]


FUNCTIONS = {
    **{name: activation.value for name, activation in ACTIVATIONS.items()},
    **{
        f"slope {s}": functools.partial(jax.nn.leaky_relu, negative_slope=s)
        for s in (0.2, 0, -1, 3)
    },
}


POINTS = np.float32([0, 3, -3, 6, 1e-3, -1e-3, 0.7, -0.7, 5, -5, 20, -20, 90, -90, 1e6, -1e6])


def values_and_slopes(function, z):
    y, pull_back = jax.vjp(function, z)
    return y, *pull_back(jnp.ones_like(y))


@functools.cache
def exact(name):
    with jax.enable_x64(True):
        return np.array(values_and_slopes(FUNCTIONS[name], POINTS.astype(float)))


@pytest.mark.parametrize("residual", [False, True])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_slopes_are_those_of_jax_nn(backend, name, residual):
    def ours(z):
        # With a scale of zero, the activation gets exactly the bias or the residual.
        x, zeros = np.float32([[-1], [1]]) + np.zeros_like(X, shape=16), jnp.zeros(16)
        given = {"residual": jnp.stack([z, z])} if residual else {"bias": z}
        return jaxnorm.batch_norm(x, zeros, activation=FUNCTIONS[name], **given)[0][0]

    assert fused(FUNCTIONS[name])
    found = backend.run(functools.partial(values_and_slopes, ours), POINTS)
    assert_allclose(found, exact(name), 1e-6, 5e-7)


def test_the_slope_reaches_the_kernel():
    def norm(x):
        return jaxnorm.instance_norm(x, activation=lambda z: jax.nn.leaky_relu(z, 0.25))

    assert re.search(r"slope = 2\.50*e-01", jax.jit(norm).lower(X).as_text())


def test_a_slope_in_an_attribute_is_read_anew():
    def settings():
        pass

    def activation(z):
        return jax.nn.leaky_relu(z, settings.slope)

    for settings.slope in (0.1, 0.5):
        assert fused(activation) == (f"leaky_relu({settings.slope})",)
        assert_close(
            jaxnorm.instance_norm(X, activation=activation), activation(jaxnorm.instance_norm(X))
        )
