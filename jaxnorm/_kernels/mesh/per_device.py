"""An operation on a sharded array, as each device runs it: kernels, and small exchanges."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxnorm._core.options import Executor, Op, Options, Peers
from jaxnorm._core.roles import PER_GROUP, Arrays
from jaxnorm._core.shapes import resized, statistics_shape
from jaxnorm._core.sharding import Names, split_axis
from jaxnorm._plain import passes, signs, steps
from jaxnorm._plain.collectives import stack, unstack
from jaxnorm._plain.statistics import pool_along

_SUMS = ("dmean", "dvar", "dscale", "dbias", "dpre_bias", "grad_sum", "grad_dot", "deviation_sum")


def _backward_of_sum(
    kernel: Executor, options: Options, arrays: Arrays, exchange: Callable[[Arrays], Arrays]
) -> Arrays:
    """The first pass leaves dy + dy_addend in dresidual, and the second needs no more of them."""
    first = kernel("backward_reduce", options, arrays.without("dmean", "dvar"))

    def execute(op: Op, options: Options, arrays: Arrays) -> Arrays:
        return first if op == "backward_reduce" else kernel(op, options, arrays)

    linear = options.replace(activation=None, dresidual=None)
    pulled = arrays.without("signs", "dy_addend") | Arrays(dy=first.dresidual)
    return steps.backward(execute, linear, pulled, exchange) | first.only("dresidual")


def _is_apart(options: Options, axis: int) -> bool:
    """Whether it holds channels that a kernel keeps apart, so that a padded one spoils no other."""
    return axis == options.axis and not options.is_row_norm


@dataclasses.dataclass(frozen=True)
class Device:
    """Runs operations on this device's shard so that they give the unsharded result."""

    kernel: Executor
    split: tuple[Names, ...]  # the mesh axes that split each axis of x
    whole: Arrays  # the unsharded operands and results, abstract

    def execute(self, op: Op, options: Options, arrays: Arrays) -> Arrays:
        if self.whole.signs is not None and self._cuts(-1, 8):
            return self._with_whole_signs(op, options, arrays.with_dy_summed())
        return self._execute(op, options, arrays)

    def _execute(self, op: Op, options: Options, arrays: Arrays) -> Arrays:
        if op not in ("apply", "backward_apply"):
            arrays = self._without_padding(options, arrays)
        if op == "moments":
            return self._moments(options, arrays)
        if op in ("forward", "backward") and (self._peers(options) or self._cuts_groups(options)):
            if op == "backward":
                return self._backward(options, arrays)
            arrays, results = passes.added(arrays)
            statistics = self._moments(options, arrays)
            results |= self._execute("apply", options, arrays | statistics)
            return results | statistics if options.statistics else results
        results = self.kernel(op, *self._own_channels(options, arrays))
        sums = results.only(*_SUMS)
        return results | self._complete(options, sums)

    def _peers(self, options: Options) -> Peers | None:
        names = tuple(name for axis in options.reduced for name in self.split[axis])
        return Peers(names) if names else None

    def _cuts(self, axis: int, run: int) -> bool:
        """Whether shards end inside a run. Arrays with a value for each run are then not split."""
        return run > 1 and self.whole.x.shape[axis] // run % lax.axis_size(self.split[axis]) != 0

    def _cuts_groups(self, options: Options) -> bool:
        return self._cuts(options.axis, options.group)

    def _own_part(self, array: jax.Array, axis: int) -> jax.Array:
        """This device's part of an array that is whole along an axis."""
        names, whole = self.split[axis], self.whole.x.shape[axis]
        size = -(-whole // lax.axis_size(names))
        padding = [(0, 0)] * array.ndim
        padding[axis] = 0, size * lax.axis_size(names) - whole
        start = lax.axis_index(names) * size
        return lax.dynamic_slice_in_dim(jnp.pad(array, padding), start, size, array.ndim + axis)

    def _among_zeros(self, part: jax.Array, axis: int) -> jax.Array:
        """Undoes `_own_part`, with zeros for the other devices' parts."""
        names, size = self.split[axis], part.shape[axis]
        zeros = jnp.zeros(resized(part.shape, axis, size * lax.axis_size(names)), part.dtype)
        start = lax.axis_index(names) * size
        padded = lax.dynamic_update_slice_in_dim(zeros, part, start, part.ndim + axis)
        return lax.slice_in_dim(padded, 0, self.whole.x.shape[axis], axis=part.ndim + axis)

    def _all_channels(self, options: Options, small: Arrays) -> Arrays:
        values = small.values()
        whole = lax.psum(self._among_zeros(stack(values), options.axis), self.split[options.axis])
        return Arrays.of(small.roles(), unstack(whole, values))

    def _own_channels(self, options: Options, arrays: Arrays) -> tuple[Options, Arrays]:
        """Where shards cut groups, a kernel gets each group's values in each of its channels."""
        if not self._cuts_groups(options):
            return options, arrays
        channels = arrays.only(*PER_GROUP).map(lambda _, a: passes.in_each_channel(options, a))
        own = channels.map(lambda _, a: self._own_part(a, options.axis))
        return options.replace(group=1), arrays | own

    def _with_whole_signs(self, op: Op, options: Options, arrays: Arrays) -> Arrays:
        """Where shards cut bytes, every device holds all the bits along the last axis."""
        if arrays.signs is not None:
            steep = self._own_part(signs.unpack(arrays.signs), -1)
            return signs.before(self._execute, op, options, arrays, steep)
        results, steep = signs.after(self._execute, op, options, arrays)
        own_bits = signs.pack(self._among_zeros(steep, -1))
        return results | Arrays(signs=lax.psum(own_bits, self.split[-1]))

    def _without_padding(self, options: Options, arrays: Arrays) -> Arrays:
        """XLA pads uneven shards with anything at all: mask x there, and zero the rest."""
        x, whole = arrays.x, self.whole.x.shape
        for axis in range(-x.ndim, 0):
            names, size = self.split[axis], x.shape[axis]
            if _is_apart(options, axis) or whole[axis] % lax.axis_size(names) == 0:
                continue
            index = lax.broadcasted_iota(
                jnp.int32, resized((1,) * x.ndim, axis, size), x.ndim + axis
            )
            real = index < whole[axis] - lax.axis_index(names) * size
            zeroed = {
                role: jnp.where(real, array, jnp.zeros_like(array))
                for role, array in arrays.without("x", "residual", "mask").items()
                if getattr(self.whole, role).shape[axis] != 1
            }
            arrays |= Arrays(**zeroed, mask=real if arrays.mask is None else arrays.mask & real)
        return arrays

    def _moments(self, options: Options, arrays: Arrays) -> Arrays:
        among_peers = options.replace(peers=self._peers(options))
        if not self._cuts_groups(options):
            return steps.moments(self.kernel, among_peers, arrays)
        own = steps.moments(self.kernel, among_peers.replace(group=1), arrays)
        channels = self._all_channels(options, own)
        members = channels.map(lambda _, a: split_axis(a, options.axis, options.group))
        return pool_along(members, options.axis)

    def _backward(self, options: Options, arrays: Arrays) -> Arrays:
        if arrays.mean is None:  # x's type did not show this split
            arrays |= self._moments(options, arrays)

        def exchange(own: Arrays) -> Arrays:
            totals = self._complete(options, own)
            if not self._cuts_groups(options):
                return totals
            channels = self._all_channels(options, totals.only("dmean", "dvar"))
            groups = channels.map(lambda _, a: passes.group_total(options, a))
            return totals | self._own_channels(options, groups)[1]

        if options.is_row_norm:  # only a whole row's kernel takes dy in two parts
            arrays = arrays.with_dy_summed()
        backward = steps.backward if arrays.dy_addend is None else _backward_of_sum
        results = backward(self.kernel, *self._own_channels(options, arrays), exchange)
        return results | self._complete(options, results.only("dpre_bias"))

    def _complete(self, options: Options, partial: Arrays) -> Arrays:
        """Sums each array over the devices that hold other parts of its sum.

        Arrays that are summed over the same devices travel together.
        """
        parcels: dict[Names, list[str]] = {}
        statistics = statistics_shape(options, self.whole.x.shape)
        for role in partial.roles():
            whole = getattr(self.whole, "mean" if role in PER_GROUP else role)
            shape = statistics if whole is None else whole.shape
            axes = range(-len(shape), 0)
            summed = [i for i in axes if shape[i] == 1 and not _is_apart(options, i)]
            if names := tuple(name for axis in summed for name in self.split[axis]):
                parcels.setdefault(names, []).append(role)
        for names, roles in parcels.items():
            values = [getattr(partial, role) for role in roles]
            flat = lax.psum(jnp.concatenate([value.ravel() for value in values]), names)
            pieces = zip(lax.split(flat, [value.size for value in values]), values, strict=True)
            partial |= Arrays.of(roles, (piece.reshape(value.shape) for piece, value in pieces))
        return partial
