"""The public functions of batch, group and instance norm."""

from collections.abc import Callable, Hashable, Sequence

import jax
from jax.typing import ArrayLike, DTypeLike

from jaxnorm._api import call, checks, ghost
from jaxnorm._api.moments import Moments
from jaxnorm._core.options import Implementation
from jaxnorm._core.roles import Arrays

Activation = str | Callable[[jax.Array], jax.Array] | None
AxisName = Hashable | tuple[Hashable, ...] | None
IndexGroups = Sequence[Sequence[int]] | None


def _input(
    x: ArrayLike, axis: int, *, per_sample: bool = False, num_groups: int | None = None
) -> tuple[jax.Array, call.Axes]:
    x = checks.array(x, "x")
    if x.ndim < 2:
        raise ValueError(
            f"x must have rank 2 or more, got shape {x.shape}. For one sample, as "
            "under vmap, pass x[None]. For one channel, pass x[:, None]."
        )
    channel_axis = checks.axis(axis, x.shape)
    if per_sample and channel_axis == 0:
        raise ValueError(
            f"axis 0 is the batch in group and instance norm, so it cannot hold the channels, "
            f"got axis={axis}. For a single sample, pass x[None] and axis=1."
        )
    return x, call.Axes((channel_axis,), (0,) if per_sample else (), num_groups)


def batch_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    axis: int = -1,
    epsilon: ArrayLike = 1e-5,
    mask: ArrayLike | None = None,
    residual: ArrayLike | None = None,
    activation: Activation = None,
    dtype: DTypeLike | None = None,
    axis_name: AxisName = None,
    axis_index_groups: IndexGroups = None,
    implementation: Implementation | None = None,
    virtual_batch_size: int | None = None,
) -> tuple[jax.Array, Moments]:
    """Normalizes each channel by its moments over all other axes.

    `y = activation((x - mean) * rsqrt(var + epsilon) * scale + bias + residual)`, computed in
    float32 (float64 for float64 input) and rounded once.

    Args:
      x: rank 2 or more.
      scale, bias: `[C]`, or `[N, C]` with a row for each sample, of any float type.
      axis: the channel axis.
      epsilon: not negative. A traced one takes the "xla" path.
      mask: broadcastable to x; true where a position counts in the statistics. Masked positions
        are still normalized. One whose output gradient is zero adds to no gradient, even if NaN.
      residual: shaped like x; added before the activation.
      activation: "relu", "leaky_relu", "relu6", "silu", "gelu" (the tanh form), "gelu_exact",
        "elu", "hard_swish" or "mish". A function that computes one of them, or leaky ReLU with
        another slope, is fused too. Any other callable is applied after the call.
      dtype: of y; by default that of x, or float32 for integers.
      axis_name: one name or a tuple, bound by `pmap`, `shard_map` or `vmap`, along which the
        statistics are merged by count. Sharded inputs under plain `jit` need none.
      axis_index_groups: lists of indices along `axis_name` that merge among themselves.
      implementation: "native" for the kernels or an error, "xla" for plain JAX, or None for
        `default_implementation`, else `JAXNORM_IMPLEMENTATION`, else the best path at hand.
      virtual_batch_size: ghost batch norm. Each run of so many consecutive samples has its own
        statistics, and the moments that are returned are their averages.

    Returns:
      y, and the batch's `Moments` for `update_running`. Gradients flow through both.

    Raises:
      TypeError, ValueError: an argument is wrong, or "native" cannot serve the call.
    """
    x, axes = _input(x, axis)
    axes = call.in_runs(axes, virtual_batch_size, x.shape, axis_name, axis_index_groups)
    results = call.run(
        "forward",
        axes,
        Arrays(x=x, scale=scale, bias=bias, mask=mask, residual=residual),
        epsilon=epsilon,
        activation=activation,
        dtype=dtype,
        axis_name=axis_name,
        axis_index_groups=axis_index_groups,
        implementation=implementation,
    )
    batch = Moments(results.count, results.mean, results.var)
    return results.y, ghost.average(axes.runs, batch) if axes.runs else batch


