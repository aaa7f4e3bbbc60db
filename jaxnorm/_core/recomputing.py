"""Computing an array again in the backward, in place of keeping it."""

from collections.abc import Callable
from typing import Any

import jax

from jaxnorm._core.internals import transposable_checkpoint


@jax.tree_util.register_pytree_node_class
class Recipe:
    """A function, and the arrays from which it makes the one that is not kept."""

    def __init__(self, function: Callable[..., jax.Array], *arrays: Any) -> None:
        self._function, self._arrays = function, arrays

    def __call__(self) -> jax.Array:
        return self._function(*self._arrays)

    def then(self, function: Callable[..., jax.Array], *more: Any) -> "Recipe":
        return Recipe(lambda recipe, *rest: function(recipe(), *rest), self, *more)

    def tree_flatten(self) -> tuple[Any, Any]:
        return self._arrays, self._function

    @classmethod
    def tree_unflatten(cls, function: Any, arrays: Any) -> "Recipe":
        return cls(function, *arrays)


def with_recomputed(
    function: Callable[..., Any], array: jax.Array, recipe: Recipe | None, *others: Any
) -> Any:
    """`function(array, *others)` in a JVP rule. With a recipe, its transpose keeps no `array`."""
    if recipe is None:
        return function(array, *others)
    return transposable_checkpoint(lambda recipe, *rest: function(recipe(), *rest), recipe, *others)
