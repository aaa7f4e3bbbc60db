"""Norm layers that stand in for those of `flax.linen`.

Each has the fields, variables, random draws and result type of the Flax class that it extends,
so checkpoints pass both ways. `use_fast_variance` changes nothing: the variance is always stable.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen
from jax.typing import ArrayLike

from jaxnorm._api import checks
from jaxnorm._api.functions import Activation
from jaxnorm._api.moments import Moments
from jaxnorm._core.options import Implementation
from jaxnorm._core.roles import Arrays
from jaxnorm._core.shapes import Shape, statistics_dtype
from jaxnorm._fuse.recalibration import for_linen as recalibrate
from jaxnorm._layers import batch_stats, modules, training

__all__ = ["BatchNorm", "GroupNorm", "InstanceNorm", "LayerNorm", "RMSNorm", "recalibrate"]


def _keyword(default: Any) -> Any:
    return dataclasses.field(default=default, kw_only=True)


def _with_parameters(layer: Any, x: jax.Array, axes: modules.Axes) -> tuple[Arrays, np.dtype]:
    """x, scale and bias, and the result's type. Declares scale first, as Flax does."""
    shape = list(modules.feature_shape(axes, x.shape))
    operands = Arrays(x=x)
    if layer.use_scale:
        operands |= Arrays(scale=layer.param("scale", layer.scale_init, shape, layer.param_dtype))
    if getattr(layer, "use_bias", False):  # RMSNorm has no such field
        operands |= Arrays(bias=layer.param("bias", layer.bias_init, shape, layer.param_dtype))
    return operands, modules.result_dtype(layer.dtype, *operands.values())


def _declare_state(layer: Any, shape: Shape, counted: bool = False) -> dict[str, linen.Variable]:
    dtype = jnp.float32 if layer.force_float32_reductions else layer.param_dtype
    variables = {
        "mean": layer.variable("batch_stats", "mean", jnp.zeros, shape, dtype),
        "var": layer.variable("batch_stats", "var", jnp.ones, shape, dtype),
    }
    if counted:
        variables["count"] = layer.variable("batch_stats", "count", jnp.zeros, shape, "float32")
    return variables


def _store(layer: Any, variables: dict[str, linen.Variable], batch: Moments, x: jax.Array) -> None:
    # Flax's state is promoted with the type in which Flax would have taken the statistics.
    dtype = modules.result_dtype(layer.dtype, x)
    if layer.force_float32_reductions:
        dtype = statistics_dtype(dtype)
    state = batch_stats.promoted({name: each.value for name, each in variables.items()}, dtype)
    for name, value in batch_stats.updated(layer, state, batch).items():
        variables[name].value = value


