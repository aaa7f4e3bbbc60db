"""Chooses which parts of an operation the kernels do on a GPU, so that it moves the fewest bytes.

docs/gpu.md gives the counts behind each choice.
"""

import math
from typing import Literal, NamedTuple

from jaxnorm._core.options import Card, Op, Options
from jaxnorm._core.roles import Arrays
from jaxnorm._core.shapes import Shape
from jaxnorm._kernels.gpu.neighbours import Neighbours


class Route(NamedTuple):
    kernels: Literal["all", "moments", "none"]  # the passes that they do; XLA does the others
    channel_axis: int  # where they take the channels
    xla_adds: bool = False  # x and the addend
    xla_takes_signs: bool = False  # it packs them after the forward, or applies them to dy
    takes_two_gradients: bool = False  # the terms of dy; see Call::dy_addend in xla_ffi/call.h
    overwrites_dy: bool = False  # with dx. XLA has to copy a dy that something else needs.


def choose(card: Card, neighbours: Neighbours, op: Op, options: Options, arrays: Arrays) -> Route:
    """Only the shapes and types of the arrays count."""
    by_kind = _for_layer_norm if options.is_row_norm else _for_channels
    return by_kind(card, neighbours, op, options, arrays)


def convolution_axis(card: Card, dtype: str, rank: int) -> int:
    """Where XLA puts the channels of a convolution for cuDNN: last, or behind the batch."""
    if card.architecture >= 90:
        last = rank <= 4 and dtype != "f64"
    else:
        last = rank == 4 and (dtype == "f16" or (dtype == "bf16" and card.architecture >= 80))
    return -1 if last else 1 - rank


def _for_layer_norm(
    card: Card, neighbours: Neighbours, op: Op, options: Options, arrays: Arrays
) -> Route:
    """And for RMS norm."""
    is_free = options.implementation != "native"
    is_last = convolution_axis(card, neighbours.dtype, neighbours.rank) == -1
    is_in_order = neighbours.is_transposed_product or (neighbours.follows_convolution and is_last)
    if is_free and options.transposed and not (is_in_order or neighbours.is_row_major):
        return Route("none", options.axis)  # the transposes would move more than a kernel saves
    own = arrays.only("scale", "bias", "residual", "addend", "dtotal")
    is_bare = not own and not options.activation and op in ("forward", "backward")
    # That is mostly adaLN, whose products XLA fuses with the norm. It also merges the backward's
    # call for the moments with the forward's, which has the same operands.
    if is_free and is_bare and not neighbours.dy_is_stored:
        return Route("moments", options.axis)
    # Before sm_80, XLA folds the add of two gradients into a product.
    two_gradients = op == "backward" and neighbours.dy_terms_are_stored and card.architecture >= 80
    # From sm_80 on, the add before the norm costs least as a product's epilogue. Before JAX 0.12,
    # XLA gives one only to a product with a bias.
    bare = neighbours.term_is_product and card.compiler >= (0, 12)
    is_epilogue = card.architecture >= 80 and (neighbours.term_is_biased or bare)
    add_is_free = neighbours.term_is_gated or is_epilogue
    return Route(
        "all",
        options.axis,
        xla_adds=is_free and arrays.addend is not None and add_is_free,
        takes_two_gradients=two_gradients and arrays.x.dtype == arrays.dy.dtype,
    )


def _axis_in_memory(card: Card, neighbours: Neighbours, options: Options, rank: int) -> int | None:
    """Where XLA will keep x's channels, if that can be told and the kernels can take them there."""
    if neighbours.is_row_major or rank == 2:
        return options.axis
    axis = convolution_axis(card, neighbours.dtype, neighbours.rank or rank)
    # With nothing in sight, there is no doubt only if a convolution would leave x as it is.
    if not neighbours.follows_convolution:
        return axis if axis == options.axis else None
    # The axes that are not reduced must come before the channels.
    return axis if all(i in options.reduced for i in range(axis, options.axis)) else None


def _for_channels(
    card: Card, neighbours: Neighbours, op: Op, options: Options, arrays: Arrays
) -> Route:
    """For batch, group and instance norm."""
    in_memory = _axis_in_memory(card, neighbours, options, arrays.x.ndim)
    axis = in_memory or options.axis
    _, rows, columns = as_matrices(arrays.x.shape, options.axis, axis)
    takes_signs = axis == options.axis or (
        -1 in (axis, options.axis) and rows % 8 == columns % 8 == 0
    )
    if arrays.dy_addend is not None:  # for the whole of which this is one device's part
        route = Route("all", axis if takes_signs else options.axis, takes_two_gradients=True)
        return route._replace(overwrites_dy=op == "backward")
    if op == "backward" and in_memory and takes_signs and _can_add(neighbours, options, arrays):
        return Route("all", axis, takes_two_gradients=True, overwrites_dy=True)

    # XLA fuses a norm with what follows it. A kernel moves no more only if it takes the activation
    # too, or if dy is in memory anyway.
    pays = op == "moments" or options.activation is not None or neighbours.dy_is_stored
    if arrays.mean is not None and arrays.count is None:
        # With given statistics XLA does the backward in one pass, unless it has to sum the columns
        # of a half-precision matrix. Then it stores their terms in float32.
        is_half_matrix = arrays.x.ndim == 2 and arrays.x.dtype.itemsize == 2
        pays = options.activation is not None and (op == "apply" or is_half_matrix)
    is_bound = options.implementation == "native" or options.uses_row_kernels(op)
    if not (is_bound or (in_memory and pays)):
        return Route("moments" if in_memory and op == "forward" else "none", axis)
    # Behind an activation, a product's result is seldom another layer's dy too.
    gives_dx = op in ("backward", "backward_apply") and not options.uses_row_kernels(op)
    is_own = gives_dx and neighbours.dy_is_product and options.activation is not None
    is_own = is_own and arrays.dy.dtype == arrays.x.dtype
    if arrays.signs is None:
        writes_signs = options.signs and op != "moments"
        by_xla = writes_signs and not takes_signs
        return Route("all", axis, xla_takes_signs=by_xla, overwrites_dy=is_own)
    # XLA takes dy through the activation in the pass that sums it, which also gives dresidual.
    by_xla = neighbours.dy_is_sum or not takes_signs
    return Route("all", axis, xla_takes_signs=by_xla, overwrites_dy=is_own and not by_xla)


def _can_add(neighbours: Neighbours, options: Options, arrays: Arrays) -> bool:
    """Whether a backward can take dy as its two terms."""
    is_relu = options.activation is not None and options.activation.name == "relu"
    one_type = arrays.x.dtype == arrays.dy.dtype == options.dresidual
    return neighbours.dy_terms_are_stored and is_relu and arrays.signs is not None and one_type


def as_matrices(shape: Shape, source: int, target: int) -> tuple[int, int, int]:
    """Moving an axis to or from the end transposes matrices: how many, their rows and columns."""
    first = min(source, target)
    split = first + 1 if source < target else -1
    return math.prod(shape[:first]), math.prod(shape[first:split]), math.prod(shape[split:])
