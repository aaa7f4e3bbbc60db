"""The public functions of layer and RMS norm."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.typing import ArrayLike, DTypeLike

from jaxnorm._api import call, checks
from jaxnorm._api.functions import Activation, AxisName, IndexGroups
from jaxnorm._core.options import Implementation
from jaxnorm._core.roles import Arrays


def _run(centered: bool, operands: Arrays, axis: Any, **options: Any) -> Arrays:
    x = checks.array(operands.x, "x")
    features = checks.distinct_axes(axis, x.shape)
    kept = tuple(i for i in range(x.ndim) if i not in features)
    axes = call.Axes(features, kept, pooled=features, centered=centered)
    return call.run("forward", axes, operands | Arrays(x=x), **options)


def layer_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    axis: int | Sequence[int] = -1,
    epsilon: ArrayLike = 1e-5,
    mask: ArrayLike | None = None,
    residual: ArrayLike | None = None,
    activation: Activation = None,
    dtype: DTypeLike | None = None,
    axis_name: AxisName = None,
    axis_index_groups: IndexGroups = None,
    implementation: Implementation | None = None,
) -> jax.Array:
    """Normalizes x along `axis`, with statistics for each index of the other axes.

    `y = activation((x - mean) * rsqrt(var + epsilon) * scale + bias + residual)`

    The errors and the other arguments are `batch_norm`'s.

    Args:
      x: rank 1 or more.
      scale, bias: shaped like the normalized axes, in x's order; or with the batch axis in front,
        as adaLN needs.
      axis: one axis or several.
      mask: broadcastable to x; true where an element counts in its row's statistics. A row with
        none is normalized to zero.
      axis_name: names a split of the normalized axes, as in tensor parallelism.
    """
    return _run(
        True,
        Arrays(x=x, scale=scale, bias=bias, mask=mask, residual=residual),
        axis,
        epsilon=epsilon,
        activation=activation,
        dtype=dtype,
        axis_name=axis_name,
        axis_index_groups=axis_index_groups,
        implementation=implementation,
    ).y


def rms_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    axis: int | Sequence[int] = -1,
    epsilon: ArrayLike = 1e-5,
    mask: ArrayLike | None = None,
    residual: ArrayLike | None = None,
    activation: Activation = None,
    dtype: DTypeLike | None = None,
    axis_name: AxisName = None,
    axis_index_groups: IndexGroups = None,
    implementation: Implementation | None = None,
) -> jax.Array:
    """Divides x by its root mean square along `axis`.

    `y = activation(x * rsqrt(mean(x**2) + epsilon) * scale + bias + residual)`

    The shapes, the errors and the arguments are `layer_norm`'s.
    """
    return _run(
        False,
        Arrays(x=x, scale=scale, bias=bias, mask=mask, residual=residual),
        axis,
        epsilon=epsilon,
        activation=activation,
        dtype=dtype,
        axis_name=axis_name,
        axis_index_groups=axis_index_groups,
        implementation=implementation,
    ).y


def add_layer_norm(
    x: ArrayLike,
    addend: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    axis: int | Sequence[int] = -1,
    epsilon: ArrayLike = 1e-5,
    mask: ArrayLike | None = None,
    residual: ArrayLike | None = None,
    activation: Activation = None,
    dtype: DTypeLike | None = None,
    axis_name: AxisName = None,
    axis_index_groups: IndexGroups = None,
    implementation: Implementation | None = None,
) -> tuple[jax.Array, jax.Array]:
    """`layer_norm` of `x + addend`, with the add in the same pass, forward and backward.

    `addend` has x's shape. The errors and the other arguments are `layer_norm`'s.

    Returns:
      y, and the total `x + addend`, promoted and rounded as JAX would. y is the norm of that
      total, and by default has its type. Gradients flow through both.
    """
    operands = Arrays(x=x, scale=scale, bias=bias, mask=mask, residual=residual)
    results = _run(
        True,
        operands | Arrays(addend=checks.array(addend, "addend")),
        axis,
        epsilon=epsilon,
        activation=activation,
        dtype=dtype,
        axis_name=axis_name,
        axis_index_groups=axis_index_groups,
        implementation=implementation,
    )
    return results.y, results.total


def add_rms_norm(
    x: ArrayLike,
    addend: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    axis: int | Sequence[int] = -1,
    epsilon: ArrayLike = 1e-5,
    mask: ArrayLike | None = None,
    residual: ArrayLike | None = None,
    activation: Activation = None,
    dtype: DTypeLike | None = None,
    axis_name: AxisName = None,
    axis_index_groups: IndexGroups = None,
    implementation: Implementation | None = None,
) -> tuple[jax.Array, jax.Array]:
    """`rms_norm` of `x + addend`, with the add in the same pass, forward and backward.

    The shapes, the errors, the arguments and the results are `add_layer_norm`'s.
    """
    operands = Arrays(x=x, scale=scale, bias=bias, mask=mask, residual=residual)
    results = _run(
        False,
        operands | Arrays(addend=checks.array(addend, "addend")),
        axis,
        epsilon=epsilon,
        activation=activation,
        dtype=dtype,
        axis_name=axis_name,
        axis_index_groups=axis_index_groups,
        implementation=implementation,
    )
    return results.y, results.total
