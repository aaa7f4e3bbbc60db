"""The running statistics that batch norm uses in evaluation."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxnorm._api.moments import Moments, checked_moments
from jaxnorm._core.shapes import statistics_dtype
from jaxnorm._plain.statistics import divisor


def update_running(
    mean: ArrayLike,
    var: ArrayLike,
    batch: Moments,
    *,
    momentum: ArrayLike,
    unbiased: bool = False,
    skip_nonfinite: bool = False,
) -> tuple[jax.Array, jax.Array]:
    """Moves running statistics toward a batch's: `momentum * old + (1 - momentum) * batch`.

    Each channel decides for itself, and one with a count of zero stays as it is.

    Args:
      mean, var: the running statistics, `[C]`. The results keep their types.
      batch: the moments that `batch_norm` or `moments` returned.
      momentum: the weight of the old value, from 0 to 1 (PyTorch's 0.1 is 0.9). May be traced.
      unbiased: scale the batch's variance by `count / (count - 1)`, as PyTorch does. With a
        count of one the variance then stays.
      skip_nonfinite: leave a channel alone if the batch's mean or variance is not finite.

    Raises:
      TypeError, ValueError: the shapes differ, or `momentum` is not a number from 0 to 1.
    """
    mean, var, batch = jnp.asarray(mean), jnp.asarray(var), checked_moments(batch, "batch")
    if not mean.shape == var.shape == batch.mean.shape:
        raise ValueError(
            f"mean and var must have the shape of the batch's moments, {batch.mean.shape}, "
            f"got {mean.shape} and {var.shape}."
        )
    if momentum is None or isinstance(momentum, str) or np.ndim(momentum) != 0:
        raise TypeError(f"momentum must be a scalar from 0 to 1, got {momentum!r}.")
    if not isinstance(momentum, jax.core.Tracer) and not 0 <= np.asarray(momentum) <= 1:
        raise ValueError(
            f"momentum weights the old value and must be from 0 to 1, got {momentum!r}."
        )
    # Taken here, while a Python float still has all its digits.
    rate = 1 - momentum
    return _update(mean, var, batch, (momentum, rate), bool(unbiased), bool(skip_nonfinite))


@functools.partial(jax.jit, static_argnums=(4, 5))
def _update(
    mean: jax.Array,
    var: jax.Array,
    batch: Moments,
    weights: tuple[ArrayLike, ArrayLike],
    unbiased: bool,
    skip_nonfinite: bool,
) -> tuple[jax.Array, jax.Array]:
    def blend(old: jax.Array, new: jax.Array, usable: jax.Array) -> jax.Array:
        with jax.numpy_dtype_promotion("standard"):
            dtype = jnp.promote_types(statistics_dtype(old.dtype), new.dtype)
        momentum, rate = (jnp.asarray(weight, dtype) for weight in weights)
        wide = old.astype(dtype)
        blended = momentum * wide + rate * jnp.where(usable, new, 0).astype(dtype)
        same_kind = jnp.issubdtype(old.dtype, jnp.inexact) and (
            jnp.iscomplexobj(old) or not jnp.iscomplexobj(new)
        )
        return jnp.where(usable, blended, wide).astype(old.dtype if same_kind else dtype)

    usable = batch.count > 0
    if skip_nonfinite:
        usable &= jnp.isfinite(batch.mean) & jnp.isfinite(batch.var)
    new_mean = blend(mean, batch.mean, usable)
    if not unbiased:
        return new_mean, blend(var, batch.var, usable)
    corrected = batch.var * (batch.count / divisor(batch.count - 1))
    return new_mean, blend(var, corrected, usable & (batch.count > 1))
