"""A training call of a layer with running statistics, ghost batches or renormalization."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxnorm._api import call, ghost
from jaxnorm._api.call import Axes
from jaxnorm._api.moments import Moments
from jaxnorm._core.roles import Arrays
from jaxnorm._layers import modules
from jaxnorm._layers.batch_stats import State


def check_renorm(renorm: Any, has_state: bool) -> None:
    if renorm is None:
        return
    if not isinstance(renorm, tuple | list) or len(renorm) != 2:
        raise TypeError(f"renorm must be a pair (r_max, d_max), such as (3, 5), got {renorm!r}.")
    for name, least, value in zip(("r_max", "d_max"), (1, 0), renorm, strict=True):
        is_number = isinstance(value, int | float | np.number | np.ndarray | jax.Array)
        if not is_number or np.ndim(value):
            raise TypeError(f"renorm's {name} must be a scalar, got {value!r}.")
        if not isinstance(value, jax.core.Tracer) and not np.asarray(value) >= least:
            raise ValueError(f"renorm's {name} must be at least {least}, got {value}.")
    if not has_state:
        raise ValueError(
            "renorm corrects toward the running statistics, so track_running_stats must be True."
        )


def check_instance_state(layer: Any) -> None:
    if layer.track_running_stats and layer.momentum is None:
        raise ValueError("InstanceNorm's momentum must be a number from 0 to 1, got None.")


def batch_norm(
    layer: Any, axes: Axes, operands: Arrays, dtype: np.dtype, state: State, synchronize: bool
) -> tuple[jax.Array, Moments]:
    """y, and the moments for the state to take in."""
    check_renorm(layer.renorm, layer.track_running_stats)
    x, name = operands.x, layer.axis_name if synchronize else None
    size = layer.virtual_batch_size
    # A model is initialized on any batch, often of one sample.
    if synchronize or not (isinstance(size, int) and size > 0):
        groups = None if name is None else layer.axis_index_groups
        axes = call.in_runs(axes, size, x.shape, name, groups)
    if layer.renorm is not None:
        data = operands.only("x", "mask")
        batch = modules.run(layer, "moments", axes, data, dtype, synchronize=synchronize)[1]
        operands |= _renormalized(layer, axes.runs, operands, lax.stop_gradient(batch), state)
    y, batch = modules.run(layer, "forward", axes, operands, dtype, synchronize=synchronize)
    if not axes.runs:
        return y, batch
    if layer.momentum is None:
        return y, ghost.pooled(axes.runs, batch)
    return y, ghost.average(axes.runs, batch, bool(layer.unbiased_running_var))


def instance_norm(
    layer: Any, axes: Axes, operands: Arrays, dtype: np.dtype, synchronize: bool
) -> tuple[jax.Array, Moments]:
    y, samples = modules.run(layer, "forward", axes, operands, dtype, synchronize=synchronize)
    return y, ghost.average(ghost.Runs(1), samples, bool(layer.unbiased_running_var))


def _renormalized(
    layer: Any, runs: ghost.Runs | None, operands: Arrays, batch: Moments, state: State
) -> Arrays:
    """The scale and bias that make `normalized * r + d` of the normalized value."""
    if jnp.iscomplexobj(batch.mean):
        raise TypeError("renorm clips the batch's mean, so x must be real, got a complex x.")
    small = operands.only("scale", "bias") | Arrays(mean=state["mean"], var=state["var"])
    small = _corrected(small, batch, layer.epsilon, *layer.renorm)
    return small.map(lambda _, each: jnp.repeat(each, runs.size, 0)) if runs else small


@jax.jit
def _corrected(small: Arrays, batch: Moments, epsilon: Any, r_max: Any, d_max: Any) -> Arrays:
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        mean, var, epsilon, r_max, d_max = (
            jnp.asarray(each, batch.mean.dtype)
            for each in (small.mean, small.var, epsilon, r_max, d_max)
        )
        std, filled = jnp.sqrt(var + epsilon), batch.count > 0
        r = jnp.clip(jnp.sqrt(batch.var + epsilon) / std, 1 / r_max, r_max)
        d = jnp.clip((batch.mean - mean) / std, -d_max, d_max)
        r, d = lax.stop_gradient((jnp.where(filled, r, 1), jnp.where(filled, d, 0)))
        scale = 1 if small.scale is None else small.scale
        return Arrays(scale=r * scale, bias=d * scale + (0 if small.bias is None else small.bias))
