"""Norm layers that stand in for those of `flax.nnx`.

Each has the arguments, variables, random draws and result type of the Flax class that it extends,
so checkpoints pass both ways. `use_fast_variance` changes nothing: the variance is always stable.
Input, parameters and state are not rounded to `dtype` first, unless by a `promote_dtype` of yours.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.nnx.nn.dtypes import promote_dtype as _default_promote_dtype
from jax import lax
from jax.typing import ArrayLike

from jaxnorm._api import checks
from jaxnorm._api.functions import Activation
from jaxnorm._api.moments import Moments
from jaxnorm._core import config
from jaxnorm._core.options import Implementation
from jaxnorm._core.roles import Arrays
from jaxnorm._fuse.nnx import fuse
from jaxnorm._fuse.recalibration import for_nnx as recalibrate
from jaxnorm._layers import batch_stats, modules, training

__all__ = ["BatchNorm", "GroupNorm", "InstanceNorm", "LayerNorm", "RMSNorm", "fuse", "recalibrate"]

_Constructor = TypeVar("_Constructor", bound=Callable[..., None])


def _extends(base: type[Any]) -> Callable[[_Constructor], _Constructor]:
    """Shows a constructor's signature as that of Flax's, then its keyword-only additions."""

    def publish(constructor: Any) -> Any:
        inherited = inspect.signature(base.__init__)
        own = inspect.signature(constructor).parameters.values()
        additions = [parameter for parameter in own if parameter.kind == parameter.KEYWORD_ONLY]
        constructor.__signature__ = inherited.replace(
            parameters=[*inherited.parameters.values(), *additions]
        )
        return constructor

    return publish


def _set_options(layer: Any, activation: Activation, implementation: Implementation | None) -> None:
    config.requested(implementation)
    checks.activation(activation)
    layer.activation = activation
    layer.implementation = implementation


def _operands(
    layer: Any, x: jax.Array, axes: modules.Axes, **state: Any
) -> tuple[Arrays, np.dtype]:
    """x, the state, scale and bias, and the result's type."""
    names = [name for name in ("scale", "bias") if hasattr(layer, name)]  # RMSNorm has no bias
    parameters = (None if (p := getattr(layer, name)) is None else p[...] for name in names)
    roles, values = ("x", *state, *names), (x, *state.values(), *parameters)
    if layer.promote_dtype is _default_promote_dtype:
        operands = Arrays.of(roles, values)
        dtype = modules.result_dtype(layer.dtype, *values)
    else:
        operands = Arrays.of(roles, layer.promote_dtype(values, dtype=layer.dtype))
        dtype = modules.result_dtype(layer.dtype, *operands.without(*state).values())
    # NNX keeps its variables flat, however many feature axes there are.
    shape = modules.feature_shape(axes, x.shape)
    for role, value in operands.without("x").items():
        if value.shape != shape:
            _check_features(value.size, x, axes)
            operands |= Arrays.of([role], [value.reshape(shape)])
    return operands, dtype


def _check_features(num_features: int, x: jax.Array, axes: modules.Axes) -> None:
    found = math.prod(modules.feature_shape(axes, x.shape))
    if found != num_features:
        raise ValueError(
            f"x must have the layer's {num_features} features, got {found} on axes "
            f"{axes.features} of shape {x.shape}. Check num_features and the channel axis."
        )


def _store(layer: Any, batch: Moments) -> None:
    variables = {"mean": layer.mean, "var": layer.var}
    if layer.momentum is None:
        if not hasattr(layer, "count"):
            raise ValueError(
                "momentum=None needs a count, which only the constructor adds. Build the layer "
                "with momentum=None, or use jaxnorm.nnx.recalibrate."
            )
        variables["count"] = layer.count
    state = {name: variable[...] for name, variable in variables.items()}
    if jnp.iscomplexobj(batch.mean):
        state = batch_stats.promoted(state, np.dtype(np.complex64))
    if batch.mean.ndim != 1:
        batch = Moments(*(value.ravel() for value in batch))
    for name, value in batch_stats.updated(layer, state, batch).items():
        variables[name].set_value(lax.stop_gradient(value))


