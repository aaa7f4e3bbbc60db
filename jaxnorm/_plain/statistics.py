"""Moments that do not cancel, and the one formula that pools them."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxnorm._core.roles import Arrays

# Sums each of its arguments over the parts that one statistic covers.
Total = Callable[..., Sequence[jax.Array]]


def square(value: jax.Array) -> jax.Array:
    return jnp.real(value * jnp.conj(value))


def divisor(count: jax.Array) -> jax.Array:
    """A divisor that leaves the zero sums of an empty channel at zero."""
    return jnp.where(count > 0, count, 1)


def checked(var: jax.Array) -> jax.Array:
    """NaN for a variance that has overflowed, which would otherwise make y a plausible `bias`."""
    return jnp.where(jnp.isinf(var), jnp.nan, jnp.where(var < 0, 0, var))


def about_mean(
    count: jax.Array,
    value_sum: jax.Array,
    sums_about: Callable[[jax.Array], Sequence[jax.Array]],
) -> Arrays:
    """Statistics, given a way to sum the deviations from a pivot, and their squares.

    The first estimate of the mean is only that pivot. Sums about it do not cancel, and they take
    its rounding error back out, which makes a constant channel's mean exact.
    """
    size = divisor(count)

    def per_value(total: jax.Array) -> jax.Array:
        # The select changes no value. Without it XLA fuses the division, as a product, into some
        # uses of the quotient, and those see it unrounded.
        quotient = total / size.astype(value_sum.dtype)
        return jnp.where(jnp.isfinite(quotient), quotient, total)

    pivot = lax.stop_gradient(per_value(value_sum))
    first, second = sums_about(pivot)
    shift = per_value(first)
    var = second / size - square(shift)
    mean = pivot + shift
    error = lax.stop_gradient((pivot - mean) + shift)
    # What is within the shift's own rounding is noise, and would show in a constant channel.
    error = jnp.where(abs(error) <= 4 * jnp.finfo(shift.dtype).eps * abs(shift), 0, error)
    return Arrays(count=count, mean=mean, var=checked(var), mean_error=error)


def pool(parts: Arrays, total: Total) -> Arrays:
    """Chan's merge, of any number of parts. An empty part is ignored, whatever it holds."""
    filled = parts.count > 0
    parts = parts.map(lambda _, value: jnp.where(filled, value, 0))

    def weigh(value: jax.Array) -> jax.Array:
        return value * parts.count.astype(value.dtype)

    def sums_about(pivot: jax.Array) -> Sequence[jax.Array]:
        deviation = parts.mean - pivot
        if parts.mean_error is not None:
            deviation += parts.mean_error
        # An empty part's would be the whole pivot, whose square may overflow.
        deviation = jnp.where(filled, deviation, 0)
        return total(weigh(deviation), weigh(square(deviation) + parts.var))

    count, value_sum = total(parts.count, weigh(parts.mean))
    return about_mean(count, value_sum, sums_about)


def pool_along(parts: Arrays, axis: int) -> Arrays:
    pooled = pool(parts, lambda *values: [value.sum(axis, keepdims=True) for value in values])
    return pooled.map(lambda _, value: value.squeeze(axis))
