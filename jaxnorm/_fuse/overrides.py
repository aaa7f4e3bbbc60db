"""The options that `override` has put in force, and the layers that they are meant for."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from jaxnorm._api import paths


@dataclasses.dataclass(eq=False)
class Override:
    """Equal only to itself, so that `jit` traces a function again for each."""

    options: Callable[[Any], dict[str, Any]]  # of a layer
    where: Callable[[tuple[str, ...]], Any] | None = None
    # Kept between calls, because `jit` shows the layers only to the first call.
    has_matched: bool = False
    refused: dict[tuple[str, ...], None] = dataclasses.field(default_factory=dict)


in_force = jax.make_user_context(())  # from the outermost on


def for_layer(layer: Any) -> dict[str, Any] | None:
    """The options in place of a batch norm's own, or None if no override means it."""
    options = None
    for each in in_force.value:
        if each.where and not each.where(path := paths.of(layer)):
            each.refused[path] = None
        else:
            each.has_matched, options = True, (options or {}) | each.options(layer)
    return options