def group_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    num_groups: int,
    pre_bias: ArrayLike | None = None,
    axis: int = -1,
    epsilon: ArrayLike = 1e-5,
    mask: ArrayLike | None = None,
    residual: ArrayLike | None = None,
    activation: Activation = None,
    dtype: DTypeLike | None = None,
    axis_name: AxisName = None,
    axis_index_groups: IndexGroups = None,
    implementation: Implementation | None = None,
) -> jax.Array:
    """Normalizes each group of consecutive channels in each sample; axis 0 is the batch.

    The formula, the errors and the other arguments are `batch_norm`'s. Here `axis_name` names a
    split of the spatial axes.

    Args:
      num_groups: divides the number of channels.
      pre_bias: `[C]` or `[N, C]`, added to x before the statistics at no extra pass.
    """
    x, axes = _input(x, axis, per_sample=True, num_groups=checks.integer(num_groups, "num_groups"))
    operands = Arrays(x=x, scale=scale, bias=bias, mask=mask, residual=residual)
    return call.run(
        "forward",
        axes,
        operands | Arrays(pre_bias=pre_bias),
        epsilon=epsilon,
        activation=activation,
        dtype=dtype,
        axis_name=axis_name,
        axis_index_groups=axis_index_groups,
        implementation=implementation,
    ).y


def instance_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    axis: int = -1,
    epsilon: ArrayLike = 1e-5,
    mask: ArrayLike | None = None,
    residual: ArrayLike | None = None,
    activation: Activation = None,
    dtype: DTypeLike | None = None,
    axis_name: AxisName = None,
    axis_index_groups: IndexGroups = None,
    implementation: Implementation | None = None,
) -> jax.Array:
    """Normalizes each channel of each sample; axis 0 is the batch.

    The formula, the errors and the arguments are `batch_norm`'s. Here `axis_name` names a split
    of the spatial axes.
    """
    x, axes = _input(x, axis, per_sample=True)
    return call.run(
        "forward",
        axes,
        Arrays(x=x, scale=scale, bias=bias, mask=mask, residual=residual),
        epsilon=epsilon,
        activation=activation,
        dtype=dtype,
        axis_name=axis_name,
        axis_index_groups=axis_index_groups,
        implementation=implementation,
    ).y


def moments(
    x: ArrayLike,
    *,
    axis: int = -1,
    mask: ArrayLike | None = None,
    axis_name: AxisName = None,
    axis_index_groups: IndexGroups = None,
    implementation: Implementation | None = None,
) -> Moments:
    """Each channel's count, mean and biased variance over all other axes, as `[C]` arrays.

    They are float32, or float64 if x is, and all zero for a channel with nothing in it. The
    errors and the arguments are `batch_norm`'s.
    """
    x, axes = _input(x, axis)
    results = call.run(
        "moments",
        axes,
        Arrays(x=x, mask=mask),
        axis_name=axis_name,
        axis_index_groups=axis_index_groups,
        implementation=implementation,
    )
    return Moments(results.count, results.mean, results.var)


def normalize(
    x: ArrayLike,
    mean: ArrayLike,
    var: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    axis: int = -1,
    epsilon: ArrayLike = 1e-5,
    mask: ArrayLike | None = None,
    residual: ArrayLike | None = None,
    activation: Activation = None,
    dtype: DTypeLike | None = None,
    implementation: Implementation | None = None,
) -> jax.Array:
    """`batch_norm`'s formula with a given `mean` and `var`, each `[C]` or `[N, C]`.

    Plain JAX unless "native" is asked for, so that XLA fuses it into its neighbours. The mask only
    keeps unused NaN padding out of the gradients. The errors and the other arguments are
    `batch_norm`'s.
    """
    x, axes = _input(x, axis)
    operands = Arrays(x=x, scale=scale, bias=bias, mask=mask, residual=residual)
    return call.run(
        "apply",
        axes,
        operands | Arrays(mean=checks.array(mean, "mean"), var=checks.array(var, "var")),
        epsilon=epsilon,
        activation=activation,
        dtype=dtype,
        implementation=implementation,
    ).y
