"""The bit for each element that lets a backward do without the residual."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxnorm._core.activations import Activation
from jaxnorm._core.options import Executor, Op, Options
from jaxnorm._core.roles import Arrays
from jaxnorm._core.shapes import Shape, statistics_dtype
from jaxnorm._core.sharding import like, merge_axis, split_axis


def _bit_values(rank: int) -> jax.Array:
    return lax.expand_dims(1 << jnp.arange(8, dtype=jnp.uint8), range(rank))


def pack(steep: jax.Array) -> jax.Array:
    bits = jnp.where(split_axis(steep, -1, 8), _bit_values(steep.ndim), 0)
    return bits.sum(-1, dtype=jnp.uint8)


def unpack(signs: jax.Array) -> jax.Array:
    return merge_axis((signs[..., None] & _bit_values(signs.ndim)) != 0, -1)


def transposed(signs: jax.Array, lead: int, rows: int, shape: Shape) -> jax.Array:
    """The signs of `[lead, rows, columns]` as those of `[lead, columns, rows]`, in this shape."""
    # Eight bytes at a time, so that no array has an element for each bit.
    blocks = signs.reshape(lead, rows // 8, 8, -1).transpose(2, 0, 3, 1)[:, :, :, None]
    bits = jnp.arange(8, dtype=jnp.uint8).reshape(1, 1, 8, 1)
    return sum((blocks[i] >> bits & 1) << i for i in range(8)).reshape(shape)  # type: ignore[union-attr]


def times_slope(activation: Activation, steep: jax.Array, dy: jax.Array) -> jax.Array:
    return activation.times_slope(jnp.where(like(dy, steep), 1, -1), dy)


def after(execute: Executor, op: Op, options: Options, arrays: Arrays) -> tuple[Arrays, jax.Array]:
    """A forward that writes no signs, and the side of the kink as its y tells it."""
    assert options.activation and options.activation.steep
    results = execute(op, options.replace(signs=False), arrays)
    # A negative value that was rounded to 0 keeps its sign.
    return results, options.activation.steep(results.y) & ~jnp.signbit(results.y)


def before(execute: Executor, op: Op, options: Options, arrays: Arrays, steep: jax.Array) -> Arrays:
    """A backward that reads no signs, as dy is taken through the activation first."""
    assert options.activation
    dy = arrays.dy
    if options.activation.name != "relu":  # any other slope would be rounded into dy
        dy = dy.astype(statistics_dtype(dy.dtype))
    dy = times_slope(options.activation, steep, dy)
    linear = options.replace(activation=None, dresidual=None)
    results = execute(op, linear, arrays.without("signs") | Arrays(dy=dy))
    if options.dresidual is None or op == "backward_reduce":
        return results
    return results | Arrays(dresidual=dy.astype(options.dresidual))
