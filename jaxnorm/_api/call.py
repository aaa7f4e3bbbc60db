"""The general norm, of which the public functions and the layers are cases."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.jet import JetTracer

from jaxnorm._api import checks, notes
from jaxnorm._api.ghost import Runs
from jaxnorm._api.order import Order
from jaxnorm._core import config, recognition
from jaxnorm._core.options import Op, Options
from jaxnorm._core.primitives import inline_jit, inlined
from jaxnorm._core.roles import PARAMETERS, STATISTICS, Arrays
from jaxnorm._core.shapes import Shape, statistics_dtype
from jaxnorm._core.sharding import with_x_leading
from jaxnorm._kernels import limits
from jaxnorm._norm import primitive
from jaxnorm._plain import passes


class Axes(NamedTuple):
    """What one statistic covers: every axis of x but these, which are sorted and not negative."""

    features: tuple[int, ...]  # the axes of scale and bias
    kept: tuple[int, ...] = ()  # further axes with statistics of their own: (0,) for group norm
    num_groups: int | None = None  # splits the last feature axis; None gives one per channel
    pooled: tuple[int, ...] = ()  # feature axes that it covers all the same, as in layer norm
    centered: bool = True  # False for RMS norm
    runs: Runs | None = None  # of samples, which are then kept apart too


def in_runs(axes: Axes, size: Any, shape: Shape, axis_name: Any, groups: Any) -> Axes:
    """Those of a ghost batch norm, if there is a `virtual_batch_size`."""
    if size is None:
        return axes
    if 0 in axes.features or not shape:
        raise ValueError(
            "virtual_batch_size splits axis 0, so that must be the batch, got the channels there "
            f"in shape {shape}. Move the channels, or leave it out."
        )
    return axes._replace(runs=Runs.of(size, shape, checks.peers(axis_name, groups)))


def run(
    op: Op,
    axes: Axes,
    operands: Arrays,
    *,
    epsilon: Any = 0.0,
    activation: Any = None,
    dtype: Any = None,
    axis_name: Any = None,
    axis_index_groups: Any = None,
    implementation: Any = None,
    layer: Any = None,
    with_moments: bool = False,
) -> Arrays:
    """Checks and runs "forward", "moments", or "apply" (which is given mean and var).

    The small operands are shaped like the feature axes, optionally behind the batch axis.
    `layer` is the module that calls, for `explain`.

    Returns y unless for "moments", the total if there is an addend, and the statistics if there is
    just one for each feature or run, or if `with_moments`. Those lack the axes that they cover.
    """
    arrays = operands.map(lambda role, value: checks.array(value, role))
    if arrays.addend is not None:
        arrays |= _promoted(arrays.only("x", "addend"))
    fused, afterwards = checks.activation(activation)
    dtype = checks.result_dtype(dtype, arrays.x)
    if afterwards:
        z = jax.ShapeDtypeStruct(arrays.x.shape, _unrounded(dtype, arrays.x.dtype))
        fused = recognition.of_callable(afterwards, z)
        afterwards = None if fused else afterwards
    epsilon = checks.epsilon(epsilon)
    if not isinstance(epsilon, float):
        arrays, epsilon = arrays | Arrays(epsilon=epsilon), 0.0
    (features, kept, num_groups, pooled, centered, runs), shape = axes, arrays.x.shape
    apart = {*features, *kept} - {*pooled}
    options = Options(
        features=tuple(i - len(shape) for i in features),
        reduced=tuple(i - len(shape) for i in range(len(shape)) if i not in apart),
        dtype=_unrounded(dtype, arrays.x.dtype) if afterwards else dtype,
        group=1 if num_groups is None else checks.group_size(num_groups, shape[features[-1]]),
        centered=centered,
        epsilon=epsilon,
        activation=fused,
        peers=runs.sharing if runs else checks.peers(axis_name, axis_index_groups),
        implementation=config.requested(implementation),
    )
    with_moments = op != "apply" and (with_moments or not (kept or pooled or num_groups))
    if op == "forward" and not with_moments:
        options = limits.for_y_only(options, arrays)
    norm = functools.partial(_norm, op, options, with_moments, runs)
    if notes.collecting.value is not None and not (op == "moments" and layer is not None):
        obstacle = _obstacle(options, _checked(op, options, arrays))
        is_given = op == "apply" and options.implementation is None
        with notes.noted(layer, arrays.x, obstacle, _given(op, options, arrays), is_given):
            results = norm(arrays)
    else:
        results = inlined(norm, arrays) if isinstance(arrays.x, JetTracer) else norm(arrays)
    if afterwards:
        results |= Arrays(y=_activated(afterwards, results.y, arrays.mask).astype(dtype))
    return results


def _activated(function: Any, z: jax.Array, mask: jax.Array | None) -> jax.Array:
    """Masked values that are not finite go round it, or 0 * NaN would reach the gradients."""
    if mask is None:
        return function(z)
    is_used = jnp.broadcast_to(mask.astype(bool), z.shape) | jnp.isfinite(z)
    y = function(jnp.where(is_used, z, 0))
    return jnp.where(is_used, y, z.astype(y.dtype)) if y.shape == z.shape else y


def _promoted(terms: Arrays) -> Arrays:
    dtype = jnp.result_type(*terms.values())
    return terms.map(lambda _, term: term.astype(dtype))


def _unrounded(dtype: np.dtype, x_dtype: np.dtype) -> np.dtype:
    """The type in which y reaches an activation outside the call, so that it is rounded once."""
    return np.promote_types(statistics_dtype(dtype), statistics_dtype(x_dtype))


def _needs_float64(op: Op, options: Options, arrays: Arrays) -> bool:
    """For a narrower x: whether y has that type, or a term that y could lose its digits beside."""
    terms = arrays.only("residual", "pre_bias", "mean").values()
    types = [term.dtype for term in terms] + [options.dtype] * (op != "moments")
    return arrays.x.dtype != np.float64 and np.dtype(np.float64) in types


def _in_type(arrays: Arrays, dtype: np.dtype) -> Arrays:
    arrays, total = passes.added(arrays)  # which keeps its own type
    return arrays | total | Arrays(x=arrays.x.astype(dtype))


def _checked(op: Op, options: Options, arrays: Arrays) -> Arrays:
    """The operands, once their shapes and types are known to fit."""
    x = arrays.x
    if arrays.addend is not None:
        checks.addend(arrays.addend, x.shape)
    if roles := [role for role, array in arrays.items() if jnp.iscomplexobj(array)]:
        if op != "moments" and not jnp.issubdtype(options.dtype, jnp.complexfloating):
            raise TypeError(
                f"{roles[0]} is complex, so dtype must be, got {options.dtype}. "
                "Pass dtype=jnp.complex64."
            )
        arrays = _in_type(arrays, np.promote_types(statistics_dtype(x.dtype), options.dtype))
    elif _needs_float64(op, options, arrays):
        arrays = _in_type(arrays, np.dtype(np.float64))
    features = tuple(x.ndim + axis for axis in options.features)
    for role, array in arrays.only(*PARAMETERS, *STATISTICS).items():
        checks.per_channel(array, role, x.shape, features)
    if arrays.mask is not None:
        checks.mask(arrays.mask, x.shape)
    if arrays.residual is not None:
        checks.residual(arrays.residual, x.shape)
    if op == "apply":
        arrays |= Arrays.of(("mean", "var"), jnp.broadcast_arrays(arrays.mean, arrays.var))
    return arrays


def _obstacle(options: Options, arrays: Arrays) -> str | None:
    """Why the call is left to plain JAX, if it is."""
    if options.implementation == "xla":
        return "implementation='xla' was asked for"
    order = Order.of(options, arrays.x.ndim)
    return limits.obstacle(order.options(options), order.operands(options, arrays))


def _given(op: Op, options: Options, arrays: Arrays) -> tuple[str, ...] | None:
    """What the caller fused, or None for an operation that fuses nothing."""
    parts = {"add": arrays.addend, "pre-bias": arrays.pre_bias, "residual": arrays.residual}
    parts[repr(options.activation)] = options.activation
    return None if op == "moments" else tuple(name for name in parts if parts[name] is not None)


# Jitted, so that an eager call costs one dispatch.
@inline_jit(0, 1, 2, 3)
@jax.named_scope("jaxnorm")
def _norm(
    op: Op, options: Options, with_moments: bool, runs: Runs | None, arrays: Arrays
) -> Arrays:
    small = statistics_dtype(arrays.x.dtype)
    arrays = with_x_leading(_checked(op, options, arrays))
    obstacle = _obstacle(options, arrays)
    if obstacle and options.implementation == "native":
        raise limits.refusal(obstacle)
    results, arrays = arrays.only("total"), arrays.without("total")
    arrays = runs.operands(options, arrays) if runs else arrays
    if obstacle:
        results |= primitive.in_plain_jax(op, options, arrays)
    else:
        order = Order.of(options, arrays.x.ndim)
        moved = order.options(options), order.operands(options, arrays)
        results |= order.results(primitive.bind(op, *moved))
    results = runs.results(results) if runs else results
    if arrays.x.dtype == np.float64:  # the moments' type follows x as it was given
        results |= results.only(*STATISTICS).map(lambda _, each: each.astype(small))
    return results.without("mean_error") if with_moments else results.only("y", "total")
