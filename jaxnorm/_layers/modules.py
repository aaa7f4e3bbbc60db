"""What the linen and NNX modules share: from their fields to a call of the general norm.

A `layer` is a module of either flavour; both give their fields the same names.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxnorm._api import call, checks
from jaxnorm._api.call import Axes
from jaxnorm._api.moments import Moments
from jaxnorm._core.options import Op
from jaxnorm._core.roles import Arrays
from jaxnorm._core.shapes import Shape, statistics_dtype
from jaxnorm._layers import flax_options


def batch_axes(layer: Any, shape: Shape) -> Axes:
    return Axes(checks.sorted_axes(layer.axis, "axis", shape))


def instance_axes(layer: Any, shape: Shape) -> Axes:
    features = checks.sorted_axes(layer.feature_axes, "feature_axes", shape)
    if 0 in features or not shape:
        raise ValueError(
            f"axis 0 is the batch, so feature_axes cannot include it, got {layer.feature_axes} "
            f"for x of shape {shape}. For a single sample, pass x[None]."
        )
    return Axes(features, kept=(0,))


def layer_axes(layer: Any, shape: Shape, *, centered: bool) -> Axes:
    features = checks.sorted_axes(layer.feature_axes, "feature_axes", shape)
    reduced = checks.sorted_axes(layer.reduction_axes, "reduction_axes", shape)
    kept = tuple(i for i in range(len(shape)) if i not in (*features, *reduced))
    pooled = tuple(i for i in features if i in reduced)
    return Axes(features, kept, pooled=pooled, centered=centered)


def _group_count(num_groups: Any, group_size: Any, channels: int) -> int:
    if (num_groups is None) == (group_size is None):
        raise ValueError(
            f"Give either num_groups or group_size, got {num_groups} and {group_size}. "
            "With group_size, pass num_groups=None."
        )
    if group_size is None:
        return checks.integer(num_groups, "num_groups")
    if checks.integer(group_size, "group_size") <= 0 or channels % group_size:
        raise ValueError(
            f"group_size must be positive and divide the {channels} channels, got {group_size}. "
            "If the channels are not on the last axis, pass axis."
        )
    return int(channels // group_size)


def group_axes(layer: Any, shape: Shape, group_size: int | None = None) -> Axes:
    channel_axis = checks.axis(layer.axis, shape)
    if channel_axis == 0 and len(shape) > 1:
        raise ValueError(
            f"axis 0 is the batch, so it cannot hold the channels, got axis={layer.axis}. "
            "For a single sample, pass x[None] and axis=1."
        )
    if layer.reduction_axes is None:
        reduced = (channel_axis, *range(1, len(shape)))
    else:
        reduced = checks.sorted_axes(layer.reduction_axes, "reduction_axes", shape)
    if channel_axis not in reduced:
        raise ValueError(
            f"reduction_axes must include the channel axis, {layer.axis}, "
            f"got {layer.reduction_axes}."
        )
    kept = tuple(i for i in range(len(shape)) if i not in reduced)
    num_groups = _group_count(layer.num_groups, group_size, shape[channel_axis])
    return Axes((channel_axis,), kept, num_groups)


def feature_shape(axes: Axes, shape: Shape) -> Shape:
    return tuple(shape[i] for i in axes.features)


def result_dtype(dtype: Any, *arrays: Any) -> np.dtype:
    """Flax's rule: `dtype`, else the common type of the arrays, and float32 for integers."""
    if dtype is not None:
        return np.dtype(jax.dtypes.canonicalize_dtype(dtype))
    with jax.numpy_dtype_promotion("standard"):
        common = jnp.result_type(*(array for array in arrays if array is not None))
    return common if jnp.issubdtype(common, jnp.inexact) else np.dtype(np.float32)


def modulated(operands: Arrays, modulation: Any, axes: Axes) -> Arrays:
    """Folds `affine * (1 + scale) + shift` into a scale and a bias for each sample."""
    if modulation is None:
        return operands
    if not isinstance(modulation, tuple | list) or len(modulation) != 2:
        raise TypeError(
            f"modulation must be a pair (scale, shift), got {type(modulation).__name__}. "
            "Split a joint projection with jnp.split(projection, 2, axis=-1)."
        )
    x, pair = operands.x, []
    channels = feature_shape(axes, x.shape)
    for name, value in zip(("modulation's scale", "modulation's shift"), modulation, strict=True):
        value = checks.array(value, name)
        if value.shape not in (channels, (1, *channels), (x.shape[0], *channels)):
            raise ValueError(
                f"{name} must have shape {(x.shape[0], *channels)}, or {channels} for all "
                f"samples, got {value.shape}. Leave out the spatial axes."
            )
        pair.append(value)
    least = np.zeros((), statistics_dtype(x.dtype))
    scale, bias = _fold(operands.scale, operands.bias, *pair, least)
    return operands | Arrays(scale=scale, bias=bias)


@jax.jit
def _fold(
    scale: jax.Array | None,
    bias: jax.Array | None,
    extra_scale: jax.Array,
    shift: jax.Array,
    least: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """Computes in a type at least as wide as that of `least`."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        factor = 1 + extra_scale.astype(jnp.result_type(extra_scale, least))
        return (
            factor if scale is None else scale * factor,
            shift if bias is None else bias * factor + shift,
        )


def run(
    layer: Any,
    op: Op,
    axes: Axes,
    operands: Arrays,
    dtype: np.dtype,
    *,
    synchronize: bool = True,
) -> tuple[jax.Array, Any]:
    """`call.run` with the layer's options. Gives y, and the moments if the layer can store them."""
    flax_options.check(layer)
    if not axes.features:
        return _run_as_one_channel(layer, op, axes, operands, dtype, synchronize)
    x = operands.x
    if dtype == np.float64 and not jnp.iscomplexobj(x) and x.dtype != dtype:
        operands |= Arrays(x=x.astype(dtype))  # Flax then computes in float64
    axis_name = layer.axis_name if synchronize and op != "apply" else None
    results = call.run(
        op,
        axes,
        operands,
        epsilon=layer.epsilon,
        activation=layer.activation,
        dtype=dtype,
        axis_name=axis_name,
        # Flax ignores groups that come without a name.
        axis_index_groups=None if axis_name is None else layer.axis_index_groups,
        implementation=layer.implementation,
        layer=layer,
        with_moments=bool(getattr(layer, "track_running_stats", False)),
    )
    if results.mean is None:
        return results.y, None
    if jnp.iscomplexobj(results.mean) and not jnp.iscomplexobj(x):
        results |= Arrays(mean=results.mean.real)  # only the parameters are complex
    return results.y, Moments(results.count, results.mean, results.var)


def _run_as_one_channel(
    layer: Any, op: Op, axes: Axes, operands: Arrays, dtype: np.dtype, synchronize: bool
) -> tuple[jax.Array, Moments]:
    """Serves `axis=()` and `feature_axes=()`, whose variables are scalars."""
    axes = axes._replace(features=(operands.x.ndim,))
    expanded = operands.map(lambda role, value: checks.array(value, role)[..., None])
    results = run(layer, op, axes, expanded, dtype, synchronize=synchronize)
    return jax.tree.map(lambda value: lax.squeeze(value, [value.ndim - 1]), results)
