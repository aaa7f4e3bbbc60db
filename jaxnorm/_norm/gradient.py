"""A norm on the kernels, with `custom_vjp` rules that keep only x and small arrays."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from jaxnorm._core.options import Executor, Op, Options
from jaxnorm._core.primitives import inline_jit
from jaxnorm._core.roles import CONSTANT, STATISTICS, Arrays
from jaxnorm._core.shapes import expanded, result_types, squeezed, statistics_dtype
from jaxnorm._core.sharding import aligned, like, may_be_split, vary, varying
from jaxnorm._kernels import primitive as kernels
from jaxnorm._plain import collectives, passes, steps

_HALVES = (jnp.bfloat16, jnp.float16)


@inline_jit(0, 1)
def value(op: Op, options: Options, operands: Arrays) -> Arrays:
    """Runs "forward", "moments" or "apply". Only "forward" takes peers, and only on a mesh."""
    return _in_kernel_form(_on_kernels, op, options, operands)


@inline_jit(0, 1)
def differentiable(op: Op, options: Options, operands: Arrays) -> Arrays:
    """`value`, with a gradient that runs on the kernels too."""
    return _in_kernel_form(_with_rules, op, options, operands)


def _in_kernel_form(execute: Executor, op: Op, options: Options, operands: Arrays) -> Arrays:
    arrays = aligned(expanded(options, operands))

    def served(dtype: np.dtype) -> np.dtype:
        return dtype if dtype in (arrays.x.dtype, np.float32) else statistics_dtype(arrays.x.dtype)

    arrays |= arrays.only("residual").map(lambda _, array: array.astype(served(array.dtype)))
    # The rules return each device's own parameter gradients, as plain JAX does under pmap. Where
    # types track replication, this cast is what sums them.
    axes = varying(*arrays.values())
    arrays = arrays.map(lambda _, array: vary(array, axes))
    # The row kernels round a float32 stream to a half type too.
    narrows = options.is_row_norm and arrays.x.dtype == np.float32 and options.dtype in _HALVES
    results = execute(
        op, options if narrows else options.replace(dtype=served(options.dtype)), arrays
    )
    results |= results.only("y").map(lambda _, y: y.astype(options.dtype))
    return squeezed(options, results)


def _on_kernels(op: Op, options: Options, arrays: Arrays) -> Arrays:
    results = Arrays(total=arrays.x if options.returns_x else None)
    options = options.replace(saved_as=(), returns_x=False)
    if options.peers:
        return results | steps.forward(kernels.execute, options, arrays)
    return results | kernels.execute(op, options, arrays)


def _with_rules(op: Op, options: Options, arrays: Arrays) -> Arrays:
    # The backward may not keep the residual, and so must be told its type.
    dresidual = None if arrays.residual is None else arrays.residual.dtype
    return _call(op, arrays.roles(), dresidual, options, arrays)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2, 3))
def _call(
    op: Op, roles: tuple[str, ...], dresidual: np.dtype | None, options: Options, arrays: Arrays
) -> Arrays:
    return _on_kernels(op, options, arrays)


def _forward_rule(
    op: Op, roles: tuple[str, ...], dresidual: np.dtype | None, options: Options, primals: Any
) -> tuple[Arrays, Arrays]:
    arrays = custom_vjp_primal_tree_values(primals)
    activation, length = options.activation, arrays.x.shape[-1]
    two_slopes = activation is not None and activation.steep is not None
    signs = (
        dresidual is not None
        and two_slopes
        and length % 8 == 0
        and not options.uses_row_kernels(op)
    )
    # A whole row gives its statistics again at no cost. One that devices share would not.
    shared = bool(options.peers) or may_be_split(arrays.x, (*options.reduced, options.axis))
    is_named = "statistics" in dict(options.saved_as)
    keeping = options.replace(signs=signs, statistics=options.statistics or shared or is_named)
    if arrays.addend is None:
        arrays |= options.named("x", arrays.only("x"))
    results = _on_kernels(op, keeping, arrays)
    if arrays.addend is not None:
        results |= options.named("x", results.only("total"))
    results |= options.named("statistics", results.only(*STATISTICS))
    saved = arrays.without("residual") if signs or not activation else arrays
    saved = saved.without("addend") | Arrays(x=results.total) | results.only("signs")
    saved |= collectives.vary_like(arrays, results.only(*STATISTICS))
    return results.only(*result_types(op, options, arrays).roles()), saved


def _filled(cotangent: Any, primal: jax.Array) -> jax.Array:
    if not isinstance(cotangent, SymbolicZero):
        return cotangent
    aval: Any = cotangent.aval
    zeros = jnp.zeros(primal.shape, aval.dtype, out_sharding=jax.typeof(primal).sharding)
    return vary(zeros, aval.manual_axis_type.varying)


def _own_share(x: jax.Array, gradient: jax.Array) -> jax.Array:
    """This device's part of a statistic's gradient, which the backward sums over the peers.

    A statistic that is typed as the same on all peers has one gradient, which each holds whole.
    The first peer brings it in. Otherwise each peer's gradient comes from its own use.
    """
    whole = tuple(varying(x) - varying(gradient))
    gradient = like(x, vary(gradient, varying(x)))
    return jnp.where(lax.axis_index(whole) == 0, gradient, 0) if whole else gradient


def _backward_rule(
    op: Op,
    roles: tuple[str, ...],
    dresidual: np.dtype | None,
    options: Options,
    arrays: Arrays,
    cotangents: Arrays,
) -> tuple[Arrays]:
    if op != "moments":
        arrays |= Arrays(dy=_filled(cotangents.y, arrays.x))
    if cotangents.total is not None and not isinstance(cotangents.total, SymbolicZero):
        arrays |= Arrays(dtotal=cotangents.total)
    outer = cotangents.only("mean", "var")
    if op == "moments" or not all(isinstance(each, SymbolicZero) for each in outer.values()):
        own = outer.map(lambda role, each: _filled(each, getattr(arrays, role)))
        own = own.map(lambda _, each: _own_share(arrays.x, each))
        arrays |= Arrays(dmean=own.mean, dvar=own.var)

    kept = dresidual if options.activation else None
    options = options.replace(dresidual=kept, saved_as=(), returns_x=False)
    if op == "moments":
        # Elementwise, so XLA fuses it into whatever else adds to dx.
        dx = passes.through_statistics(passes.ungrouped(options, arrays))
        gradients = Arrays(dx=dx.astype(arrays.x.dtype))
        if arrays.pre_bias is not None:
            gradients |= Arrays(dpre_bias=passes.sum_to(dx, arrays.pre_bias.shape))
    elif op == "apply":
        gradients = steps.backward(kernels.execute, options, arrays, None)
    else:
        gradients = kernels.execute("backward", options, arrays)
    if dresidual is not None and not options.activation:
        gradients |= Arrays(dresidual=arrays.dy.astype(dresidual))
    differentiated = [role for role in roles if role not in ("mask", *CONSTANT)]
    names = {role: "dx" if role == "addend" else f"d{role}" for role in differentiated}
    return (Arrays(**{role: getattr(gradients, name) for role, name in names.items()}),)


_call.defvjp(_forward_rule, _backward_rule, symbolic_zeros=True)
