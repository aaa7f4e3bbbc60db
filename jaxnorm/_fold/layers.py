"""Computes `norm(product(u, w))` as `product(u, w * gain) + offset`.

XLA makes the offset, the residual and ReLU the product's epilogue, so the array between the product
and the norm never exists. `weights` are those before any rounding to u's type. The norm's small
arrays are vectors, and its residual and y are shaped like the product's result.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxnorm._core import primitives
from jaxnorm._core.activations import Activation
from jaxnorm._core.options import Options
from jaxnorm._core.primitives import inline_jit, is_zero
from jaxnorm._core.recomputing import Recipe, with_recomputed
from jaxnorm._core.roles import Arrays
from jaxnorm._core.shapes import statistics_dtype
from jaxnorm._core.sharding import vary, varying
from jaxnorm._fold.einsum import einsum
from jaxnorm._fold.product import Product
from jaxnorm._norm import primitive
from jaxnorm._plain import collectives, passes
from jaxnorm._plain.statistics import checked

_dot = functools.partial(jnp.dot, precision="highest")


def _rounded(array: jax.Array) -> jax.Array:
    """To bfloat16's digits, in a form that XLA does not leave out."""
    return lax.reduce_precision(array, exponent_bits=8, mantissa_bits=7)


def _along(axis: int, vector: jax.Array, like: jax.Array) -> jax.Array:
    return lax.expand_dims(vector, [i for i in range(like.ndim) if i != axis])


def has_exact_gradient(product: Product, dtype: Any) -> bool:
    """Whether the weights' gradient can have more digits than the data.

    The scale's gradient is what remains of it once the mean's share is taken out.
    """
    return product.pointwise is not None and dtype == jnp.bfloat16


def reads_its_slope_from_y(activation: Activation) -> bool:
    return activation.steep is not None or activation.name == "relu6"


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _keeping_only_y(activation: Activation, z: jax.Array) -> jax.Array:
    return activation.value(z)


