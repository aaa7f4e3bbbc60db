"""`recalibrate`: running statistics that are the exact moments of some data."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxnorm._api import paths
from jaxnorm._core.shapes import statistics_dtype
from jaxnorm._fuse import override
from jaxnorm._fuse.overrides import Override

_NAMES = ("count", "mean", "var")


def _pooling(layer: Any) -> dict[str, Any]:
    """The options with which a layer pools all that it sees, and never reads its old statistics."""
    options = {"use_running_average": False, "update_stats": True, "momentum": None, "renorm": None}
    options |= {"virtual_batch_size": None}
    try:
        if layer.axis_name is not None:
            lax.axis_size(layer.axis_name)
    except NameError:  # a model that was trained on several devices gets whole batches here
        return options | {"axis_name": None}
    return options


def _over(batches: Iterable[Any], step: Callable[[Any], None]) -> None:
    if not isinstance(batches, Iterable) or hasattr(batches, "shape") or isinstance(batches, dict):
        raise TypeError(
            f"batches must be an iterable of batches, got {type(batches).__name__}. "
            "For a single batch, pass [batch]."
        )
    change, is_empty = Override(_pooling), True
    for batch in batches:
        override.run(change, step, batch)
        is_empty = False
    if is_empty:
        raise ValueError("batches must hold at least one batch, and held none.")


def _wide(array: Any) -> jax.Array:
    return jnp.asarray(array, statistics_dtype(array.dtype))


def for_linen(model: Any, variables: Any, batches: Iterable[Any], *args: Any, **kwargs: Any) -> Any:
    """Gives each batch norm the mean and variance of all that it sees in these batches.

    It calls `model.apply(variables, batch, *args, **kwargs)` under `jit`. Every batch norm takes
    its batch's statistics meanwhile, whatever the model's mode. The old statistics play no part.

    Returns:
      the variables, with the same structure and types. Only the batch norms' statistics differ.

    Raises:
      TypeError, ValueError: an argument is wrong, there is no batch, or no batch norm is called.
    """
    from flax import linen
    from flax.traverse_util import flatten_dict, unflatten_dict

    if not isinstance(model, linen.Module):
        raise TypeError(
            f"model must be a linen module, got {type(model).__name__}. "
            "For an NNX model, use jaxnorm.nnx.recalibrate."
        )
    if "batch_stats" not in variables:
        raise ValueError(f"variables must hold the batch_stats, got only {list(variables)}.")
    kwargs["mutable"] = "batch_stats"
    old = flatten_dict(variables["batch_stats"])
    # No layer may add a variable inside `cond` or `scan`, so all that could need a count get one.
    widened = {path: _wide(array) for path, array in old.items() if path[-1] in ("mean", "var")}
    counts = {(*path[:-1], "count"): jnp.zeros_like(array) for path, array in widened.items()}
    seen: dict[Any, jax.Array] = {}  # the batch norms' statistics so far

    def apply(variables: Any, state: Any, batch: Any) -> Any:
        given = {**variables, "batch_stats": unflatten_dict(state)}
        return flatten_dict(model.apply(given, batch, *args, **kwargs)[1]["batch_stats"])

    def start(batch: Any) -> dict[Any, jax.Array]:
        """Other layers may have variables of the same names, so the batch norms must show up."""
        layers = set()

        def noting(layer: Any) -> dict[str, Any]:
            layers.add(paths.of(layer))
            return _pooling(layer)

        state = counts | old | widened
        override.run(Override(noting), jax.eval_shape, apply, variables, state, batch)
        return {p: a for p, a in (widened | counts).items() if p[:-1] in layers}

    @jax.jit
    def observe(variables: Any, old: Any, seen: Any, batch: Any) -> Any:
        new = apply(variables, old | seen, batch)
        return {path: new[path] for path in seen}

    _over(batches, lambda batch: seen.update(observe(variables, old, seen or start(batch), batch)))

    def replaced(path: tuple[Any, ...], leaf: Any) -> Any:
        collection, *names = (getattr(entry, "key", None) for entry in path)
        new = seen.get(tuple(names)) if collection == "batch_stats" else None
        if new is None:
            return leaf
        return jnp.where(seen[*names[:-1], "count"] > 0, new.astype(leaf.dtype), leaf)

    return jax.tree.map_with_path(replaced, variables)


def for_nnx(model: Any, batches: Iterable[Any], *args: Any, **kwargs: Any) -> None:
    """Gives each batch norm the mean and variance of all that it sees in these batches, in place.

    It calls `model(batch, *args, **kwargs)` under `jit`. Every batch norm takes its batch's
    statistics meanwhile, whatever the model's mode. The old statistics play no part, and nothing
    else in the model changes.

    Raises:
      TypeError, ValueError: an argument is wrong, there is no batch, or no batch norm is called.
    """
    from flax import nnx

    if not isinstance(model, nnx.Module):
        raise TypeError(
            f"model must be an NNX module, got {type(model).__name__}. "
            "For a linen model, use jaxnorm.linen.recalibrate."
        )

    def norms(root: Any) -> list[Any]:
        nodes = (node for _, node in nnx.iter_graph(root))
        return [node for node in nodes if isinstance(node, nnx.BatchNorm) and node.mean is not None]

    copy = nnx.clone(model)
    for norm in norms(copy):
        mean, var = _wide(norm.mean[...]), _wide(norm.var[...])
        norm.mean, norm.var = nnx.BatchStat(mean), nnx.BatchStat(var)
        norm.count = nnx.BatchStat(jnp.zeros_like(var))

    @nnx.jit
    def observe(model: Any, batch: Any) -> None:
        model(batch, *args, **kwargs)

    _over(batches, functools.partial(observe, copy))
    for norm, seen in zip(norms(model), norms(copy), strict=True):
        for name in filter(functools.partial(hasattr, norm), _NAMES):
            old, new = getattr(norm, name), getattr(seen, name)[...]
            old[...] = jnp.where(seen.count[...] > 0, new.astype(old[...].dtype), old[...])
