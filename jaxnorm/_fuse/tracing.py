"""Traces a function, with all that it returns and leaves behind."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxnorm._core import internals
from jaxnorm._fuse import escapes, frameworks, swap

_BRANCHING = (
    "\n\nLike jax.jit, jaxnorm.fuse and jaxnorm.explain trace a function, so it cannot use the "
    "value of an array that it computes in Python. Use jnp.where or jax.lax.cond."
)


class Trace:
    """Of `call(*types)`, which runs the user's `fn`. `roots` are what else it can reach."""

    def __init__(self, fn: Any, call: Callable[..., Any], roots: Any, *types: Any) -> None:
        self._tracers: dict[int, Any] = {}  # by id: the program's results
        self._masks: list[tuple[Any, Any]] = []
        self._leaves: list[Any]
        self._structure: Any
        self._holders: list[escapes.Holder] = []

        def run(*args: Any) -> list[Any]:
            self._leaves, self._structure = jax.tree.flatten(call(*args))
            self._collect(escapes.holders(self._leaves, fn, roots, frameworks.hidden_state()))
            return list(self._tracers.values())

        # So that JAX's errors name the user's function, and its line.
        named = functools.wraps(fn, ("__name__", "__qualname__"), ())(run)
        try:
            with swap.stock_layers():
                self.program = jax.make_jaxpr(named)(*types)
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
            if f"{named.__name__} at " in (message := str(error)):
                error.args = (message.replace(" for jit.", " for jaxnorm.") + _BRANCHING,)
            raise

    def _collect(self, holders: list[escapes.Holder]) -> None:
        trace, found = internals.current_trace(), []

        def note(array: Any) -> Any:
            if internals.belongs_to(array, trace):
                found.append(array)
                if id(array) not in self._tracers:
                    self._tracers[id(array)] = array
                    if (mask := frameworks.mask_of(array)) is not None:
                        self._masks.append((array, escapes.mapped(note, mask)))
            return array

        for holder in holders:
            found.clear()
            for value in holder.contents.values():
                escapes.mapped(note, value)
            if found:
                self._holders.append(holder)

    @property
    def has_escapes(self) -> bool:
        """Whether an array is held by anything but the result's own leaves."""
        return len(self._holders) > any(id(leaf) in self._tracers for leaf in self._leaves)

    def result(self, values: Sequence[jax.Array]) -> Any:
        """Puts the values of the program's results wherever their tracers are."""
        by_id = dict(zip(self._tracers, values, strict=True))
        real = functools.partial(escapes.mapped, lambda array: by_id.get(id(array), array))
        for holder in self._holders:
            holder.write({key: real(value) for key, value in holder.contents.items()})
        for array, mask in self._masks:
            frameworks.attach_mask(real(array), real(mask))
        return self._structure.unflatten(self._leaves)
