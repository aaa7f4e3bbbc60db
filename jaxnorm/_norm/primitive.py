"""The primitive that is one whole norm in a jaxpr, until it is differentiated or lowered.

Its operands are shaped as users pass them, and its statistics lack the axes that they cover.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import mlir
from jax.sharding import PartitionSpec

from jaxnorm._core import primitives
from jaxnorm._core.options import Executor, Op, Options, Peers
from jaxnorm._core.roles import CONSTANT, DATA, KINDS, STATISTICS, Arrays, Kind
from jaxnorm._core.shapes import expanded, result_types, squeezed, with_wide_x
from jaxnorm._core.sharding import aligned, follow, tracked, varying
from jaxnorm._kernels import limits
from jaxnorm._kernels.mesh import split
from jaxnorm._norm import gradient, tangent
from jaxnorm._plain import passes, steps

_TERMS = ("x", "addend")  # of the total


def bind(op: Op, options: Options, arrays: Arrays) -> Arrays:
    """Runs "forward", "moments" or "apply" on operands in which `limits` finds no obstacle."""
    request = split.device_request(arrays.x)
    values = _primitive.bind(
        *arrays.values(), op=op, options=options, roles=arrays.roles(), request=request
    )
    return Arrays.of(result_types(op, options, arrays).roles(), values)


def _composed(execute: Executor, op: Op, options: Options, arrays: Arrays) -> Arrays:
    """The norm as its steps, which leaves the gradient of what lies between them to JAX."""
    arrays, total = passes.added(arrays)
    arrays |= options.named("x", arrays.only("x"))
    total = Arrays(total=arrays.x) if options.returns_x else total
    saved_as = tuple(each for each in options.saved_as if each[0] != "x")
    options = options.replace(saved_as=saved_as, returns_x=False)
    arrays = aligned(expanded(options, with_wide_x(arrays) if op == "forward" else arrays))
    # By way of the wider x, so that the total's gradient joins dx before that is rounded.
    total = total.map(lambda _, narrow: arrays.x.astype(narrow.dtype))
    return total | squeezed(options, steps.in_steps(execute, op, options, arrays))


@functools.partial(jax.jit, static_argnums=(0, 1))
def in_plain_jax(op: Op, options: Options, arrays: Arrays) -> Arrays:
    """What `bind` computes, for any operands."""
    return _composed(
        steps.one_pass, op, options, arrays if op == "forward" else with_wide_x(arrays)
    )


@primitives.inline_jit(0, 1)
def _in_steps(op: Op, options: Options, arrays: Arrays) -> Arrays:
    def step(op: Op, options: Options, arrays: Arrays) -> Arrays:
        results = bind(op, options, arrays)
        statistics = results.only(*STATISTICS)
        return results | statistics.map(lambda _, a: lax.expand_dims(a, options.reduced))

    return _composed(step, op, options, arrays)


def _has_one_rule(op: Op, options: Options, arrays: Arrays) -> bool:
    """Whether one `custom_vjp` can span the call. Otherwise each step has its own."""
    peers = options.peers
    if op != "forward":
        return not peers
    # A backward rule runs after the vmap has returned, when its name is no longer bound.
    if peers and peers.mesh_names != peers.names:
        return False
    # The rule gives all operands one type, so its statistics vary wherever any operand does.
    everything = varying(*arrays.values()) | tracked(peers.names if peers else ())
    data = DATA if arrays.addend is None and not options.returns_x else _TERMS
    return varying(*arrays.only(*data).values()) == everything


def _flat(function: Executor) -> primitives.Function:
    def on_operands(
        *values: jax.Array, op: Op, options: Options, roles: Sequence[str], request: Any
    ) -> list[jax.Array]:
        return function(op, options, Arrays.of(roles, values)).values()

    return on_operands


_primitive = primitives.define("jaxnorm", _flat(in_plain_jax))


@_primitive.def_abstract_eval
def _types(*avals: Any, op: Op, options: Options, roles: Sequence[str], request: Any) -> list[Any]:
    arrays = Arrays.of(roles, avals)
    x: Any = arrays.x

    def union(avals: Arrays) -> frozenset[Any]:
        return frozenset().union(*(aval.manual_axis_type.varying for aval in avals.values()))

    pooled = union(arrays.only(*DATA))
    if peers := options.peers:
        pooled = pooled | tracked(peers.mesh_names) if peers.groups else pooled - set(peers.names)

    axes = {"y": pooled | union(arrays), "total": union(arrays.only(*_TERMS))}

    def typed(role: str, result: jax.ShapeDtypeStruct) -> Any:
        sharding = follow(x.sharding, x.shape, result.shape)
        kept = [i for i in range(-x.ndim, 0) if role in axes or i not in options.reduced]
        return x.update(
            shape=tuple(result.shape[i] for i in kept),
            dtype=result.dtype,
            weak_type=False,
            sharding=sharding.update(spec=PartitionSpec(*(sharding.spec[i] for i in kept))),
            manual_axis_type=x.manual_axis_type.update(varying=axes.get(role, pooled)),
        )

    return result_types(op, options, arrays).map(typed).values()


@primitives.inline_jit(0, 1)
def _linearized(
    op: Op, options: Options, arrays: Arrays, tangents: Arrays
) -> tuple[Arrays, Arrays]:
    # The statistics move only with the data.
    fixed = CONSTANT if tangents.only(*DATA) else STATISTICS
    one_rule = _has_one_rule(op, options, arrays)

    def function(moving: Arrays) -> tuple[Arrays, Arrays]:
        results = (gradient.differentiable if one_rule else _in_steps)(op, options, arrays | moving)
        return results.without(*fixed), results.only(*fixed)

    moving = arrays.only(*tangents.roles())
    if one_rule:
        results, linear, constants = jax.linearize(function, moving, has_aux=True)
        return results | constants, tangent.push_forward(linear, tangents, results)
    results, derivatives, constants = jax.jvp(function, (moving,), (tangents,), has_aux=True)
    return results | constants, derivatives


def _jvp(
    primals: Sequence[jax.Array],
    tangents: Sequence[Any],
    *,
    op: Op,
    options: Options,
    roles: Sequence[str],
    request: Any,
) -> Any:
    arrays = Arrays.of(roles, primals)
    moving = primitives.without_zeros(Arrays.of(roles, tangents)).without("mask", *CONSTANT)
    if not moving:
        return primitives.with_tangents(bind(op, options, arrays), Arrays())
    return primitives.with_tangents(*_linearized(op, options, arrays, moving))


def _with_mapped_axis(options: Options, arrays: Arrays, dims: Arrays, place: int) -> Arrays:
    """The operands with x's rank and one more axis. Unmapped small ones have size 1 on it."""

    def expand(member: Arrays) -> Arrays:
        return expanded(options, member)

    def is_mapped(role: str) -> bool:
        # The kernels take mean, var and count in one shape.
        peers = dims.only(*STATISTICS) if role in STATISTICS else dims.only(role)
        return KINDS[role] is Kind.LIKE_X or bool(peers)

    out_axes = arrays.map(lambda role, _: place if is_mapped(role) else None)
    results = jax.vmap(expand, (dims,), out_axes)(arrays)
    return results.map(lambda role, a: a if is_mapped(role) else jnp.expand_dims(a, place))