class BatchNorm(linen.BatchNorm):
    """`flax.linen.BatchNorm` on jaxnorm's kernels, with a fused residual and activation.

    `y = activation((x - mean) * rsqrt(var + epsilon) * scale + bias + residual)`

    It has all of Flax's fields. These are keyword-only additions, and one wider meaning:

    Attributes:
      activation, implementation: as in `jaxnorm.batch_norm`.
      track_running_stats: if False there are no `batch_stats`, evaluation also uses the batch's
        statistics, and `use_running_average` is ignored.
      unbiased_running_var: store the variance times `count / (count - 1)`, as PyTorch does.
      skip_nonfinite: leave a channel's state alone if the batch's statistics are not finite.
      momentum: None keeps the exact pooled moments of all batches seen, and their `count`. A
        count that is zero or missing starts again, whatever mean and var hold.
      virtual_batch_size: ghost batch norm. Each run of so many consecutive samples has its own
        statistics, and the state follows their average.
      renorm: batch renormalization, as `(r_max, d_max)`, which may be traced. In training the
        batch's statistics are corrected toward the running ones, within these limits.
    """

    momentum: float | None = 0.99  # type: ignore[assignment]
    activation: Activation = _keyword(None)
    implementation: Implementation | None = _keyword(None)
    track_running_stats: bool = _keyword(True)
    unbiased_running_var: bool = _keyword(False)
    skip_nonfinite: bool = _keyword(False)
    virtual_batch_size: int | None = _keyword(None)
    renorm: tuple[ArrayLike, ArrayLike] | None = _keyword(None)

    @linen.compact
    def __call__(
        self,
        x: ArrayLike,
        use_running_average: bool | None = None,
        *,
        mask: ArrayLike | None = None,
        residual: ArrayLike | None = None,
        update_stats: bool = True,
    ) -> jax.Array:
        """Normalizes x. During `init` it neither updates nor synchronizes the statistics.

        Args:
          x: of any rank and numeric type.
          use_running_average: use the stored statistics. Give it here or as a field.
          mask: broadcastable to x; true where a position counts in the statistics.
          residual: shaped like x; added before the activation.
          update_stats: if False, the batch's statistics are used without being stored, so
            `batch_stats` need not be mutable. It does not override `use_running_average=True`.

        Raises:
          TypeError, ValueError: an argument is wrong, or "native" cannot serve the call.
        """
        x = checks.array(x, "x")
        axes = modules.batch_axes(self, x.shape)
        frozen = self._uses_stored_statistics(use_running_average, update_stats)
        initializing = self.is_initializing()
        updating = self.track_running_stats and update_stats and not (frozen or initializing)
        variables = {}
        if self.track_running_stats and (
            frozen or initializing or updating or self.renorm is not None
        ):
            counted = self.momentum is None and (initializing or updating)
            variables = _declare_state(self, modules.feature_shape(axes, x.shape), counted)
        state = {name: variable.value for name, variable in variables.items()}

        operands, dtype = _with_parameters(self, x, axes)
        operands |= Arrays(mask=mask, residual=residual)
        if frozen:
            operands |= Arrays(mean=state["mean"], var=state["var"])
            return modules.run(self, "apply", axes, operands, dtype)[0]
        y, batch = training.batch_norm(self, axes, operands, dtype, state, not initializing)
        if updating:
            _store(self, variables, batch, x)
        return y

    @linen.nowrap
    def _uses_stored_statistics(self, use_running_average: bool | None, update_stats: bool) -> bool:
        unstated = use_running_average is None and self.use_running_average is None
        if not self.track_running_stats or (unstated and not update_stats):
            return False
        return linen.merge_param(
            "use_running_average", self.use_running_average, use_running_average
        )


class GroupNorm(linen.GroupNorm):
    """`flax.linen.GroupNorm` on jaxnorm's kernels, with the fusions of a diffusion block.

    `y = activation(affine(normalized(x + pre_bias)) * (1 + scale) + shift + residual)`

    It has all of Flax's fields. These are keyword-only additions:

    Attributes:
      activation, implementation: as in `jaxnorm.group_norm`.
      axis: the channel axis; 1 for channels-first input.
    """

    activation: Activation = _keyword(None)
    implementation: Implementation | None = _keyword(None)
    axis: int = _keyword(-1)

    @linen.compact
    def __call__(
        self,
        x: ArrayLike,
        *,
        mask: ArrayLike | None = None,
        residual: ArrayLike | None = None,
        pre_bias: ArrayLike | None = None,
        modulation: Sequence[ArrayLike] | None = None,
    ) -> jax.Array:
        """Normalizes x.

        Args:
          x: of any rank and numeric type.
          mask: broadcastable to x; true where a position counts in the statistics.
          residual: shaped like x; added before the activation.
          pre_bias: `[N, C]`; added to x before the statistics.
          modulation: `(scale, shift)`, each `[N, C]`.

        Raises:
          TypeError, ValueError: an argument is wrong, or "native" cannot serve the call.
        """
        x = checks.array(x, "x")
        axes = modules.group_axes(self, x.shape, self.group_size)
        operands, dtype = _with_parameters(self, x, axes)
        operands = modules.modulated(operands, modulation, axes)
        operands |= Arrays(mask=mask, residual=residual, pre_bias=pre_bias)
        return modules.run(self, "forward", axes, operands, dtype)[0]


