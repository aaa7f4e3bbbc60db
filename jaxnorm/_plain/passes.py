"""The four passes over x of which every operation consists."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jaxnorm._core.options import Options
from jaxnorm._core.roles import PER_GROUP, Arrays
from jaxnorm._core.shapes import Shape, channel_shape, reduced_shape, sums_shape, with_wide_x
from jaxnorm._core.sharding import like, merge_axis, split_axis
from jaxnorm._plain import signs
from jaxnorm._plain.statistics import about_mean, checked, divisor, square

# On a CPU, XLA adds in one long sequence over several axes of an array with fewer elements, and in
# any array over the axes before a kept one. If the terms are alike, their rounding errors add up.
_LEAST_SUMMED_IN_PAIRS = 4096
_LONGEST_SEQUENCE = 32  # as in XLA's own sums over one axis


def _apart(total: Callable[..., jax.Array], value: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    """Halving is exact, and keeps XLA from merging this sum with one before or after it."""
    half = total(0.5 * value, axes)
    return half + half


def _sum(value: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    """In stages that XLA sums accurately. The axes are kept."""
    whole = functools.partial(jnp.sum, keepdims=True)
    if isinstance(value.size, int) and value.size < _LEAST_SUMMED_IN_PAIRS:
        if len(axes) > 1 and math.prod(value.shape[i] for i in axes) > _LONGEST_SEQUENCE:
            return _sum(_sum(value, axes[-1:]), axes[:-1])
        return _apart(whole, value, axes)
    kept = [i for i in range(axes[0], axes[-1]) if i not in axes and value.shape[i] != 1]
    if not kept:
        return whole(value, axes)
    outer = tuple(i for i in axes if i < kept[-1])
    return _apart(_sum, whole(value, axes[len(outer) :]), outer)


def sum_to(value: jax.Array, shape: Shape) -> jax.Array:
    """Undoes a broadcast from `shape`."""
    axes = tuple(i for i, size in enumerate(shape) if size == 1 != value.shape[i])
    return _sum(value, axes) if axes else value


def sum_like(value: jax.Array, parameter: jax.Array | None) -> jax.Array | None:
    return None if parameter is None else sum_to(value, parameter.shape)


def group_total(options: Options, value: jax.Array) -> jax.Array:
    """Sums a small array over the channels of each group."""
    if options.group == 1:
        return value
    groups = split_axis(value, options.axis, options.group)
    return _sum(groups, (options.axis,)).squeeze(options.axis)


def in_each_channel(options: Options, statistic: jax.Array) -> jax.Array:
    if options.group == 1:
        return statistic
    column = jnp.expand_dims(statistic, options.axis)
    sizes = [options.group if i == options.axis else 1 for i in range(-column.ndim, 0)]
    return merge_axis(jnp.broadcast_arrays(column, jnp.empty(sizes, bool))[0], options.axis)


def ungrouped(options: Options, arrays: Arrays) -> Arrays:
    """Repeats each group's values in its channels, as the functions below expect them."""
    statistics = arrays.only(*PER_GROUP)
    return arrays | statistics.map(lambda _, a: like(arrays.x, in_each_channel(options, a)))


def unmasked_count(arrays: Arrays, small: jax.Array) -> jax.Array:
    """How many unmasked elements of x each element of `small` stands for."""
    dtype = jnp.finfo(small.dtype).dtype
    x = arrays.x
    mask = jnp.ones((1,) * x.ndim, bool) if arrays.mask is None else arrays.mask
    repeats = math.prod(x.shape[i] for i in range(x.ndim) if small.shape[i] == 1 == mask.shape[i])
    # A concrete size may not fit the int32 that a symbolic one becomes.
    weight = jnp.asarray(float(repeats) if isinstance(repeats, int) else repeats).astype(dtype)
    return jnp.zeros_like(small, dtype) + sum_to(mask.astype(dtype), small.shape) * weight


def _unmasked(arrays: Arrays, value: jax.Array) -> jax.Array:
    return value if arrays.mask is None else jnp.where(arrays.mask, value, 0)


def _deviation(arrays: Arrays, backwards: bool = False) -> jax.Array:
    """x + pre_bias less the exact mean, or its negative. See xla_ffi/formulas.h for the errors."""
    x, center, error = with_wide_x(arrays).x, arrays.mean, arrays.mean_error
    if arrays.pre_bias is not None:
        center = arrays.mean - arrays.pre_bias
        taken = arrays.mean - center
        lost = lax.stop_gradient((arrays.mean - (center + taken)) + (taken - arrays.pre_bias))
        error = lost if error is None else lost + error
    if backwards:
        return center - x if error is None else (center - x) + error
    return x - center if error is None else (x - center) - error


