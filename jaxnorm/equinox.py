"""Equinox's norm layers on jaxnorm's kernels.

Each class is a subclass of the one in `equinox.nn`, with its arguments, fields and state, so files
that either saves load into the other. `jaxnorm.fuse` takes in their neighbours. Integer and complex
arrays run Equinox's own code.
"""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from jaxnorm._api import call
from jaxnorm._core.roles import Arrays
from jaxnorm._core.shapes import FLOAT_TYPES
from jaxnorm._layers.modules import result_dtype

__all__ = ["BatchNorm", "GroupNorm", "LayerNorm", "RMSNorm"]

# A layer gets one sample, channels first. `vmap` makes one call of the batch.
_CHANNELS = call.Axes((0,))
_NO_STATE: Any = object()


def _has_kernel(layer: Any, x: jax.Array) -> bool:
    arrays = jax.tree.leaves((x, layer.weight, layer.bias))
    return x.ndim > 0 and all(array.dtype in FLOAT_TYPES for array in arrays)


def _operands(layer: Any, x: jax.Array) -> Arrays:
    return Arrays(x=x, scale=layer.weight, bias=layer.bias)


def _blend(momentum: float, old: tuple[jax.Array, ...], batch: Arrays) -> tuple[jax.Array, ...]:
    return tuple(
        momentum * before.astype(new.dtype) + (1 - momentum) * new
        for before, new in zip(old, (batch.mean, batch.var), strict=True)
    )


def _stored(state: eqx.nn.State, index: Any, values: tuple[jax.Array, ...]) -> eqx.nn.State:
    dtype = state.get(index)[0].dtype
    return state.set(index, tuple(value.astype(dtype) for value in values))


class BatchNorm(eqx.nn.BatchNorm):
    """`equinox.nn.BatchNorm`: `y = (x - mean) * rsqrt(var + eps) * weight + bias`.

    `x` is one sample, `[input_size, ...]`, under a `vmap`, `pmap` or `shard_map` that binds
    `axis_name`. In training, mode "batch" normalizes by the batch's moments, and mode "ema" by
    their moving average.

    Raises:
      ValueError: `x` has other channels, or `axis_name` is not bound in training.
    """

    def __call__(
        self, x: Any, state: eqx.nn.State, *, key: Any = None, inference: bool | None = None
    ) -> tuple[jax.Array, eqx.nn.State]:
        if not _has_kernel(self, x):
            return super().__call__(x, state, key=key, inference=inference)
        if self.inference if inference is None else inference:
            return self._given(x, *self._evaluated(state)), state
        return (self._ema if self.mode == "ema" else self._batch)(x, state)

    def _given(self, x: jax.Array, mean: Any, var: Any, **options: Any) -> jax.Array:
        options.setdefault("dtype", result_dtype(None, x, mean, self.weight))
        operands = _operands(self, x) | Arrays(mean=mean, var=var)
        return call.run("apply", _CHANNELS, operands, epsilon=self.eps, **options).y

    def _evaluated(self, state: Any) -> tuple[jax.Array, jax.Array]:
        if self.mode == "ema":
            return state.get(self.ema_state_index)
        steps, (mean, var) = state.get(self.batch_counter), state.get(self.batch_state_index)
        weight = jnp.where(steps == 0, 1, 1 - self.momentum**steps)
        return mean / weight, var / weight

    def _batch(self, x: jax.Array, state: Any) -> tuple[jax.Array, eqx.nn.State]:
        results = call.run(
            "forward",
            _CHANNELS,
            _operands(self, x),
            epsilon=self.eps,
            dtype=result_dtype(None, x, self.weight),
            axis_name=self.axis_name,
        )
        averages = _blend(self.momentum, state.get(self.batch_state_index), results)
        state = state.set(self.batch_counter, state.get(self.batch_counter) + 1)
        return results.y, _stored(state, self.batch_state_index, averages)

    def _ema(self, x: jax.Array, state: Any) -> tuple[jax.Array, eqx.nn.State]:
        batch = call.run("moments", _CHANNELS, Arrays(x=x), axis_name=self.axis_name)
        old, is_first = state.get(self.ema_state_index), state.get(self.ema_first_time_index)
        mean, var = _blend(self.momentum, old, batch)
        mean, var = jnp.where(is_first, batch.mean, mean), jnp.where(is_first, batch.var, var)
        dtype = result_dtype(None, x, old[0], self.weight)
        y = self._given(x, mean, var, dtype=dtype)
        state = state.set(self.ema_first_time_index, jnp.zeros_like(is_first))
        return y, _stored(state, self.ema_state_index, (mean, var))


def _stateless(layer: Any, stock: Any, axes: call.Axes | None, x: jax.Array, state: Any) -> Any:
    if axes and _has_kernel(layer, x):
        y = call.run("forward", axes, _operands(layer, x), epsilon=layer.eps).y
    else:
        y = stock(x)
    return y if state is _NO_STATE else (y, state)


def _whole(layer: Any, x: jax.Array, centered: bool) -> call.Axes | None:
    """None for another shape than the layer's, on which Equinox raises."""
    every = tuple(range(x.ndim))
    return call.Axes(every, pooled=every, centered=centered) if x.shape == layer.shape else None


class GroupNorm(eqx.nn.GroupNorm):
    """`equinox.nn.GroupNorm`: `y = (x - mean) * rsqrt(var + eps) * weight + bias`.

    `x` is one sample, `[channels, ...]`, and each group of channels has moments of its own. With a
    `state`, the call returns that too.

    Raises:
      ValueError: `x` has other channels, or `groups` does not divide them.
    """

    def __call__(self, x: Any, state: Any = _NO_STATE, *, key: Any = None) -> Any:
        axes = _CHANNELS._replace(num_groups=self.groups)
        return _stateless(self, super().__call__, axes, x, state)


class LayerNorm(eqx.nn.LayerNorm):
    """`equinox.nn.LayerNorm`: `y = (x - mean) * rsqrt(var + eps) * weight + bias`, over all of x.

    With a `state`, the call returns that too.

    Raises:
      ValueError: `x` does not have the layer's `shape`.
    """

    def __call__(self, x: Any, state: Any = _NO_STATE, *, key: Any = None) -> Any:
        return _stateless(self, super().__call__, _whole(self, x, True), x, state)


class RMSNorm(eqx.nn.RMSNorm):
    """`equinox.nn.RMSNorm`: `y = x * rsqrt(mean(x**2) + eps) * weight + bias`, over all of x.

    With a `state`, the call returns that too.

    Raises:
      ValueError: `x` does not have the layer's `shape`.
    """

    def __call__(self, x: Any, state: Any = _NO_STATE, *, key: Any = None) -> Any:
        return _stateless(self, super().__call__, _whole(self, x, False), x, state)