@_keeping_only_y.defjvp
def _(activation: Activation, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    # Without the barrier XLA turns y > 0 back into z > 0, and stores z too.
    y = lax.optimization_barrier(_keeping_only_y(activation, *primals))
    return y, activation.times_slope(y, *tangents)


def _activated(activation: Activation | None, z: jax.Array) -> jax.Array:
    if activation is None:
        return z
    if reads_its_slope_from_y(activation):
        return _keeping_only_y(activation, z)
    return activation(z.astype(statistics_dtype(z.dtype))).astype(z.dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _affine(
    product: Product,
    u: jax.Array,
    wide_u: jax.Array | None,
    recipe: Recipe | None,
    weights: jax.Array,
    offset: jax.Array,
) -> jax.Array:
    """`wide_u`, if given, is u before it was rounded, and takes its gradient without rounding."""
    z = product(u, weights)
    offset = _along(product.output_axis, offset, z)
    if z.dtype != jnp.bfloat16 or not product.has_epilogue:
        return (z.astype(offset.dtype) + offset).astype(z.dtype)
    # cuDNN takes only a rounded offset, and adds it before it rounds z. Others do the same thus.
    return lax.platform_dependent(
        cuda=lambda: z + offset.astype(z.dtype),
        default=lambda: (z.astype(offset.dtype) + _rounded(offset)).astype(z.dtype),
    )


@functools.partial(_affine.defjvp, symbolic_zeros=True)
def _(product: Product, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    (u, wide_u, recipe, weights, _), (du, dwide_u, _, dweights, doffset) = primals, tangents
    z, pointwise, terms = _affine(product, *primals), product.pointwise, []

    def by_weights(u: jax.Array, dweights: jax.Array) -> jax.Array:
        if not pointwise or not has_exact_gradient(product, u.dtype):
            return product(u, dweights)
        return einsum(pointwise.subscripts, pointwise.used(u), pointwise.matrix(dweights), u.dtype)

    if wide_u is None and not is_zero(du):
        terms.append(product(du, weights))
    elif wide_u is not None and pointwise and not is_zero(dwide_u):
        terms.append(einsum(pointwise.subscripts, dwide_u, pointwise.matrix(weights), u.dtype))
    if not is_zero(dweights):
        terms.append(with_recomputed(by_weights, u, recipe, dweights))
    if not is_zero(doffset):  # broadcast before it is rounded, so that its gradient is a wide sum
        wide = jnp.zeros_like(z, doffset.dtype) + _along(product.output_axis, doffset, z)
        terms.append(wide.astype(z.dtype))
    return z, functools.reduce(jnp.add, terms) if terms else jnp.zeros_like(z)


def _finished(options: Options, arrays: Arrays, z: jax.Array) -> jax.Array:
    return _activated(options.activation, z if arrays.residual is None else z + arrays.residual)


def _plus(value: jax.Array, term: jax.Array | None) -> jax.Array:
    return value if term is None else value + term


class Choice(NamedTuple):
    on_gpu: bool
    always: bool  # or else it folds only under a gradient


@inline_jit(0, 1, 2)
def with_given_statistics(
    product: Product,
    options: Options,
    choice: Choice,
    u: jax.Array,
    weights: jax.Array,
    arrays: Arrays,
) -> jax.Array:
    """Gives y. It does not fold where the scale is trained and its gradient would not be exact."""
    return _given(product, options, choice, u, weights, arrays)


def prefers_to_be_apart(options: Options, arrays: Arrays) -> bool:
    """On a GPU, of a norm with given statistics that is not folded.

    There XLA fuses ReLU and an add as well as a kernel would, and keeps less for their gradient.
    """
    is_linear = not options.activation or options.activation.steep is not None
    has_neighbours = options.activation is not None or arrays.residual is not None
    one_type = arrays.residual is None or arrays.residual.dtype == options.dtype
    is_free = options.implementation is None and arrays.mask is None
    return is_linear and has_neighbours and one_type and is_free


@inline_jit(0)
def apart(options: Options, arrays: Arrays) -> jax.Array:
    """Gives y, by the norm alone and then its residual and activation."""
    z = primitive.bind("apply", options.replace(activation=None), arrays.without("residual")).y
    z = _plus(z, arrays.residual)
    return options.activation.value(z) if options.activation else z


def _folded(
    product: Product, options: Options, u: jax.Array, weights: jax.Array, arrays: Arrays
) -> jax.Array:
    gain = passes.gain(options, arrays)
    center = -_plus(-arrays.mean, arrays.pre_bias)
    offset = _plus(-center * gain, arrays.bias)
    scaled = weights * _along(product.weight_axis, gain, weights)
    if u.dtype == jnp.bfloat16 and product.has_epilogue:
        # An offset is large where the product is near a large center. There the gain can make up
        # for the offset's rounding.
        share = center / (center * center + arrays.var + options.epsilon)
        extra = jnp.nan_to_num((offset - _rounded(offset)) * share)
        scaled += lax.stop_gradient(weights * _along(product.weight_axis, extra, weights))
    return _finished(options, arrays, _affine(product, u, None, None, scaled, offset))


def _unfolded(
    product: Product,
    options: Options,
    on_gpu: bool,
    u: jax.Array,
    weights: jax.Array,
    arrays: Arrays,
) -> jax.Array:
    x = product(u, weights)
    axis = product.output_axis - x.ndim
    reduced = tuple(i for i in range(-x.ndim, 0) if i != axis)
    options = options.replace(features=(axis,), reduced=reduced)
    if on_gpu and prefers_to_be_apart(options, arrays):
        return apart(options, arrays | Arrays(x=x))
    return primitive.bind("apply", options, arrays | Arrays(x=x)).y


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def _given(product: Product, options: Options, choice: Choice, *operands: Any) -> jax.Array:
    if choice.always:
        return _folded(product, options, *operands)
    return _unfolded(product, options, choice.on_gpu, *operands)


@functools.partial(_given.defjvp, symbolic_zeros=True)
def _(product: Product, options: Options, choice: Choice, primals: Any, tangents: Any) -> Any:
    trains_gain = primitives.without_zeros(tangents[2]).only("scale", "var")
    is_exact = has_exact_gradient(product, primals[0].dtype) or not trains_gain
    structure: Any
    leaves, structure = jax.tree.flatten(primals)

    def layer(*leaves: jax.Array) -> Any:
        operands = structure.unflatten(leaves)
        if is_exact:
            return _folded(product, options, *operands)
        return _unfolded(product, options, choice.on_gpu, *operands)

    return primitives.jvp_of(layer, leaves, structure.flatten_up_to(tangents))


def _positions(letters: str) -> list[int]:
    return [i for i, letter in enumerate(letters) if letter != "k"]


def _count(letters: str, u: jax.Array) -> float:
    return float(math.prod(u.shape[i] for i in _positions(letters)))


def _outer(letters: str, left: jax.Array, right: jax.Array) -> jax.Array:
    return einsum((letters, letters.replace("k", "j"), "kj"), left, right, jnp.float32)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _moments(letters: str, u: jax.Array, wide_u: jax.Array, recipe: Recipe | None) -> Any:
    """The mean of u's channels, and their covariance. The arguments are as in `_affine`."""
    count = _count(letters, u)
    mean = _rounded(wide_u).sum(_positions(letters)) / count
    return mean, _outer(letters, u, u) / count - mean[:, None] * mean[None]


@_moments.defjvp
def _(letters: str, primals: Any, tangents: Any) -> Any:
    (u, _, recipe), dwide_u = primals, tangents[1]
    (mean, covariance), count = _moments(letters, *primals), _count(letters, u)
    dtotal = dwide_u.sum(_positions(letters))
    half = with_recomputed(functools.partial(_outer, letters), u, recipe, dwide_u.astype(u.dtype))
    # Transposed, this rounds one matrix for both terms, so that the mean's share cancels exactly.
    half = _rounded(half - mean[:, None] * dtotal[None])
    return (mean, covariance), (dtotal / count, (half + half.T) / count)


def _centered(product: Product, u: jax.Array, pivot: jax.Array) -> jax.Array:
    assert product.pointwise
    return product.pointwise.used(u).astype(pivot.dtype) - pivot


@inline_jit(0, 1)
def with_batch_statistics(
    product: Product,
    options: Options,
    u: jax.Array,
    recipe: Recipe | None,
    weights: jax.Array,
    arrays: Arrays,
) -> Arrays:
    """Gives y and the statistics, which follow from the mean and covariance of a bfloat16 u.

    A channel of u that is far from zero is moved there first. Then no sum cancels, however long it
    is or however a GPU rounds it, and the offset is too small for its rounding to matter.
    """
    assert product.pointwise
    letters, matrix = product.pointwise.subscripts[0], product.pointwise.matrix
    used = lax.stop_gradient(product.pointwise.used(u)).astype(jnp.float32)
    first, second = (a.mean(_positions(letters), keepdims=True) for a in (used, used * used))
    # Beyond two deviations, most values are so near the pivot that subtracting it is exact.
    pivot = jnp.where(first * first > 0.8 * second, _rounded(first), 0)
    wide = _centered(product, u, pivot)
    recipe = recipe and recipe.then(lambda u, p: _centered(product, u, p).astype(u.dtype), pivot)
    centered = wide.astype(u.dtype)
    rest, covariance = _moments(letters, centered, wide, recipe)

    mean = _plus(
        _dot(first.ravel() + (rest - lax.stop_gradient(rest)), matrix(weights)), arrays.pre_bias
    )
    var = checked((_dot(covariance, matrix(weights)) * matrix(weights)).sum(0))
    zeros = jnp.zeros_like(mean)
    statistics = Arrays(count=zeros + _count(letters, used), mean=mean, var=var, mean_error=zeros)
    if options.peers:
        statistics = collectives.merge(options.peers, statistics)

    used_statistics = collectives.vary_like(Arrays(x=u), statistics)
    gain = passes.gain(options, arrays | used_statistics)
    scaled = weights * _along(product.weight_axis, gain, weights)
    # As the product rounds them, so that the mean's share of u's gradient cancels exactly.
    scaled += lax.stop_gradient(_rounded(scaled) - scaled)
    offset = _plus(-_dot(rest, matrix(scaled)), arrays.bias)
    if options.peers:
        offset += ((mean - used_statistics.mean) - used_statistics.mean_error) * gain
    z = _affine(product.unstrided(), centered, wide, recipe, scaled, vary(offset, varying(u)))
    return statistics | Arrays(y=_finished(options, arrays, z))
