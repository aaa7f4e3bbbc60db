"""How a module of either flavour takes a batch into its state."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxnorm._api.moments import Moments, merge_moments
from jaxnorm._api.running import update_running
from jaxnorm._plain.collectives import stack
from jaxnorm._plain.statistics import divisor

State = dict[str, jax.Array]  # a layer's batch_stats


def updated(layer: Any, state: State, batch: Moments) -> State:
    """The next mean and var, and with `momentum=None` the next count. Each keeps its type."""
    unbiased = bool(layer.unbiased_running_var)
    skip_nonfinite = bool(getattr(layer, "skip_nonfinite", False))  # InstanceNorm has none
    if layer.momentum is None:
        return _pooled(Moments(**state), batch, unbiased, skip_nonfinite)._asdict()

    def update(momentum: Any, mean: Any, var: Any, *moments: Any) -> tuple[jax.Array, jax.Array]:
        return update_running(
            mean,
            var,
            Moments(*moments),
            momentum=momentum,
            unbiased=unbiased,
            skip_nonfinite=skip_nonfinite,
        )

    # Flax's arithmetic broadcasts, so it takes a momentum for each channel.
    each = jnp.vectorize(update) if np.ndim(layer.momentum) else update
    mean, var = each(layer.momentum, state["mean"], state["var"], *batch)
    return {"mean": mean, "var": var}


@functools.partial(jax.jit, static_argnums=(2, 3))
def _pooled(stored: Moments, batch: Moments, unbiased: bool, skip_nonfinite: bool) -> Moments:
    """The moments of everything that `stored` stands for, and of the batch."""
    usable = batch.count > 0
    if skip_nonfinite:
        usable &= jnp.isfinite(batch.mean) & jnp.isfinite(batch.var)
    with jax.numpy_dtype_promotion("standard"):
        seen = Moments(
            *(a.astype(jnp.result_type(a, b)) for a, b in zip(stored, batch, strict=True))
        )
        if unbiased:  # the stored variance has had the correction, which must apply only once
            biased = seen.var - seen.var / divisor(seen.count)
            seen = seen._replace(var=jnp.where(seen.count > 1, biased, 0))
        batch = Moments(*(jnp.where(usable, value, 0) for value in batch))
        count, mean, var = merge_moments(Moments(*map(stack, zip(seen, batch, strict=True))))
        if unbiased:
            var = jnp.where(count > 1, var + var / divisor(count - 1), stored.var)
        pairs = zip((count, mean, var), stored, strict=True)
        return Moments(*(jnp.where(usable, new, old).astype(old.dtype) for new, old in pairs))


def promoted(state: State, dtype: np.dtype) -> State:
    """The state, in types that also hold the statistics of data of this type."""
    needed = {"mean": dtype, "var": jnp.finfo(dtype).dtype}
    with jax.numpy_dtype_promotion("standard"):
        return state | {
            name: jnp.asarray(state[name], jnp.promote_types(state[name].dtype, least))
            for name, least in needed.items()
            if state[name].dtype != least
        }
