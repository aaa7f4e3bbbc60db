"""The moments that users get, and merge."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxnorm._core.roles import Arrays
from jaxnorm._core.shapes import statistics_dtype
from jaxnorm._plain.collectives import stack
from jaxnorm._plain.statistics import pool_along


class Moments(NamedTuple):
    """How many values each channel had, their mean, and their biased variance."""

    count: jax.Array  # type: ignore[assignment]
    mean: jax.Array
    var: jax.Array


def _holds_moments(value: object) -> bool:
    return isinstance(value, tuple | list) and any(isinstance(part, Moments) for part in value)


def _stacked(parts: Sequence[object]) -> Moments:
    checked = [checked_moments(part, f"stacked[{i}]") for i, part in enumerate(parts)]
    if len(shapes := {part.mean.shape for part in checked}) > 1:
        raise ValueError(f"The moments in stacked must have one shape, got {sorted(shapes)}.")
    return Moments(*map(stack, zip(*checked, strict=True)))


def checked_moments(value: object, name: str) -> Moments:
    """`value` as arrays of one shape and of the statistics' type."""
    if not isinstance(value, tuple) or len(value) != 3 or _holds_moments(value):
        got = f"{type(value).__name__}{' of Moments' if _holds_moments(value) else ''}"
        raise TypeError(f"{name} must be a jaxnorm.Moments(count, mean, var), got {got}.")
    count, mean, var = map(jnp.asarray, value)
    if not count.shape == mean.shape == var.shape:
        raise ValueError(
            f"count, mean and var of {name} must have one shape, got {count.shape}, {mean.shape} "
            f"and {var.shape}. Broadcast the count to the shape of the mean."
        )
    dtype = statistics_dtype(mean.dtype)
    real = jnp.finfo(dtype).dtype
    return Moments(count.astype(real), mean.astype(dtype), var.astype(real))


def merge_moments(stacked: Moments | Sequence[Moments]) -> Moments:
    """Merges the moments of K parts of a data set into those of the whole, weighted by count.

    Args:
      stacked: `Moments` of `[K, C]` arrays, or a list or tuple of K `Moments`. Parts with a count
        of zero are ignored.

    Returns:
      `[C]` arrays of float32, or of float64 if the mean is.

    Raises:
      TypeError, ValueError: `stacked` is neither of these, or the shapes differ.
    """
    if _holds_moments(stacked):
        return _merged(_stacked(stacked))
    stacked = checked_moments(stacked, "stacked")
    if stacked.mean.ndim < 2:
        raise ValueError(
            f"stacked must hold [K, C] arrays, got shape {stacked.mean.shape}. "
            "Pass the parts in a list, or stack them."
        )
    return _merged(stacked)


@jax.jit
def _merged(stacked: Moments) -> Moments:
    whole = pool_along(Arrays(**stacked._asdict()), 0)
    return Moments(whole.count, whole.mean, whole.var)
