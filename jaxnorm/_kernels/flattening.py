"""How the kernels see a call's arrays. See Shape in xla_ffi/call.h for the other side."""

import math
import typing
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxnorm._core.options import Backend, Op, Options
from jaxnorm._core.roles import KINDS, PER_GROUP, Arrays, Kind
from jaxnorm._core.shapes import (
    Shape,
    packed_shape,
    resized,
    result_types,
    statistics_dtype,
    statistics_shape,
)

_SMALL = (Kind.PER_CHANNEL, Kind.PER_GROUP)
_GRADIENTS = ("dscale", "dbias", "dpre_bias")
_SUMS = ("grad_sum", "grad_dot", "deviation_sum")
# A block on each SM of the largest GPUs sums gradients of its own, over at least a few rows.
_MOST_BLOCKS, _LEAST_ROWS = 192, 8
# While all their sums take no more than this, L2 holds them, and one row is enough for a block.
_CACHED_BYTES = 2 << 20
# Longer sums would drift, so more rows bring more blocks.
_MOST_ROWS = 128


def _span(shape: Shape, axis: int) -> int:
    """How many leading axes it takes to tell apart an array's rows, which start at `axis`."""
    return max((i + 1 for i in range(axis) if shape[i] != 1), default=0)


def row_workspace_bytes(spans: int, span: int, positions: int, sum_bytes: int) -> int:
    """For `spans` sets of parameters, each of `span` samples and with gradients of `sum_bytes`."""
    part = spans * positions * sum_bytes
    useful = max(span // _LEAST_ROWS, min(span, _CACHED_BYTES // max(part, 1)))
    parts = max(min(_MOST_BLOCKS // spans, useful), span // _MOST_ROWS, 1)
    return parts * part + 16 if part and parts * positions > 1 else 0  # some may go to aligning it


class View:
    """x as `[samples, outer, channels, inner]`, and the small arrays as tables.

    The samples are the leading axes along which any small array changes. A small array has a row
    for each index of the first few of them.
    """

    def __init__(self, op: Op, options: Options, arrays: Arrays) -> None:
        self.op, self.group, self.itemsize = op, options.group, arrays.x.dtype.itemsize
        self.x_shape = x = arrays.x.shape
        self.axis = axis = len(x) + options.axis
        everything = arrays | result_types(op, options, arrays)
        spans = {r: _span(a.shape, axis) for r, a in everything.items() if KINDS[r] in _SMALL}
        self.sample_axes = split = max(spans.values())
        # The rules of ReadSmallArrays in xla_ffi/decode.cc.
        pooled = spans["mean"] if arrays.pre_bias is None else split
        spans |= dict.fromkeys(PER_GROUP, pooled) | dict.fromkeys(_SUMS, split)
        widest = max(spans.get(role, 0) for role in _GRADIENTS)
        self._spans = spans | dict.fromkeys(_GRADIENTS, widest if pooled == split else split)
        self.dims = math.prod(x[:split]), math.prod(x[split:axis]), x[axis], math.prod(x[axis:][1:])

    def attributes(self) -> dict[str, Any]:
        return {"sample_axes": np.int64(self.sample_axes), "channel_axis": np.int64(self.axis)}

    def workspace_bytes(self, backend: Backend) -> int:
        assert backend.workspace_bytes
        pool = math.prod(self.x_shape[self._spans["mean"] : self.sample_axes])
        ordinal = typing.get_args(Op).index(self.op)
        return backend.workspace_bytes(ordinal, self.itemsize, *self.dims, pool, self.group)

    def full_shape(self, role: str) -> Shape:
        """With x's rank, and as many elements as the kernels take or give."""
        x, kind = self.x_shape, KINDS[role]
        if kind is Kind.LIKE_X:
            return x
        if kind is Kind.MASK:
            return resized(x, self.axis, 1)
        if kind is Kind.SIGNS:
            return packed_shape(x)
        rows = tuple(size if i < self._spans[role] else 1 for i, size in enumerate(x))
        return resized(rows, self.axis, x[self.axis] // (self.group if role in PER_GROUP else 1))

    def flat_shape(self, role: str) -> Shape:
        shape, kind = self.full_shape(role), KINDS[role]
        if kind is Kind.MASK:
            samples, outer, _, inner = self.dims
            return samples, outer, inner
        if kind is Kind.SIGNS:
            return (math.prod(shape),)
        return (math.prod(shape[: self.axis]), shape[self.axis]) if kind in _SMALL else shape


class RowView:
    """The same for the row kernels, whose channels are all the axes from `axis` on."""

    def __init__(self, op: Op, options: Options, arrays: Arrays) -> None:
        self.x_shape = x = arrays.x.shape
        self._centered, self._statistics = options.centered, statistics_shape(options, x)
        first = min(options.features + (options.reduced if options.is_row_norm else ()))
        self.axis = len(x) + first
        self.sample_axes = len(x) + min((first, *options.reduced))
        parameters = arrays.only("scale", "bias").items()
        self._spans = {role: _span(array.shape, self.axis) for role, array in parameters}
        self._spans |= dict.fromkeys(_GRADIENTS, max(self._spans.values(), default=0))
        sums = result_types(op, options, arrays).only(*_GRADIENTS).values()
        self._sum_bytes = len(sums) * statistics_dtype(arrays.x.dtype).itemsize

    def attributes(self) -> dict[str, Any]:
        return {
            "sample_axes": np.int64(self.sample_axes),
            "channel_axis": np.int64(self.axis),
            "rows": np.int64(1 if self._centered else 2),
            "groups": np.int64(math.prod(self._statistics[self.axis :])),
        }

    def workspace_bytes(self, backend: Backend) -> int:
        """The planner uses as many blocks as it finds room for, so any size from one part works."""
        x, leading = self.x_shape, self._spans["dscale"]
        spans, span = math.prod(x[:leading]), math.prod(x[leading : self.sample_axes])
        positions, channels = math.prod(x[self.sample_axes : self.axis]), math.prod(x[self.axis :])
        return row_workspace_bytes(spans, span, positions, channels * self._sum_bytes)

    def full_shape(self, role: str) -> Shape:
        if KINDS[role] is Kind.PER_CHANNEL:
            constant = range(self._spans[role], self.axis)
            return tuple(1 if i in constant else size for i, size in enumerate(self.x_shape))
        return self._statistics if role in PER_GROUP else self.x_shape

    def flat_shape(self, role: str) -> Shape:
        shape = self.full_shape(role)
        table = math.prod(shape[: self.axis]), math.prod(shape[self.axis :])
        return table if KINDS[role] in _SMALL else shape


def flatten(view: View | RowView, role: str, array: jax.Array) -> jax.Array:
    return jnp.broadcast_to(array, view.full_shape(role)).reshape(view.flat_shape(role))
