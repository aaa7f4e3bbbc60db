"""Carries out an operation on one GPU, by the route that is chosen for it."""

import functools

import jax.numpy as jnp

from jaxnorm._core.options import Backend, Card, Op, Options
from jaxnorm._core.roles import Arrays
from jaxnorm._core.shapes import packed_shape
from jaxnorm._kernels import ffi
from jaxnorm._kernels.gpu import route, xla_passes
from jaxnorm._kernels.gpu.neighbours import Neighbours
from jaxnorm._plain import passes, signs, steps


def execute(
    backend: Backend, card: Card, neighbours: Neighbours, op: Op, options: Options, arrays: Arrays
) -> Arrays:
    chosen = route.choose(card, neighbours, op, options, arrays)
    kernel = functools.partial(_in_layout, backend, chosen)

    def one_pass(op: Op, options: Options, arrays: Arrays) -> Arrays:
        by_kernel = op == "moments" and chosen.kernels == "moments"
        return (kernel if by_kernel else xla_passes.one_pass)(op, options, arrays)

    if chosen.kernels != "all":
        return steps.in_steps(one_pass, op, options, arrays)
    if chosen.xla_adds:
        arrays, total = passes.added(arrays)
        return total | kernel(op, options, arrays)
    if chosen.xla_takes_signs and options.signs:
        results, steep = signs.after(kernel, op, options, arrays)
        return results | Arrays(signs=signs.pack(steep))
    if chosen.xla_takes_signs:
        return signs.before(kernel, op, options, arrays, signs.unpack(arrays.signs))
    return kernel(op, options, arrays)


def _in_layout(
    backend: Backend, chosen: route.Route, op: Op, options: Options, arrays: Arrays
) -> Arrays:
    """Calls a kernel with the channels where they lie in memory, so that moving them is free."""
    axis = chosen.channel_axis
    call = functools.partial(ffi.call, overwrites_dy=chosen.overwrites_dy)
    if axis == options.axis:
        return call(backend, op, options, arrays)
    order = [i for i in range(-arrays.x.ndim, 0) if i != options.axis]
    order.insert(arrays.x.ndim + axis, options.axis)
    reduced = tuple(i - len(order) for i, source in enumerate(order) if source in options.reduced)
    moved = arrays.without("signs").map(lambda _, array: jnp.moveaxis(array, options.axis, axis))
    # A kernel's signs are in the order of memory, and a saved array's must be in that of x.
    lead, rows, columns = route.as_matrices(arrays.x.shape, options.axis, axis)
    if arrays.signs is not None:
        shape = packed_shape(moved.x.shape)
        moved |= Arrays(signs=signs.transposed(arrays.signs, lead, rows, shape))
    results = call(backend, op, options.replace(features=(axis,), reduced=reduced), moved)
    bits = results.only("signs").map(
        lambda _, each: signs.transposed(each, lead, columns, packed_shape(arrays.x.shape))
    )
    return bits | results.without("signs").map(lambda _, a: jnp.moveaxis(a, axis, options.axis))