class InstanceNorm(linen.InstanceNorm):
    """`flax.linen.InstanceNorm` on jaxnorm's kernels, with a fused residual and activation.

    It has all of Flax's fields. These are keyword-only additions:

    Attributes:
      activation, implementation: as in `jaxnorm.instance_norm`.
      track_running_stats: keep `batch_stats` that follow the average of the samples' statistics,
        as PyTorch can. Without it the next three are ignored.
      use_running_average: normalize by those, as in evaluation. Give it here or in the call.
      momentum: the weight of the old value.
      unbiased_running_var: store each sample's variance times `count / (count - 1)`.
    """

    activation: Activation = _keyword(None)
    implementation: Implementation | None = _keyword(None)
    track_running_stats: bool = _keyword(False)
    use_running_average: bool | None = _keyword(None)
    momentum: float = _keyword(0.99)
    unbiased_running_var: bool = _keyword(False)

    @linen.compact
    def __call__(
        self,
        x: ArrayLike,
        *,
        mask: ArrayLike | None = None,
        residual: ArrayLike | None = None,
        use_running_average: bool | None = None,
    ) -> jax.Array:
        """Normalizes x, whose axis 0 is the batch. The arguments and errors are `BatchNorm`'s."""
        x = checks.array(x, "x")
        axes = modules.instance_axes(self, x.shape)
        operands, dtype = _with_parameters(self, x, axes)
        operands |= Arrays(mask=mask, residual=residual)
        if not self.track_running_stats:
            return modules.run(self, "forward", axes, operands, dtype)[0]
        training.check_instance_state(self)
        variables = _declare_state(self, modules.feature_shape(axes, x.shape))
        if linen.merge_param("use_running_average", self.use_running_average, use_running_average):
            operands |= Arrays(mean=variables["mean"].value, var=variables["var"].value)
            return modules.run(self, "apply", modules.Axes(axes.features), operands, dtype)[0]
        y, batch = training.instance_norm(self, axes, operands, dtype, not self.is_initializing())
        if not self.is_initializing():
            _store(self, variables, batch, x)
        return y


def _over_features(
    layer: Any, x: ArrayLike, others: Arrays, modulation: Any, centered: bool
) -> jax.Array:
    x = checks.array(x, "x")
    axes = modules.layer_axes(layer, x.shape, centered=centered)
    operands, dtype = _with_parameters(layer, x, axes)
    operands = modules.modulated(operands, modulation, axes) | others
    return modules.run(layer, "forward", axes, operands, dtype)[0]


class LayerNorm(linen.LayerNorm):
    """`flax.linen.LayerNorm` on jaxnorm's kernels, with adaLN's modulation.

    `y = activation(affine(normalized(x)) * (1 + scale) + shift + residual)`

    It has all of Flax's fields. These are keyword-only additions:

    Attributes:
      activation, implementation: as in `jaxnorm.layer_norm`.
    """

    activation: Activation = _keyword(None)
    implementation: Implementation | None = _keyword(None)

    @linen.compact
    def __call__(
        self,
        x: ArrayLike,
        *,
        mask: ArrayLike | None = None,
        residual: ArrayLike | None = None,
        modulation: Sequence[ArrayLike] | None = None,
    ) -> jax.Array:
        """Normalizes x. The arguments and errors are `GroupNorm`'s."""
        return _over_features(self, x, Arrays(mask=mask, residual=residual), modulation, True)


class RMSNorm(linen.RMSNorm):
    """`flax.linen.RMSNorm` on jaxnorm's kernels, with adaLN's modulation.

    `y = activation(affine(normalized(x)) * (1 + scale) + shift + residual)`

    It has all of Flax's fields. These are keyword-only additions:

    Attributes:
      activation, implementation: as in `jaxnorm.rms_norm`.
    """

    activation: Activation = _keyword(None)
    implementation: Implementation | None = _keyword(None)

    @linen.compact
    def __call__(
        self,
        x: ArrayLike,
        *,
        mask: ArrayLike | None = None,
        residual: ArrayLike | None = None,
        modulation: Sequence[ArrayLike] | None = None,
    ) -> jax.Array:
        """Normalizes x. The arguments and errors are `GroupNorm`'s."""
        return _over_features(self, x, Arrays(mask=mask, residual=residual), modulation, False)
