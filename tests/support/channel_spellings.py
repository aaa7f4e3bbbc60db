"""Batch, group and instance norm as libraries write them, and arithmetic that only resembles them.

Each takes `[N, H, W, 8]`, a weight for each channel and an axis name or None. It gives y, and an
array for each channel that stands for the running statistics.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

EPS = 1e-3
BATCH = (0, 1, 2)


def shared(value, name):
    return value if name is None else lax.pmean(value, name)


def moments(x, name=None):
    mean = shared(x.mean(BATCH), name)
    return mean, shared(jnp.square(x - mean).mean(BATCH), name)


def normalized(x, mean, var, w):
    return (x - mean) * lax.rsqrt(var + EPS) * w + jnp.sin(w)


def two_passes(x, w, name):
    mean, var = moments(x, name)
    return normalized(x, mean, var, w), mean + 2 * var


def stacked(x, w, name):
    mean, square = shared(jnp.stack([x.mean(BATCH), (x * x).mean(BATCH)]), name)
    var = jnp.maximum(0.0, square - mean**2)
    return (x - mean) * (lax.rsqrt(var + EPS) * w) + w, square - var


def merged_by_chan(x, w, name):
    own = x.mean((1, 2))
    mean = shared(own.mean(0), name)
    var = shared((x.var((1, 2)) + (own - mean) ** 2).mean(0), name)
    return normalized(x, mean, var, w), var


def gain_and_offset(x, w, name, given=None):
    mean, var = given or moments(x, name)
    gain = w / jnp.sqrt(var + EPS)
    return x * gain + (-mean * gain + jnp.cos(w)), var


def flattened(x, w, name):
    rows = x.reshape(-1, 8)
    return normalized(x, rows.mean(0), rows.var(0), w), rows.mean(0)


def channels_first(x, w, name):
    def one(channel, w):
        return (channel - channel.mean()) / jnp.sqrt(channel.var() + EPS) * w

    return jnp.moveaxis(jax.vmap(one)(jnp.moveaxis(x, -1, 0), w), 0, -1), w


def grouped(x, w, name, shape=(2, 4), axes=(1, 2, 4)):
    groups = x.reshape(*x.shape[:-1], *shape)
    mean, var = groups.mean(axes, keepdims=True), groups.var(axes, keepdims=True)
    return ((groups - mean) * lax.rsqrt(var + EPS)).reshape(x.shape) * w + w, w


def repeated(x, w, name):
    groups = x.reshape(*x.shape[:-1], 2, 4)
    mean, var = (f(groups, (1, 2, 4)).repeat(4, -1)[:, None, None] for f in (jnp.mean, jnp.var))
    return normalized(x, mean, var, w), w


def as_pytorch(x, w, name):
    first = x.transpose(0, 3, 1, 2)
    y = jax.nn.standardize(first.reshape(len(x), 2, -1), epsilon=EPS).reshape(first.shape)
    return (y * w[:, None, None]).transpose(0, 2, 3, 1), w


def over(axes, elsewhere=lambda a: a):
    def norm(x, w, name):
        mean, var = (elsewhere(f(x, axes, keepdims=True)) for f in (jnp.mean, jnp.var))
        return normalized(x, mean, var, w), w

    return norm


def derived(change):
    """The statistics are a function of the batch's."""

    def norm(x, w, name):
        mean, var = change(*moments(x, name), w)
        return normalized(x, mean, var, w), mean + var

    return norm


def renormalized(x, w, name):
    mean, var = moments(x, name)
    r = lax.stop_gradient(jnp.clip(jnp.sqrt(var + EPS) / 0.9, 0.95, 1.05))
    d = lax.stop_gradient(jnp.clip(mean - w, -0.3, 0.3))
    return (x - mean) * (lax.rsqrt(var + EPS) * r * w) + d * w, var


def masked(x, w, name):
    mask = np.arange(x.shape[2])[:, None] > 0
    return normalized(x, x.mean(BATCH, where=mask), x.var(BATCH, where=mask), w), w


def tiled(x, w, name):
    groups = x.reshape(*x.shape[:-1], 2, 4)
    mean, var = (jnp.tile(f(groups, (1, 2, 4)), 4)[:, None, None] for f in (jnp.mean, jnp.var))
    return normalized(x, mean, var, w), w


_PLAIN = two_passes, stacked, merged_by_chan, gain_and_offset, flattened, channels_first
WRITTEN_OUT = {
    **{f.__name__: f for f in (*_PLAIN, grouped, repeated, as_pytorch, renormalized)},
    "interleaved groups": lambda *args: grouped(*args, (4, 2), (1, 2, 3)),
    "instance": over((1, 2)),
    "one group": over((1, 2, 3)),
    "two channel axes": over((0, 2)),
    "a middle axis": over(1),
    "frozen": lambda x, w, name: (normalized(x, jnp.cos(w), w**2, w), w),
    # A variance of w**2 would cancel the scale w, and leave only rounding in its gradient.
    "frozen gain": lambda x, w, name: gain_and_offset(x, w, name, (jnp.cos(w), w**-2)),
    "unbiased": derived(lambda mean, var, w: (mean, var * 1.25)),
    "moving average": derived(lambda mean, var, w: (0.9 * w + 0.1 * mean, w**2 + 0.1 * var)),
    "stopped": derived(lambda mean, var, w: (lax.stop_gradient(mean), var)),
    "both stopped": derived(lambda mean, var, w: lax.stop_gradient((mean, var))),
    "swapped": derived(lambda mean, var, w: (var, mean**2)),
    "reversed": derived(lambda mean, var, w: (mean[::-1], var)),
}

NEAR_MISSES = {
    "masked": masked,
    "tiled groups": tiled,
    "misplaced": over((0, 3), lambda a: a.swapaxes(1, 2) * jnp.ones(8)),
    "another sample's": over((1, 2), lambda a: a[::-1]),
    "another array's": lambda x, w, name: (normalized(jnp.sin(x), *moments(x, name), w), w),
    "epsilon outside": lambda x, w, name: ((x - x.mean(BATCH)) / (x.std(BATCH) + EPS), w),
}