def inverse_std(options: Options, arrays: Arrays) -> jax.Array:
    epsilon = options.epsilon if arrays.epsilon is None else arrays.epsilon
    var = arrays.var + jnp.asarray(epsilon, arrays.var.dtype)
    # Not rsqrt: its derivative forms inv_std**3, which leaves float32's range much sooner.
    if arrays.count is None:
        return 1 / jnp.sqrt(var)
    filled = arrays.count > 0
    return jnp.where(filled, 1 / jnp.sqrt(jnp.where(filled, var, 1)), 0)


def gain(options: Options, arrays: Arrays) -> jax.Array:
    inv_std = inverse_std(options, arrays).astype(arrays.mean.dtype)
    return inv_std if arrays.scale is None else inv_std * arrays.scale


def correction(arrays: Arrays) -> tuple[jax.Array, jax.Array]:
    """Slope and shift of what the statistics add to an unmasked element's dx."""
    count = divisor(arrays.count)
    return 2 * arrays.dvar / count, arrays.dmean / count


def through_statistics(arrays: Arrays) -> jax.Array:
    """The part of dx that comes from dmean and dvar."""
    slope, shift = correction(arrays)
    return _unmasked(arrays, _unmasked(arrays, _deviation(arrays)) * slope + shift)


def _preactivation(options: Options, arrays: Arrays) -> jax.Array:
    z = _deviation(arrays) * gain(options, arrays)
    for summand in (arrays.bias, arrays.residual):
        if summand is not None:
            z += summand.astype(z.dtype)
    return z


def _defused(options: Options, arrays: Arrays) -> tuple[Arrays, jax.Array, jax.Array]:
    """Zeroes masked elements that are not finite, which would poison gradients as 0 * NaN.

    Also returns where they were, and the activation's true input, with no gradient.
    """
    z = lax.stop_gradient(_preactivation(options, arrays))
    spoiled = ~arrays.mask & ~jnp.isfinite(z)
    clean = arrays.only("x", "residual").map(lambda _, a: jnp.where(spoiled, 0, a))
    return arrays | clean, spoiled, z


def _gradient_and_deviation(options: Options, arrays: Arrays) -> tuple[jax.Array, jax.Array]:
    """dy taken back through the activation, and x + pre_bias - mean."""
    gradient = arrays.dy.astype(arrays.mean.dtype)
    if arrays.mask is not None:
        arrays, spoiled, _ = _defused(options, arrays)
        gradient = jnp.where(spoiled, 0, gradient)
    if options.activation and arrays.signs is not None:
        gradient = signs.times_slope(options.activation, signs.unpack(arrays.signs), gradient)
    elif options.activation:
        gradient = options.activation.times_slope(_preactivation(options, arrays), gradient)
    return gradient, _deviation(arrays)


def added(arrays: Arrays) -> tuple[Arrays, Arrays]:
    """The operands with x + addend for x, and that total as a result. No addend, no result."""
    if arrays.addend is None:
        return arrays, Arrays()
    total = arrays.x + like(arrays.x, arrays.addend)
    if total.dtype == jnp.bfloat16:  # or XLA may hand the statistics a sum that is not rounded
        total = lax.reduce_precision(total, exponent_bits=8, mantissa_bits=7)
    return arrays.without("addend") | Arrays(x=total), Arrays(total=total)


def moments(options: Options, arrays: Arrays) -> Arrays:
    arrays = with_wide_x(arrays)
    values = _unmasked(arrays, arrays.x if arrays.pre_bias is None else arrays.x + arrays.pre_bias)
    if options.centered:
        return _moments(options, values, arrays)
    # As MarkedSquares in xla_ffi/row_formulas.h: an infinite element is no overflow.
    terms = jnp.where(jnp.isinf(values), -jnp.inf, square(values))
    squares = sum_to(terms, reduced_shape(options, values.shape))
    count, zeros = unmasked_count(arrays, squares), jnp.zeros_like(squares, values.dtype)
    var = jnp.where(squares < 0, jnp.inf, checked(squares / divisor(count)))
    return Arrays(count=count, mean=zeros, var=var, mean_error=zeros)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _moments(options: Options, values: jax.Array, arrays: Arrays) -> Arrays:
    """`values` are the rounded x + pre_bias, which serve as an estimate and carry the tangent."""
    shape = reduced_shape(options, values.shape)

    def sums_about(pivot: jax.Array) -> list[jax.Array]:
        about = arrays | Arrays(mean=like(values, in_each_channel(options, pivot)))
        # With groups, XLA's GPU compiler would store a difference that two sums share, in float32.
        first, second = (
            _unmasked(arrays, _deviation(about, backwards))
            for backwards in (False, options.group > 1)
        )
        sums = sum_to(first, shape), sum_to(square(second), shape)
        return [group_total(options, each) for each in sums]

    channel_sums = sum_to(values, shape)
    count = group_total(options, unmasked_count(arrays, channel_sums))
    return about_mean(count, group_total(options, channel_sums), sums_about)


