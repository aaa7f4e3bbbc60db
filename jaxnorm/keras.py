"""Keras's normalization layers on jaxnorm's kernels, for Keras 3 on JAX.

Each class is a subclass of the one in `keras.layers`, with its arguments, variables and
configuration, so weights that either saves load into the other. `jaxnorm.fuse` takes in their
neighbours. What has no kernel runs Keras's own code.
"""

from typing import Any

import jax
import keras

from jaxnorm._api import call, checks
from jaxnorm._api.moments import Moments
from jaxnorm._api.running import update_running
from jaxnorm._core.options import Op
from jaxnorm._core.roles import Arrays
from jaxnorm._core.shapes import FLOAT_TYPES

if keras.config.backend() != "jax":
    raise ImportError(
        f"jaxnorm.keras needs Keras on JAX, but it runs on {keras.config.backend()}. "
        "Set KERAS_BACKEND=jax before Keras is imported."
    )

__all__ = ["BatchNormalization", "GroupNormalization", "LayerNormalization", "RMSNormalization"]

_registered = keras.saving.register_keras_serializable(package="jaxnorm")


def _tensors(**arrays: Any) -> Arrays:
    """A variable's value is that of the present stateless and autocast scopes."""
    return Arrays(**arrays).map(lambda _, array: keras.ops.convert_to_tensor(array))


def _has_kernel(layer: Any, operands: Arrays) -> bool:
    return operands.x.dtype in FLOAT_TYPES and operands.x.ndim > 0 and layer.epsilon is not None


def _run(layer: Any, op: Op, axes: call.Axes, operands: Arrays, dtype: Any) -> Arrays:
    return call.run(op, axes, operands, epsilon=layer.epsilon, dtype=dtype, layer=layer)


def _on_rows(layer: Any, operands: Arrays, dtype: Any, centered: bool) -> jax.Array | None:
    """None unless the layer's axes are in order."""
    if not _has_kernel(layer, operands):
        return None
    rank = operands.x.ndim
    features = tuple(axis % rank for axis in layer.axis)
    kept = tuple(axis for axis in range(rank) if axis not in features)
    shape = tuple(operands.x.shape[axis] for axis in features)
    # Keras's RMS norm broadcasts its scale from the last axis, whichever it normalizes.
    fits = centered or kept + features == tuple(range(rank))
    fits = fits and all(each.shape == shape for each in operands.without("x").values())
    if not features or features != tuple(sorted({*features})) or not fits:
        return None
    axes = call.Axes(features, kept, pooled=features, centered=centered)
    return _run(layer, "forward", axes, operands, dtype).y


def _batch_norm(layer: Any, inputs: Any, training: bool | None, mask: Any) -> jax.Array | None:
    """Of our class or of Keras's. None for what is left to Keras's code."""
    operands = _tensors(x=inputs, scale=layer.gamma, bias=layer.beta)
    shape = operands.x.shape
    axes = call.Axes((checks.axis(layer.axis, shape),))
    last = len(shape) - 1
    fits = mask is None or (axes.features == (last,) and len(mask.shape) == last)
    if layer.renorm or not fits or not _has_kernel(layer, operands):
        return None
    moving = _tensors(mean=layer.moving_mean, var=layer.moving_variance)
    if not (training and layer.trainable):
        return _run(layer, "apply", axes, operands | moving, layer.compute_dtype).y

    if mask is not None:
        operands |= Arrays(mask=keras.ops.cast(mask, "bool")[..., None])
    results = _run(layer, "forward", axes, operands, layer.compute_dtype)
    batch = Moments(results.count, results.mean, results.var)
    mean, var = update_running(moving.mean, moving.var, batch, momentum=layer.momentum)
    layer.moving_mean.assign(mean)
    layer.moving_variance.assign(var)
    return results.y


@_registered
class BatchNormalization(keras.layers.BatchNormalization):
    """`keras.layers.BatchNormalization`: `y = (x - mean) * rsqrt(var + epsilon) * gamma + beta`.

    In training, if the layer is trainable, each channel on `axis` takes its moments over all other
    axes, and the moving ones follow. A batch that is all masked leaves them alone. `renorm` and a
    mask with channels that are not last run Keras's own code.

    Raises:
      ValueError: a mask lacks x's shape less its last axis.
    """

    def call(self, inputs: Any, training: bool | None = None, mask: Any = None) -> jax.Array:
        y = _batch_norm(self, inputs, training, mask)
        return super().call(inputs, training=training, mask=mask) if y is None else y


@_registered
class GroupNormalization(keras.layers.GroupNormalization):
    """`keras.layers.GroupNormalization`: `y = (x - mean) * rsqrt(var + epsilon) * gamma + beta`.

    Axis 0 is the batch. Each sample has moments for each of `groups` groups of the channels on
    `axis`; `groups=-1` is instance norm.

    Raises:
      ValueError: `groups` does not divide the channels.
    """

    def call(self, inputs: Any) -> jax.Array:
        operands = _tensors(x=inputs, scale=self.gamma, bias=self.beta)
        axis = checks.axis(self.axis, operands.x.shape)
        if axis == 0 or not _has_kernel(self, operands):
            return super().call(inputs)
        axes = call.Axes((axis,), (0,), self.groups)
        return _run(self, "forward", axes, operands, self.compute_dtype).y


@_registered
class LayerNormalization(keras.layers.LayerNormalization):
    """`keras.layers.LayerNormalization`: `y = (x - mean) * rsqrt(var + epsilon) * gamma + beta`.

    The moments are over `axis`, one axis or several, and the parameters have those axes' shape.
    Axes that are not in order, and `rms_scaling`, run Keras's own code.

    Raises:
      ValueError: an axis is repeated or out of range, or x does not fit the parameters.
    """

    def call(self, inputs: Any) -> jax.Array:
        operands = _tensors(x=inputs, scale=self.gamma, bias=self.beta)
        y = None if self.rms_scaling else _on_rows(self, operands, self.compute_dtype, True)
        return super().call(inputs) if y is None else y


@_registered
class RMSNormalization(keras.layers.RMSNormalization):
    """`keras.layers.RMSNormalization`: `y = x * rsqrt(mean(x**2) + epsilon) * scale`.

    The mean is over `axis`, one axis or several, and the scale has those axes' shape. Axes that
    are not the last run Keras's own code.

    Raises:
      ValueError: x does not fit the scale.
    """

    def call(self, x: Any) -> jax.Array:
        y = _on_rows(self, _tensors(x=x, scale=self.scale), None, False)
        return super().call(x) if y is None else y