def _batch_over_peers(
    axis: Any, op: Op, options: Options, arrays: Arrays, dims: Arrays
) -> tuple[Arrays, int | None, int | None]:
    """For a `vmap` whose members pool their statistics. Also gives y's dim and the statistics'."""
    assert options.peers
    names, groups = options.peers
    if dims.x is not None and not groups and not options.uses_row_kernels(op):
        # One more reduced axis, behind those that are not reduced, as the kernels need it.
        place = arrays.x.ndim - len(options.reduced) - 2
        others = tuple(name for name in names if name != axis.name)
        reduced = (place - arrays.x.ndim, *options.reduced)
        folded = options.replace(reduced=reduced, peers=Peers(others) if others else None)
        operands = _with_mapped_axis(options, arrays, dims, place)
        if not limits.obstacle(folded, operands):
            return bind(op, folded, operands), place, None
    y_dim, statistics_dim = 0 if dims or groups else None, 0 if groups else None
    out_axes = Arrays(y=y_dim, total=y_dim, **dict.fromkeys(STATISTICS, statistics_dim))
    function = functools.partial(_in_steps, op, options)
    mapped = jax.vmap(function, (dims,), out_axes, axis_name=axis.name, axis_size=axis.size)
    return mapped(arrays), y_dim, statistics_dim


def _batch(
    axis: Any,
    values: Sequence[jax.Array],
    in_dims: Sequence[int | None],
    *,
    op: Op,
    options: Options,
    roles: Sequence[str],
    request: Any,
) -> tuple[list[jax.Array], list[int | None]]:
    arrays, dims = Arrays.of(roles, values), Arrays.of(roles, in_dims)
    total = Arrays()
    if not dims.only(*_TERMS):  # then the total is not mapped
        arrays, total = passes.added(arrays)
        total = Arrays(total=arrays.x) if options.returns_x else total
        options = options.replace(returns_x=False)
    if options.peers and axis.name in options.peers.names:
        results, y_dim, statistics_dim = _batch_over_peers(axis, op, options, arrays, dims)
    elif not dims:
        results, y_dim, statistics_dim = bind(op, options, arrays), None, None
    else:
        results = bind(op, options, _with_mapped_axis(options, arrays, dims, 0))
        y_dim = statistics_dim = 0
        if op == "forward" and options.statistics and not dims.only(*DATA):
            # Members with the same data have one set of statistics, and so one gradient of it.
            results, statistics_dim = results | bind("moments", options, arrays.only(*DATA)), None
    results, out_dims = results | total, {"y": y_dim, "total": None if total else y_dim}
    return results.values(), [out_dims.get(role, statistics_dim) for role in results.roles()]


def _lowered(op: Op, options: Options, arrays: Arrays) -> Arrays:
    # With given statistics and no gradient there is no reduction, so XLA fuses it into a neighbour.
    if op == "apply" and arrays.count is None and options.implementation is None:
        return in_plain_jax(op, options, arrays)
    one_rule = _has_one_rule(op, options, arrays)
    return (gradient.value if one_rule else _in_steps)(op, options, arrays)


primitives.register(_primitive, _jvp, _batch)
# Not cached, so that the kernels' lowering sees the operations that produce the operands.
_lower = primitives.in_own_precision(mlir.lower_fun(_flat(_lowered)))
mlir.register_lowering(_primitive, _lower, cacheable=False)
