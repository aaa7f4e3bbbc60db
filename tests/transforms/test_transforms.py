"""The functions under JAX's transforms, beside the plain formula."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from backends import targets
from formulas import (
    MASK,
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
from numpy.testing import assert_allclose, assert_array_equal
from trial import Trial

import jaxnorm


@pytest.mark.parametrize(
    "trial",
    [
        Trial(
            "batch", (3, 4, 8), bias="sample", mask="random", residual="float32", activation="relu"
        ),
        Trial("group", (3, 6, 8), axis=1, groups=2, pre_bias="sample", activation="silu"),
        Trial("given", (3, 4, 8), bias=None),
    ],
    ids=str,
)
def test_vmap_over_each_argument_has_no_loop(implementation, trial):
    operands, dy, _ = trial.problem()
    alone = jax.jit(trial.both_ways)
    for name in [*operands, "dy"]:
        given = operands | {"dy": dy}
        other = ~given[name] if name == "mask" else given[name] * 1.5

        def run(value, norm=trial.both_ways, name=name, given=given):
            arrays = given | {name: value}
            return norm({k: v for k, v in arrays.items() if k != "dy"}, arrays["dy"])

        stacked = np.stack([given[name], other], axis=1)
        lowered = jax.jit(jax.vmap(run, 1)).lower(stacked)
        assert "while" not in lowered.as_text()
        assert len(targets(lowered.as_text())) in ((2, 3) if implementation == "native" else (0,))
        results = lowered.compile()(stacked)
        for i in range(2):
            assert_close(jax.tree.map(lambda a, i=i: a[i], results), run(stacked[:, i], alone))


def test_gradient_outside_nested_vmaps(backend):
    xs, scales = np.stack([X, RESIDUAL]), np.stack([SCALE, -SCALE, 2 * SCALE])

    def gradient(norm):
        return jax.grad(loss_of(jax.vmap(jax.vmap(norm, (None, 0)), (0, None))), (0, 1))

    expected = quickly_compiled(gradient(formula))(xs, scales)
    assert_close(backend.run(gradient(ours), xs, scales), expected)


def test_vmap_over_nothing(implementation):
    assert jax.vmap(jax.grad(loss_of(ours)))(jnp.zeros((0, *X.shape))).shape == (0, *X.shape)


def first(function):
    return jax.grad(loss_of(function), (0, 1))


def next_order(function):
    return first(lambda x, scale: sum(part.sum() ** 2 for part in function(x, scale)) * 1e-3)


TRANSFORMS = {
    "scan": lambda norm: first(scanned(norm)),
    "remat": lambda norm: first(jax.checkpoint(norm)),
    "remat in scan": lambda norm: first(scanned(jax.checkpoint(norm))),
    "cond": lambda norm: first(lambda x, s: lax.cond(x[0, 0, 0] < 99, norm, lambda x, s: x, x, s)),
    "jacrev": lambda norm: jax.jacrev(norm, 1),
    "hessian": lambda norm: jax.hessian(loss_of(norm), (0, 1)),
    "second": lambda norm: jax.jacrev(jax.grad(loss_of(norm)), 1),
    "second through scan": lambda norm: next_order(first(scanned(norm))),
    "third": lambda norm: next_order(next_order(first(norm))),
}


@pytest.mark.parametrize(
    ("name", "activation"),
    [*itertools.product(TRANSFORMS, ["silu"]), ("hessian", "relu"), ("second", "leaky_relu")],
)
def test_transform(implementation, name, activation):
    actual, expected = (
        quickly_compiled(TRANSFORMS[name](functools.partial(norm, activation=activation)))(X, SCALE)
        for norm in (ours, formula)
    )
    assert_close(actual, expected, 1e-4)


def test_second_derivative_through_the_moments(implementation):
    def curvature(moments):
        hessian = jax.hessian(lambda x: sum((value**3).sum() for value in moments(x)))
        return quickly_compiled(hessian)(X[0])

    expected = curvature(lambda x: (x.mean(0), x.var(0)))
    assert_close(curvature(lambda x: jaxnorm.moments(x)[1:]), expected)
    assert_close(curvature(lambda x: jaxnorm.batch_norm(x)[1][1:]), expected)


def test_second_derivative_ignores_nan_padding(implementation):
    def penalty(x):
        gradient = jax.grad(lambda x: jnp.sin(jnp.where(MASK, ours(x), 0)).sum())(x)
        return (gradient**2).sum()

    gradient = jax.jit(jax.grad(penalty))
    assert_close(gradient(np.where(MASK, X, np.nan)), gradient(X))


def test_donation(implementation):
    x = jnp.array(X)
    address = x.unsafe_buffer_pointer()
    y = jax.jit(ours, donate_argnums=0)(x)
    assert y.unsafe_buffer_pointer() == address
    assert_close(y, formula(X))


def test_disable_jit(implementation):
    with jax.disable_jit():
        assert_close(first(ours)(X, SCALE), first(formula)(X, SCALE))


def test_a_real_nan_is_reported_as_one(implementation):
    with jax.debug_nans(True), pytest.raises(FloatingPointError):
        jaxnorm.group_norm(np.where(MASK, X, np.inf), num_groups=2)


def test_a_nan_in_the_gradient_is_reported_as_one(implementation):
    _, pull_back = jax.vjp(ours, X)
    with jax.debug_nans(True), pytest.raises(FloatingPointError):
        pull_back(np.full_like(X, np.inf))


def test_traced_epsilon_and_its_gradient():
    def variance(epsilon):
        return jaxnorm.batch_norm(jnp.float32([[-1], [1]]), epsilon=epsilon)[0].var()

    assert_allclose(jax.jit(jax.value_and_grad(variance))(1.0), (0.5, -0.25), rtol=1e-6)


@pytest.mark.parametrize(
    ("activation", "residual", "saved_bytes"),
    [("silu", False, 0), (None, True, 0), ("relu", True, 1 / 8), ("silu", True, 2)],
)
def test_the_backward_keeps_x_and_little_else(activation, residual, saved_bytes):
    x = jnp.ones((4, 1000, 16), jnp.bfloat16)

    def norm(x, scale, other):
        other = other if residual else None
        return jaxnorm.batch_norm(x, scale, residual=other, activation=activation)[0]

    _, pull_back = jax.vjp(norm, x, jnp.ones(16), x + 1)
    large = [leaf.nbytes for leaf in jax.tree.leaves(pull_back) if leaf.size > 16]
    assert_array_equal(sum(large), x.nbytes + saved_bytes * x.size)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_statistic_is_saved_once_for_its_group(dtype):
    x = jnp.ones((64, 512), dtype)
    _, pull_back = jax.vjp(lambda x: jaxnorm.group_norm(x, num_groups=4), x)
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(pull_back)) < 1.1 * x.nbytes


@pytest.mark.parametrize(
    "norm",
    [
        lambda x, scale, mask: jaxnorm.batch_norm(x, scale, scale, mask=mask, activation="relu"),
        lambda x, scale, mask: jaxnorm.group_norm(x, pre_bias=scale, num_groups=2, residual=x),
        lambda x, scale, mask: jaxnorm.instance_norm(x, scale, dtype="bfloat16"),
        lambda x, scale, mask: jaxnorm.moments(x, mask=mask),
    ],
)
def test_one_norm_is_one_equation(norm):
    assert [e.primitive.name for e in jax.make_jaxpr(norm)(X, SCALE, MASK).eqns] == ["jaxnorm"]
