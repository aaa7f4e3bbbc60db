"""One group norm with every operand, beside the plain formula that transforms must agree with."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.testing import assert_allclose

import jaxnorm

RNG = np.random.default_rng(0)
X, RESIDUAL = RNG.standard_normal((2, 3, 4, 8), np.float32)
SCALE = RNG.normal(1, 0.3, 8).astype(np.float32)
MASK = np.arange(4)[:, None] < 3


def ours(x, scale=SCALE, activation="silu"):
    return jaxnorm.group_norm(
        x, scale, num_groups=2, pre_bias=scale, mask=MASK, residual=x, activation=activation
    )


def formula(x, scale=SCALE, activation="silu"):
    groups = (x + scale).reshape(-1, 4, 2, 4)
    mean, var = (f(groups[:, :3], (1, 3), keepdims=True) for f in (jnp.mean, jnp.var))
    normalized = ((groups - mean) * lax.rsqrt(var + 1e-5)).reshape(x.shape)
    return getattr(jax.nn, activation)(normalized * scale + x)


def assert_close(actual, expected, tolerance=2e-5):
    for found, right in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        bound = tolerance * max(1, np.abs(right).max(initial=0))
        assert_allclose(found, right, rtol=0, atol=bound, equal_nan=False)


def quickly_compiled(function):
    return jax.jit(function, compiler_options={"xla_backend_optimization_level": 0})


def loss_of(norm):
    return lambda *args: jnp.sin(norm(*args)).sum()


def scanned(norm):
    return lambda x, scale: lax.scan(lambda x, _: (norm(x, scale), None), x, length=2)[0]
