"""The passes in plain JAX, in the forms that XLA fuses best on a GPU."""

import jax.numpy as jnp
from jax import lax

from jaxnorm._core.options import Op, Options
from jaxnorm._core.roles import Arrays
from jaxnorm._core.shapes import resized, sums_shape
from jaxnorm._plain import passes, steps


def one_pass(op: Op, options: Options, arrays: Arrays) -> Arrays:
    half_groups = options.group > 1 and arrays.x.dtype.itemsize == 2
    if half_groups and arrays.mean_error is not None and arrays.pre_bias is None:
        return _with_mean_error_folded(op, options, arrays)
    if op != "backward_reduce" or options.is_row_norm or arrays.dy.dtype.itemsize > 2:
        return steps.one_pass(op, options, arrays)
    terms, shape = passes.backward_terms(options, arrays), sums_shape(options, arrays)
    if options.group > 1:
        # As one reduction, or XLA stores the factor that the sums share, in float32.
        axes = [i for i, size in enumerate(shape) if size == 1]
        zeros = terms.map(lambda _, term: jnp.zeros((), term.dtype))
        sums = lax.reduce(terms, zeros, steps.plus, axes)
        return sums.map(lambda _, total: jnp.reshape(total, shape))
    if arrays.x.ndim > 2 and arrays.count is not None:
        # Sums of one shape become one fusion, which XLA will not join with the one that makes dy.
        each = passes.sum_to(terms.grad_sum, resized(shape, 0, arrays.x.shape[0]))
        terms |= Arrays(grad_sum=lax.optimization_barrier(each))
    return terms.map(lambda _, term: passes.sum_to(term, shape))


def _with_mean_error_folded(op: Op, options: Options, arrays: Arrays) -> Arrays:
    """Into the small arrays, as the kernels have it, or XLA stores the deviation in float32."""
    channels, rounded = passes.ungrouped(options, arrays), arrays.without("mean_error")
    offset = -channels.mean_error * passes.gain(options, channels)
    rounded |= Arrays(bias=offset if arrays.bias is None else arrays.bias + offset)
    if arrays.dmean is not None:
        rounded |= Arrays(dmean=arrays.dmean - 2 * arrays.mean_error * arrays.dvar)
    results = one_pass(op, options, rounded)
    if op == "backward_reduce":
        results |= Arrays(grad_dot=results.grad_dot - channels.mean_error * results.grad_sum)
    return results