@functools.partial(_moments.defjvp, symbolic_zeros=True)
def _(options: Options, primals: Any, tangents: Any) -> tuple[Arrays, Arrays]:
    """JAX's own rule would keep the deviations from the pivot, which XLA then stores in float32."""
    statistics, arrays, tangent = _moments(options, *primals), primals[1], tangents[0]
    zeros = statistics.map(lambda _, value: SymbolicZero(jax.typeof(value).to_tangent_aval()))
    if isinstance(tangent, SymbolicZero):
        return statistics, zeros
    deviation = _unmasked(arrays, _deviation(ungrouped(options, arrays | statistics.only("mean"))))
    shape, size = reduced_shape(options, tangent.shape), divisor(statistics.count)
    dmean, product = (
        group_total(options, sum_to(term, shape)) / size.astype(tangent.dtype)
        for term in (tangent, jnp.conj(deviation) * tangent)
    )
    dvar = 2 * jnp.real(product - jnp.conj(statistics.mean_error) * dmean)
    return statistics, zeros | Arrays(mean=dmean, var=dvar)


def apply(options: Options, arrays: Arrays) -> Arrays:
    arrays = ungrouped(options, arrays)
    activation = options.activation or (lambda z: z)
    if arrays.mask is None:
        z = _preactivation(options, arrays)
        y = activation(z)
    else:
        clean, spoiled, z = _defused(options, arrays)
        y = jnp.where(spoiled, activation(z), activation(_preactivation(options, clean)))
    if not options.signs:
        return Arrays(y=y.astype(options.dtype))
    assert options.activation and options.activation.steep
    return Arrays(y=y.astype(options.dtype), signs=signs.pack(options.activation.steep(z)))


def backward_terms(options: Options, arrays: Arrays) -> Arrays:
    """What `backward_reduce` sums."""
    gradient, deviation = _gradient_and_deviation(options, ungrouped(options, arrays))
    return Arrays(
        grad_sum=gradient,
        grad_dot=gradient * deviation,
        deviation_sum=None if arrays.pre_bias is None else _unmasked(arrays, deviation),
    )


def backward_reduce(options: Options, arrays: Arrays) -> Arrays:
    shape = sums_shape(options, arrays)
    sums = backward_terms(options, arrays).map(lambda _, term: sum_to(term, shape))
    return small_gradients(options, arrays, sums) if options.is_row_norm else sums


def small_gradients(options: Options, arrays: Arrays, sums: Arrays) -> Arrays:
    """This device's part of dmean, dvar, dscale and dbias."""
    channels = ungrouped(options, arrays)
    inv_std, factor = inverse_std(options, channels), gain(options, channels)

    def per_statistic(term: jax.Array) -> jax.Array:
        return group_total(options, sum_to(term, channel_shape(options, arrays)))

    dmean = per_statistic(-factor * sums.grad_sum)
    return Arrays(
        dmean=dmean if options.centered else jnp.zeros_like(dmean),
        dvar=per_statistic(-0.5 * (factor * sums.grad_dot) * inv_std * inv_std),
        dscale=sum_like(sums.grad_dot * inv_std, arrays.scale),
        dbias=sum_like(sums.grad_sum, arrays.bias),
    )


def backward_apply(options: Options, arrays: Arrays) -> Arrays:
    arrays = ungrouped(options, arrays)
    gradient, _ = _gradient_and_deviation(options, arrays)
    dx = gradient * gain(options, arrays)
    if arrays.dmean is not None:
        dx += through_statistics(arrays)
    if arrays.dtotal is not None:
        dx += arrays.dtotal.astype(dx.dtype)
    return Arrays(
        dx=dx.astype(arrays.x.dtype),
        dresidual=None if options.dresidual is None else gradient.astype(options.dresidual),
    )
