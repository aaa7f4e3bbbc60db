"""Layer and RMS norm as people write them out, and arithmetic that only resembles them.

Each takes x and a weight for its last axis.
"""

import jax
import jax.numpy as jnp
from jax import lax

EPS = 1e-3


def mean(x, **options):
    return jnp.mean(x, -1, keepdims=True, **options)


def var(x, **options):
    return jnp.var(x, -1, keepdims=True, **options)


def llama(x, w):
    variance = jnp.power(jnp.asarray(x, jnp.promote_types(x.dtype, "float32")), 2)
    return w * jnp.asarray(x / jnp.sqrt(variance.mean(-1, keepdims=True) + EPS), x.dtype)


def t5(x, w):
    wide = x.astype(jnp.promote_types(x.dtype, "float32"))
    return (wide * lax.rsqrt(mean(lax.square(wide)) + EPS)).astype(x.dtype) * w.astype(x.dtype)


def two_passes(x, w):
    centered = x - mean(x)
    return centered / jnp.sqrt(mean(centered**2) + EPS) * w + w


def as_flax(x, w):
    first, second = x.mean(-1), lax.square(x).mean(-1)
    variance = jnp.maximum(0.0, second - lax.square(first))
    return (x - first[..., None]) * (lax.rsqrt(variance[..., None] + EPS) * w) + w


def as_tensorflow(x, w):
    gain = w * lax.rsqrt(var(x) + EPS)
    return x * gain + (jnp.cos(w) - mean(x) * gain)


def two_axes(x, w):
    return (x - x.mean((-2, -1), keepdims=True)) / jnp.sqrt(x.var((-2, -1), keepdims=True) + EPS)


WRITTEN_OUT = {
    **{f.__name__: f for f in (llama, t5, two_passes, as_flax, as_tensorflow, two_axes)},
    "gemma": lambda x, w: x * jnp.reciprocal(jnp.sqrt(mean(jnp.square(x)) + EPS)) * (1 + w),
    "power": lambda x, w: x * (mean(x * x) + EPS) ** -0.5 * w,
    "weight first": lambda x, w: w * (x - mean(x)) / jnp.sqrt(var(x) + EPS) + w,
    "sum": lambda x, w: x * (1 / jnp.sqrt(EPS + (x**2).sum(-1)[..., None] * (1 / x.shape[-1]))),
    "another axis": lambda x, w: x * lax.rsqrt((x * x).mean(-2, keepdims=True) + EPS),
    "std": lambda x, w: (x - mean(x)) / x.std(-1, keepdims=True),
    "standardize": lambda x, w: jax.nn.standardize(x, epsilon=EPS) * w,
}

NEAR_MISSES = {
    "epsilon outside": lambda x, w: (x - mean(x)) / (x.std(-1, keepdims=True) + EPS),
    "unbiased": lambda x, w: (x - mean(x)) * lax.rsqrt(var(x, ddof=1) + EPS),
    "not centered": lambda x, w: x * lax.rsqrt(var(x) + EPS),
    "only centered": lambda x, w: (x - mean(x)) * lax.rsqrt(mean(x * x) + EPS),
    "l2": lambda x, w: x * lax.rsqrt((x * x).sum(-1, keepdims=True) + EPS),
    "floor": lambda x, w: x * lax.rsqrt(jnp.maximum(mean(x * x), 0.9)),
    "no root": lambda x, w: x / (mean(x * x) + EPS),
    "times the root": lambda x, w: x * jnp.sqrt(mean(x * x) + EPS),
    "fourth power": lambda x, w: x * lax.rsqrt(mean(x**4) + EPS),
    "absolute": lambda x, w: x * lax.rsqrt(mean(abs(x)) + EPS),
    "stopped": lambda x, w: x * lax.rsqrt(lax.stop_gradient(mean(x * x)) + EPS),
    "another array": lambda x, w: jnp.sin(x) * lax.rsqrt(mean(x * x) + EPS),
    "mixed axes": lambda x, w: (x - mean(x)) * lax.rsqrt(x.var((-2, -1), keepdims=True) + EPS),
    "misplaced": lambda x, w: x * lax.rsqrt(mean(x * x).swapaxes(-2, -3) + EPS),
    "weighted": lambda x, w: x * lax.rsqrt(mean(x * x * w**2) + EPS),
    "masked": lambda x, w: x * lax.rsqrt(mean(x * x, where=jnp.arange(x.shape[-1]) > 0) + EPS),
    "learned epsilon": lambda x, w: x * lax.rsqrt(mean(x * x) + w[0] ** 2),
    "negative epsilon": lambda x, w: x * lax.rsqrt(mean(x * x) - 1e-9),
}
