"""`override`: other options for the batch norms of a model that one does not edit."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np

from jaxnorm._api import checks
from jaxnorm._fuse import overrides, swap
from jaxnorm._fuse.overrides import Override
from jaxnorm._fuse.transform import checked_callable
from jaxnorm._layers import training

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")
_SWITCHES = ("use_running_average", "update_stats")
_OPTIONS = (
    "axis_name",
    "axis_index_groups",
    *_SWITCHES,
    "momentum",
    "virtual_batch_size",
    "renorm",
)


def _check(where: Any, options: dict[str, Any]) -> None:
    if where is not None and not callable(where):
        raise TypeError(
            f'where must be a function of a path, such as lambda path: "encoder" in path, '
            f"got {where!r}."
        )
    if unknown := [name for name in options if name not in _OPTIONS]:
        raise TypeError(f"override has no option {unknown[0]}. It takes {', '.join(_OPTIONS)}.")
    if not options:
        raise TypeError(f"override needs at least one of the options {', '.join(_OPTIONS)}.")
    for name in _SWITCHES:
        if not isinstance(options.get(name, True), bool | np.bool_):
            raise TypeError(f"{name} must be True or False, got {options[name]!r}.")
    size = options.get("virtual_batch_size")
    if size is not None and checks.integer(size, "virtual_batch_size") <= 0:
        raise ValueError(f"virtual_batch_size must be positive, got {size}.")
    training.check_renorm(options.get("renorm"), has_state=True)


def run(change: Override, fn: Callable[..., _Result], /, *args: Any, **kwargs: Any) -> _Result:
    with overrides.in_force((*overrides.in_force.value, change)), swap.hooks():
        result = fn(*args, **kwargs)
    if change.has_matched:
        return result
    if change.refused:
        examples = ", ".join(map(str, list(change.refused)[:3]))
        raise ValueError(f"where must accept some batch norm's path, and refused all: {examples}.")
    raise ValueError("The model must call a linen or NNX BatchNorm layer, and it called none.")


def override(
    fn: Callable[_Parameters, _Result],
    *,
    where: Callable[[tuple[str, ...]], bool] | None = None,
    **options: Any,
) -> Callable[_Parameters, _Result]:
    """Runs `fn` with Flax's batch norm layers as jaxnorm's, with these options in place of theirs.

    `override(fn, axis_name="data")` synchronizes a model across devices, and
    `override(fn, use_running_average=True)` freezes its statistics. It serves linen and NNX,
    reaches into `jit`, and goes inside or outside `fuse`.

    Args:
      fn: any function that calls the layers.
      where: takes a layer's path, a tuple of names, and says whether to change that layer.
      **options: any of `axis_name`, `axis_index_groups`, `use_running_average`, `update_stats`,
        `momentum`, `virtual_batch_size` and `renorm`, as in `jaxnorm.linen.BatchNorm`.

    Raises:
      TypeError, ValueError: an argument is wrong. A call raises ValueError if `fn` calls no batch
        norm, or if `where` refuses them all.
    """
    checked_callable(fn)
    _check(where, options)
    if "axis_name" in options:  # the layer's groups are those of another axis
        options = {"axis_index_groups": None} | options
    change = Override(lambda _: options, where)

    # As part of a pytree, a module is an argument to `fuse`, `explain` and `compare`.
    callee = jax.tree_util.Partial(fn.__func__, fn.__self__) if inspect.ismethod(fn) else fn
    if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(callee)):
        return jax.tree_util.Partial(functools.partial(run, change), callee)

    @functools.wraps(fn, updated=())
    def overridden(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        return run(change, fn, *args, **kwargs)

    return overridden