class BatchNorm(nnx.BatchNorm):
    """`flax.nnx.BatchNorm` on jaxnorm's kernels, with a fused residual and activation.

    `y = activation((x - mean) * rsqrt(var + epsilon) * scale + bias + residual)`

    It takes all of Flax's arguments. These are keyword-only additions, and one wider meaning:

    Args:
      activation, implementation: as in `jaxnorm.batch_norm`.
      track_running_stats: if False `mean` and `var` are None, evaluation also uses the batch's
        statistics, and `use_running_average` is ignored.
      unbiased_running_var: store the variance times `count / (count - 1)`, as PyTorch does.
      skip_nonfinite: leave a channel's state alone if the batch's statistics are not finite.
      momentum: None keeps the exact pooled moments of all batches seen, and their `count`. A
        count of zero starts again, whatever mean and var hold.
      virtual_batch_size: ghost batch norm. Each run of so many consecutive samples has its own
        statistics, and the state follows their average.
      renorm: batch renormalization, as `(r_max, d_max)`, which may be traced. In training the
        batch's statistics are corrected toward the running ones, within these limits.
    """

    virtual_batch_size: int | None = None
    renorm: tuple[ArrayLike, ArrayLike] | None = None

    @_extends(nnx.BatchNorm)
    def __init__(
        self,
        *args: Any,
        activation: Activation = None,
        implementation: Implementation | None = None,
        track_running_stats: bool = True,
        unbiased_running_var: bool = False,
        skip_nonfinite: bool = False,
        virtual_batch_size: int | None = None,
        renorm: tuple[ArrayLike, ArrayLike] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        _set_options(self, activation, implementation)
        self.track_running_stats = track_running_stats
        self.unbiased_running_var = unbiased_running_var
        self.skip_nonfinite = skip_nonfinite
        self.virtual_batch_size = virtual_batch_size
        training.check_renorm(renorm, track_running_stats)
        if renorm is not None:
            is_array = any(isinstance(each, jax.Array | np.ndarray) for each in renorm)
            self.renorm = nnx.data(tuple(renorm)) if is_array else tuple(renorm)  # type: ignore[assignment]
        if not track_running_stats:
            self.mean = self.var = nnx.data(None)  # type: ignore[arg-type]
        elif self.momentum is None:
            self.count = nnx.BatchStat(jnp.zeros(self.num_features, jnp.float32))

    def __call__(
        self,
        x: ArrayLike,
        use_running_average: bool | None = None,
        *,
        mask: ArrayLike | None = None,
        residual: ArrayLike | None = None,
        update_stats: bool = True,
    ) -> jax.Array:
        """Normalizes x.

        Args:
          x: of any rank and numeric type.
          use_running_average: use the stored statistics. Overrides `.train()` and `.eval()`.
          mask: broadcastable to x; true where a position counts in the statistics.
          residual: shaped like x; added before the activation.
          update_stats: if False, the batch's statistics are used without being stored. It does
            not override `use_running_average=True`.

        Raises:
          TypeError, ValueError: an argument is wrong, or "native" cannot serve the call.
        """
        x = checks.array(x, "x")
        axes = modules.batch_axes(self, x.shape)
        frozen = self._uses_stored_statistics(use_running_average, update_stats)
        mean: Any
        var: Any
        if self.track_running_stats:
            mean, var = self.mean[...], self.var[...]
        else:  # the state that Flax would have, which takes part in the result's type
            mean, var = (fill(self.num_features, np.float32) for fill in (np.zeros, np.ones))
        operands, dtype = _operands(self, x, axes, mean=mean, var=var)
        operands |= Arrays(mask=mask, residual=residual)
        if frozen:
            return modules.run(self, "apply", axes, operands, dtype)[0]
        state = {"mean": operands.mean, "var": operands.var}
        operands = operands.without("mean", "var")
        y, batch = training.batch_norm(self, axes, operands, dtype, state, synchronize=True)
        if self.track_running_stats and update_stats:
            _store(self, batch)
        return y

    def _uses_stored_statistics(self, use_running_average: bool | None, update_stats: bool) -> bool:
        if use_running_average is None:
            use_running_average = self.use_running_average
        if use_running_average is None and self.track_running_stats and update_stats:
            raise ValueError(
                "use_running_average must be True or False, got None. Pass it to the constructor "
                "or to the call, or use .train(), .eval() or nnx.view."
            )
        return self.track_running_stats and bool(use_running_average)


class GroupNorm(nnx.GroupNorm):
    """`flax.nnx.GroupNorm` on jaxnorm's kernels, with the fusions of a diffusion block.

    `y = activation(affine(normalized(x + pre_bias)) * (1 + scale) + shift + residual)`

    It takes all of Flax's arguments. These are keyword-only additions:

    Args:
      activation, implementation: as in `jaxnorm.group_norm`.
      axis: the channel axis; 1 for channels-first input.
    """

    @_extends(nnx.GroupNorm)
    def __init__(
        self,
        *args: Any,
        activation: Activation = None,
        implementation: Implementation | None = None,
        axis: int = -1,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        _set_options(self, activation, implementation)
        self.axis = axis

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
        axes = modules.group_axes(self, x.shape)
        _check_features(self.num_groups * self.group_size, x, axes)
        operands, dtype = _operands(self, x, axes)
        operands = modules.modulated(operands, modulation, axes)
        operands |= Arrays(mask=mask, residual=residual, pre_bias=pre_bias)
        return modules.run(self, "forward", axes, operands, dtype)[0]


class InstanceNorm(nnx.InstanceNorm):
    """`flax.nnx.InstanceNorm` on jaxnorm's kernels, with a fused residual and activation.

    It takes all of Flax's arguments. These are keyword-only additions:

    Args:
      activation, implementation: as in `jaxnorm.instance_norm`.
      track_running_stats: keep a `mean` and a `var` that follow the average of the samples'
        statistics, as PyTorch can. Without it the next three are ignored.
      use_running_average: normalize by those. `.train()` and `.eval()` set it.
      momentum: the weight of the old value.
      unbiased_running_var: store each sample's variance times `count / (count - 1)`.
    """

    track_running_stats: bool = False

    @_extends(nnx.InstanceNorm)
    def __init__(
        self,
        *args: Any,
        activation: Activation = None,
        implementation: Implementation | None = None,
        track_running_stats: bool = False,
        use_running_average: bool = False,
        momentum: float = 0.99,
        unbiased_running_var: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        _set_options(self, activation, implementation)
        self.track_running_stats = track_running_stats
        self.use_running_average = use_running_average
        self.momentum = momentum
        self.unbiased_running_var = unbiased_running_var
        training.check_instance_state(self)
        if track_running_stats:
            self.mean = nnx.BatchStat(jnp.zeros(self.num_features, jnp.float32))
            self.var = nnx.BatchStat(jnp.ones(self.num_features, jnp.float32))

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
        operands, dtype = _operands(self, x, axes)
        operands |= Arrays(mask=mask, residual=residual)
        if not self.track_running_stats:
            return modules.run(self, "forward", axes, operands, dtype)[0]
        if self.use_running_average if use_running_average is None else use_running_average:
            shape = modules.feature_shape(axes, x.shape)
            operands |= Arrays(mean=self.mean[...].reshape(shape), var=self.var[...].reshape(shape))
            return modules.run(self, "apply", modules.Axes(axes.features), operands, dtype)[0]
        y, batch = training.instance_norm(self, axes, operands, dtype, synchronize=True)
        _store(self, batch)
        return y

    def set_view(self, use_running_average: bool | None = None) -> None:
        """For `nnx.view`."""
        if use_running_average is not None:
            self.use_running_average = use_running_average


def _over_features(
    layer: Any, x: ArrayLike, others: Arrays, modulation: Any, centered: bool
) -> jax.Array:
    x = checks.array(x, "x")
    axes = modules.layer_axes(layer, x.shape, centered=centered)
    operands, dtype = _operands(layer, x, axes)
    operands = modules.modulated(operands, modulation, axes) | others
    return modules.run(layer, "forward", axes, operands, dtype)[0]


class LayerNorm(nnx.LayerNorm):
    """`flax.nnx.LayerNorm` on jaxnorm's kernels, with adaLN's modulation.

    `y = activation(affine(normalized(x)) * (1 + scale) + shift + residual)`

    It takes all of Flax's arguments. These are keyword-only additions:

    Args:
      activation, implementation: as in `jaxnorm.layer_norm`.
    """

    @_extends(nnx.LayerNorm)
    def __init__(
        self,
        *args: Any,
        activation: Activation = None,
        implementation: Implementation | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        _set_options(self, activation, implementation)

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


class RMSNorm(nnx.RMSNorm):
    """`flax.nnx.RMSNorm` on jaxnorm's kernels, with adaLN's modulation.

    `y = activation(affine(normalized(x)) * (1 + scale) + shift + residual)`

    It takes all of Flax's arguments. These are keyword-only additions:

    Args:
      activation, implementation: as in `jaxnorm.rms_norm`.
    """

    @_extends(nnx.RMSNorm)
    def __init__(
        self,
        *args: Any,
        activation: Activation = None,
        implementation: Implementation | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        _set_options(self, activation, implementation)

    def __call__(
        self,
        x: ArrayLike,
        mask: ArrayLike | None = None,
        *,
        residual: ArrayLike | None = None,
        modulation: Sequence[ArrayLike] | None = None,
    ) -> jax.Array:
        """Normalizes x. The arguments and errors are `GroupNorm`'s."""
        return _over_features(self, x, Arrays(mask=mask, residual=residual), modulation, False)
