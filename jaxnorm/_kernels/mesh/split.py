"""Splits an operation over a mesh. XLA would gather the operands of a bare custom call."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.extend import backend, core
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding

from jaxnorm._core import internals
from jaxnorm._core.options import Executor, Op, Options
from jaxnorm._core.roles import Arrays
from jaxnorm._core.shapes import result_types
from jaxnorm._core.sharding import aligned, follow, has_auto_axes, mesh_of, names_in, shard_count
from jaxnorm._kernels.mesh.per_device import Device
from jaxnorm._plain.steps import plain


@functools.cache
def _partitioned_jaxpr() -> core.ClosedJaxpr:
    nothing = custom_partitioning(lambda: ())
    nothing.def_partition(None, sharding_rule="->")
    return jax.make_jaxpr(nothing)()


def device_request(x: jax.Array) -> core.ClosedJaxpr | None:
    """A parameter for a primitive that may turn out to need `over_auto_axes` when it is lowered.

    Lowering is told the devices only if it finds a `custom_partitioning` in the program
    beforehand. This is an empty one, for it to find.
    """
    mesh = mesh_of(x)
    if mesh.empty:  # `in_shardings` can still split x, over the devices of any platform
        wanted = any(client.device_count() > 1 for client in backend.backends().values())
    else:
        wanted = has_auto_axes(mesh) and mesh.abstract_device is not None
    return _partitioned_jaxpr() if wanted else None


def on_finest_mesh(ctx: Any) -> Any:
    """A lowering context whose Auto mesh has an axis for each prime factor of each of its own.

    After a reshape XLA may spread one mesh axis over two of x's, which no `PartitionSpec` of that
    mesh can say. And under `set_mesh`, lowering may not have been told of any mesh.
    """
    axes = ctx.module_context.axis_context
    mesh = getattr(axes, "abstract_mesh", None) or jax.sharding.get_abstract_mesh()
    if not (mesh.are_all_axes_auto and 1 < mesh.size == getattr(axes, "num_devices", 1)):
        return ctx
    sizes = tuple(factor for size in mesh.axis_sizes for factor in _prime_factors(size))
    names = tuple(f"part{i}" for i in range(len(sizes)))
    return internals.partitioning_on(ctx, AbstractMesh(sizes, names, (AxisType.Auto,) * len(sizes)))


def _prime_factors(number: int) -> list[int]:
    least = next((each for each in range(2, number + 1) if number % each == 0), None)
    return [least, *_prime_factors(number // least)] if least else []


def _per_device(
    kernel: Executor, op: Op, options: Options, arrays: Arrays, x_sharding: Any
) -> tuple[Callable[[Arrays], Arrays], Arrays, Arrays]:
    """The function for each device, with the shardings of its operands and of its results."""
    results = result_types(op, options, arrays)
    whole, shape = arrays | results, arrays.x.shape
    shardings = whole.map(lambda _, value: follow(x_sharding, shape, value.shape))
    device = Device(kernel, tuple(map(names_in, follow(x_sharding, shape, shape).spec)), whole)
    function = functools.partial(device.execute, op, options)
    return function, shardings.only(*arrays.roles()), shardings.only(*results.roles())


def over_explicit_axes(kernel: Executor, op: Op, options: Options, arrays: Arrays) -> Arrays:
    sharding = jax.typeof(arrays.x).sharding
    function, operands, results = _per_device(kernel, op, options, arrays, sharding)
    return jax.shard_map(
        function,
        mesh=sharding.mesh,
        in_specs=(operands.map(lambda _, each: each.spec),),
        out_specs=results.map(lambda _, each: each.spec),
        axis_names=set(sharding.mesh.explicit_axes),
        check_vma=False,
    )(aligned(arrays))


def _sharding_rule(devices: int, operands: Arrays, results: Arrays) -> dict[str, Any]:
    """Einsum notation for how shardings spread between the arrays, and its factors' sizes.

    Groups and sign bits shorten an axis of x. If the number of devices divides all its lengths,
    that number is their common factor, so no sharding of x can cut a group or a byte.
    """
    everything, x_shape, sizes = operands | results, operands.x.shape, {}

    def term(role: str, axis: int, size: int) -> str:
        lengths = {value.shape[axis] for value in everything.values()} - {1}
        if size == 1 or len(lengths) == 1 or math.gcd(*lengths) % devices:
            return f"x{axis}" if size == x_shape[axis] != 1 else f"{role}{axis}_own"
        if size == devices:
            return f"x{axis}"
        sizes[f"x{axis}_{size}"] = size // devices
        if devices not in lengths:
            sizes[f"x{axis}"] = devices
        return f"(x{axis} x{axis}_{size})"

    def side(arrays: Arrays) -> str:
        return ", ".join(
            " ".join(term(role, *pair) for pair in enumerate(value.shape))
            for role, value in arrays.items()
        )

    return {"sharding_rule": f"{side(operands)} -> {side(results)}", **sizes}


def over_auto_axes(
    kernel: Executor, devices: int, op: Op, options: Options, arrays: Arrays
) -> Arrays:
    def pieces(sharding: Any) -> int:
        return math.prod(shard_count(sharding, axis) for axis in range(arrays.x.ndim))

    def partition(mesh: Mesh, operands: tuple[Arrays], results: Arrays) -> tuple[Any, ...]:
        # Follow whichever activation is split finest, so that none is gathered.
        large = (operands[0] | results).only("x", "y", "dy", "dx", "residual", "addend").values()
        leader = NamedSharding(mesh, max((value.sharding for value in large), key=pieces).spec)
        function, operand_shardings, result_shardings = _per_device(
            kernel, op, options, operands[0], leader
        )

        def on_device(local: Arrays) -> Arrays:
            manual = dict.fromkeys(mesh.axis_names, AxisType.Manual)
            with jax.sharding.use_abstract_mesh(mesh.abstract_mesh.update_axis_types(manual)):
                return function(local)

        return mesh, on_device, result_shardings, (operand_shardings,)

    @custom_partitioning
    def partitioned(whole: Arrays) -> Arrays:
        return plain(op, options, whole.with_dy_summed())

    rule = _sharding_rule(devices, arrays, result_types(op, options, arrays))
    partitioned.def_partition(partition, **rule)
    return partitioned(arrays)
