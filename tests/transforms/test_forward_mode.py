"""Forward mode on the default path, and the reverse mode that it must leave as it is."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from backends import targets
from formulas import (
    RESIDUAL,
    SCALE,
    X,
    assert_close,
    formula,
    loss_of,
    ours,
    quickly_compiled,
    scanned,
)
from jax import lax
from jax.experimental import jet
from jax.sharding import AxisType, Mesh, NamedSharding

import jaxnorm

TANGENTS = RESIDUAL, SCALE[::-1]


def pushed(norm):
    return lambda x, scale: jax.jvp(norm, (x, scale), TANGENTS)


def transposed_pullback(norm):
    def run(x, scale):
        y, pull_back = jax.vjp(norm, x, scale)
        return jax.linear_transpose(pull_back, y)(TANGENTS)

    return run


def gauss_newton(norm):
    def run(x, scale):
        _, push = jax.linearize(norm, x, scale)
        return jax.linear_transpose(push, x, scale)(push(*TANGENTS))

    return run


TRANSFORMS = {
    "jvp": pushed,
    "jvp of one operand": lambda norm: lambda x, s: jax.jvp(lambda s: norm(x, s), (s,), (s,)),
    "jacfwd": lambda norm: jax.jacfwd(norm, (0, 1)),
    "linearize": lambda norm: lambda x, scale: jax.linearize(norm, x, scale)[1](*TANGENTS),
    "transposed pullback": transposed_pullback,
    "Gauss-Newton": gauss_newton,
    "gradient of a jvp": lambda norm: jax.grad(loss_of(lambda *a: pushed(norm)(*a)[1]), (0, 1)),
    "jvp of a jvp": lambda norm: pushed(pushed(norm)),
    "jvp of scan": lambda norm: pushed(scanned(norm)),
    "jvp of remat": lambda norm: pushed(jax.checkpoint(norm)),
    "jvp of vmap": lambda norm: pushed(
        lambda x, scale: jax.vmap(norm, (None, 0))(x, jnp.stack([scale, -scale]))
    ),
}


@pytest.mark.parametrize("activation", ["silu", "relu"])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transform(name, activation):
    actual, expected = (
        quickly_compiled(TRANSFORMS[name](functools.partial(norm, activation=activation)))
        for norm in (ours, formula)
    )
    assert_close(actual(X, SCALE), expected(X, SCALE), 1e-4)


def test_the_value_of_a_jvp_comes_from_the_kernel(backend):
    assert_close(backend.run(pushed(ours), X, SCALE), pushed(formula)(X, SCALE))


def test_eagerly_and_on_a_function_that_was_traced_before():
    function = jax.jit(ours)
    function(X, SCALE)
    for norm in (ours, function):
        assert_close(pushed(norm)(X, SCALE), pushed(formula)(X, SCALE))


def test_tangents_of_the_moments_and_of_given_statistics(implementation):
    def with_ours(x):
        batch = jaxnorm.batch_norm(x)[1]
        return jaxnorm.normalize(x, jaxnorm.moments(x * x).mean, batch.var), batch.mean

    def plainly(x):
        return (x - (x * x).mean((0, 1))) / jnp.sqrt(x.var((0, 1)) + 1e-5), x.mean((0, 1))

    assert_close(*(jax.jvp(f, (X,), (RESIDUAL,)) for f in (with_ours, plainly)))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_under_sharded_jit(axis_type):
    mesh = Mesh(jax.devices()[:2], ("d",), axis_types=(axis_type,))
    x, tangent = jax.device_put([X, RESIDUAL], NamedSharding(mesh, jax.P(None, "d")))

    def run(norm, x, tangent):
        def loss(x):
            return jnp.sin(jax.jvp(norm, (x,), (tangent,))[1]).sum()

        return jax.value_and_grad(loss)(x)

    with jax.set_mesh(mesh):
        actual = jax.jit(functools.partial(run, ours))(x, tangent)
    assert_close(actual, run(formula, X, RESIDUAL), 1e-4)


@pytest.mark.parametrize(
    "wrap", [lambda f: f, jax.jit, lambda f: lambda x, s: jax.vmap(f, (0, None))(x[None], s)]
)
def test_reverse_mode_is_two_kernels_and_no_arithmetic_on_x(wrap):
    def step(x, scale, dy):
        y, pull_back = jax.vjp(wrap(functools.partial(ours, activation="relu")), x, scale)
        return y, pull_back(dy.reshape(y.shape))

    text = jax.jit(step).lower(X, SCALE, X).compile().as_text()
    assert targets(text) == ["jaxnorm_forward", "jaxnorm_backward"]
    assert " rsqrt(" not in text
    assert " multiply(" not in text


def test_taylor_mode(implementation):
    def norm(x):
        return jaxnorm.batch_norm(x, SCALE, activation="silu")[0]

    def plainly(x):  # in lax, since the newest JAX cannot take a jitted function through jet
        def mean(a):
            return lax.broadcast(lax.div(lax.reduce_sum(a, (0, 1)), np.float32(12)), (3, 4))

        deviation = lax.sub(x, mean(x))
        variance = lax.add(mean(lax.mul(deviation, deviation)), np.float32(1e-5))
        z = lax.mul(lax.div(deviation, lax.sqrt(variance)), np.broadcast_to(SCALE, X.shape))
        return lax.mul(z, lax.logistic(z))

    series = ([RESIDUAL, np.flip(X)],)
    assert_close(*(jet.jet(f, (jnp.asarray(X),), series) for f in (norm, plainly)), 1e-4)
