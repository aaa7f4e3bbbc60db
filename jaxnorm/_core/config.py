"""Which implementation a call asks for."""

import contextlib
import os
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import jax

from jaxnorm._core.options import Implementation

_SCOPE = "jaxnorm_implementation_"
_default = jax.make_user_context(None)
# While `fuse` or `explain` traces. It is part of jit's cache key, so that a function is traced
# apart inside and outside.
is_swapping = jax.make_user_context(False)


def _checked(name: object, source: str) -> Implementation | None:
    if name is None:
        return None
    if name == "native":
        return "native"
    if name == "xla":
        return "xla"
    raise ValueError(f"{source} must be 'native', 'xla' or unset (None), got {name!r}.")


def default_implementation(name: Implementation | None) -> AbstractContextManager[None]:
    """A context in which calls that name no `implementation` take this one.

    The choice is part of `jax.jit`'s cache key, so it also switches functions traced before.

    Raises:
      ValueError: `name` is not "native", "xla" or None.
    """
    return _by_default(_checked(name, "default_implementation"))


@contextlib.contextmanager
def _by_default(name: Implementation | None) -> Iterator[None]:
    with _default(name), for_written_out(requested(None)):
        yield


def for_written_out(name: Implementation | None) -> AbstractContextManager[Any]:
    """`fuse` finds hand-written norms after the trace, when only a scope can tell it of a block."""
    return jax.named_scope(f"{_SCOPE}{name}") if is_swapping.value else contextlib.nullcontext()


def requested_in(scopes: str, outer: Implementation | None) -> Implementation | None:
    """What was the default in these named scopes, if it was `outer` around them."""
    names = re.findall(rf"{_SCOPE}(\w+)", scopes)
    return _checked(None if names[-1] == "None" else names[-1], "a scope") if names else outer


def requested(implementation: object) -> Implementation | None:
    """The argument, else the context, else the environment; None means the best path at hand."""
    return (
        _checked(implementation, "implementation")
        or _default.value
        or _checked(os.environ.get("JAXNORM_IMPLEMENTATION") or None, "JAXNORM_IMPLEMENTATION")
    )
