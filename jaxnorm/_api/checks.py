"""Checks a call's arguments, and puts them in the form that the inner layers use."""

import contextlib
import math
import operator
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxnorm._core.activations import ACTIVATIONS, Activation
from jaxnorm._core.options import Peers
from jaxnorm._core.shapes import Shape


def array(value: Any, name: str) -> jax.Array:
    if isinstance(value, jax.Array):
        return value
    try:
        return jnp.asarray(value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be a numeric array, got {type(value).__name__}.") from error


def integer(value: Any, name: str) -> int:
    if not isinstance(value, bool):
        with contextlib.suppress(TypeError):
            return operator.index(value)
    raise TypeError(f"{name} must be an int that is known when tracing, got {value!r}.")


def axis(value: Any, shape: Shape) -> int:
    """The axis, counted from the start."""
    index = integer(value, "axis")
    if not -len(shape) <= index < len(shape):
        raise ValueError(f"axis must name an axis of x, whose shape is {shape}, got {index}.")
    return index % len(shape)


def sorted_axes(value: Any, name: str, shape: Shape) -> tuple[int, ...]:
    """One axis or several, counted from the start. As in Flax, a repeat counts once."""
    indices = [integer(index, name) for index in _listed(value)]
    if not all(-len(shape) <= index < len(shape) for index in indices):
        raise ValueError(f"{name} must name axes of x, whose shape is {shape}, got {value}.")
    return tuple(sorted({index % len(shape) for index in indices}))


def distinct_axes(value: Any, shape: Shape) -> tuple[int, ...]:
    listed = _listed(value)
    axes = sorted_axes(listed[0] if len(listed) == 1 else listed, "axis", shape)
    if not 0 < len(axes) == len(listed):
        raise ValueError(f"axis must name at least one axis of x, and none twice, got {value}.")
    return axes


def _listed(value: Any) -> tuple[Any, ...]:
    several = isinstance(value, Iterable) and getattr(value, "ndim", 1) > 0
    return tuple(value) if several else (value,)


def group_size(num_groups: int, channels: int) -> int:
    if num_groups <= 0 or channels % num_groups:
        raise ValueError(
            f"num_groups must be positive and divide the {channels} channels, got {num_groups}. "
            "If the channels are not on the last axis, pass axis."
        )
    return max(channels // num_groups, 1)


def epsilon(value: Any) -> float | jax.Array:
    """A float, unless the value is traced."""
    if value is None or isinstance(value, str | complex) or np.ndim(value) != 0:
        raise TypeError(f"epsilon must be a real scalar, such as 1e-5, got {value!r}.")
    if isinstance(value, jax.core.Tracer):
        return value
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"epsilon must be finite and not negative, got {value}.")
    return float(value)


def activation(value: Any) -> tuple[Activation | None, Callable[[jax.Array], jax.Array] | None]:
    """The activation to fuse, and the one to apply afterwards."""
    for name, known in ACTIVATIONS.items():
        if value is known.value or (isinstance(value, str) and value == name):
            return known, None
    if isinstance(value, type):
        raise TypeError(
            f"activation must be a function of an array, got the class {value.__name__}. "
            "Pass an instance of it."
        )
    if value is None or callable(value):
        return None, value
    raise (ValueError if isinstance(value, str) else TypeError)(
        f"activation must be one of {[None, *ACTIVATIONS]} or a callable, such as jnp.tanh, "
        f"got {value!r}."
    )


def result_dtype(dtype: Any, x: jax.Array) -> np.dtype:
    if dtype is None:
        return x.dtype if jnp.issubdtype(x.dtype, jnp.inexact) else np.dtype(np.float32)
    if not jnp.issubdtype(dtype, jnp.inexact):
        raise TypeError(f"dtype must be a float type, got {np.dtype(dtype)}. Convert y afterwards.")
    return np.dtype(jax.dtypes.canonicalize_dtype(dtype))


def per_channel(value: jax.Array, name: str, shape: Shape, features: tuple[int, ...]) -> None:
    """A `[C]` or `[N, C]` array passes."""
    channels = tuple(shape[i] for i in features)
    if value.shape[1:] == channels and 0 in features:
        raise ValueError(
            f"{name} of shape {value.shape} has a row for each sample, so axis 0 must be the "
            f"batch, got axis=0. Pass shape {channels}, or move the channels."
        )
    if value.shape not in (channels, (1, *channels), (shape[0], *channels)):
        raise ValueError(
            f"{name} must have shape {channels}, or {(shape[0], *channels)} for each sample, "
            f"got {value.shape}. x has shape {shape}: check that axis names its channels."
        )


def mask(value: jax.Array, shape: Shape) -> None:
    missing = len(shape) - value.ndim
    if missing < 0 or any(
        size not in (1, shape[missing + i]) for i, size in enumerate(value.shape)
    ):
        raise ValueError(
            f"mask must broadcast to x's shape {shape}, got {value.shape}. "
            "Give it an axis of size 1 for the channels, such as mask[..., None]."
        )


def residual(value: jax.Array, shape: Shape) -> None:
    if value.shape != shape:
        raise ValueError(
            f"residual must have x's shape {shape}, got {value.shape}. "
            "Broadcast it first, or pass a per-channel term as bias."
        )


def addend(value: jax.Array, shape: Shape) -> None:
    if value.shape != shape:
        raise ValueError(
            f"addend must have x's shape {shape}, got {value.shape}. Broadcast it first."
        )


def peers(axis_name: Any, axis_index_groups: Iterable[Iterable[int]] | None) -> Peers | None:
    names = tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)
    if axis_name is None or not names:
        if axis_index_groups is not None:
            raise ValueError(
                f"axis_index_groups needs an axis_name, got {axis_index_groups} without one."
            )
        return None
    if not all(isinstance(name, Hashable) for name in names) or len(set(names)) != len(names):
        raise ValueError(f"axis_name must be one name or distinct names, got {axis_name!r}.")
    if any(isinstance(name, int) for name in names):
        raise TypeError(
            f"axis_name must be a name that pmap, shard_map or vmap was given, got {axis_name!r}. "
            "For the position of the channels, pass axis."
        )
    try:
        size = lax.axis_size(names)
    except NameError as error:
        raise ValueError(
            f"axis_name={axis_name!r} is not bound by an enclosing pmap, shard_map or vmap. Under "
            "plain jit, drop axis_name: the statistics of sharded inputs are already global."
        ) from error
    if axis_index_groups is None:
        return Peers(names)
    try:
        groups = tuple(tuple(map(operator.index, members)) for members in axis_index_groups)
    except TypeError:
        groups = ()
    if not all(groups) or sorted(i for members in groups for i in members) != list(range(size)):
        raise ValueError(
            f"axis_index_groups must be lists that hold each index below {size} once, such as "
            f"[[0, 1], [2, 3]] for 4 devices, got {axis_index_groups}."
        )
    return Peers(names, groups)
