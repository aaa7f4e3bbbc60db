"""Finds the traced arrays that a function leaves behind in Python objects.

Without `fuse`, an array that a function stores in a dataclass, a list or a Keras variable is as
real as one that it returns. So these become results of the program too, and their values take their
places afterwards. The search starts from what the function can reach.
"""

import collections
import contextlib
import functools
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

# Their functions keep no array in a global, and their classes in no attribute.
_LIBRARIES = {"jax", "jaxlib", "jaxnorm", "numpy", "flax", "equinox", "keras", "haiku", "optax"}
_LIBRARIES |= sys.stdlib_module_names - {"__main__"}
_ATOMS = (int, float, str, bytes, type(None), np.ndarray, np.generic, jax.Array, types.ModuleType)


class Holder(NamedTuple):
    """A mutable object as it was when it was found."""

    contents: dict[Any, Any]
    read: Callable[[], dict[Any, Any]]
    write: Callable[[dict[Any, Any]], None]

    def restore(self, contents: dict[Any, Any]) -> None:
        now = self.read()
        if now.keys() != contents.keys() or any(now[key] is not contents[key] for key in now):
            self.write(contents)


def _package(value: Any) -> str:
    return str(getattr(value, "__module__", "")).split(".")[0]


def _of_mapping(mapping: Any, keys: Iterable[str] | None = None) -> Holder:
    def read() -> dict[Any, Any]:
        return dict(mapping) if keys is None else {k: mapping[k] for k in keys if k in mapping}

    def write(contents: dict[Any, Any]) -> None:
        for key in read().keys() - contents.keys():
            del mapping[key]
        mapping.update(contents)

    return Holder(read(), read, write)


def _of_sequence(sequence: Any, base: Any) -> Holder:
    def write(contents: dict[Any, Any]) -> None:
        base.clear(sequence)
        base.extend(sequence, contents.values())

    return Holder(dict(enumerate(sequence)), lambda: dict(enumerate(sequence)), write)


def _of_slots(owner: Any, slots: list[Any]) -> Holder:
    def read() -> dict[Any, Any]:
        contents = {}
        for slot in slots:
            with contextlib.suppress(AttributeError, ValueError):  # it is empty
                contents[slot] = slot.__get__(owner)
        return contents

    def write(contents: dict[Any, Any]) -> None:
        for slot, value in contents.items():
            slot.__set__(owner, value)

    return Holder(read(), read, write)


def _global_names(code: types.CodeType) -> set[str]:
    inner = (_global_names(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return set(code.co_names).union(*inner)


def _parts(value: Any) -> Iterator[Any]:
    """The holders that an object consists of, and the other objects that it leads to."""
    kind: Any = type(value)
    if isinstance(value, functools.partial):
        yield value.func, value.args, value.keywords
    elif kind is types.MethodType:
        yield value.__func__, value.__self__
    elif kind is types.FunctionType:
        yield value.__closure__, value.__defaults__, value.__kwdefaults__
        if _package(value) not in _LIBRARIES:
            yield _of_mapping(value.__globals__, _global_names(value.__code__))
    elif kind is types.CellType:
        yield _of_slots(value, [vars(kind)["cell_contents"]])
    elif isinstance(value, type):
        if _package(value) not in _LIBRARIES:
            yield *vars(value).values(), *value.__bases__
        return
    elif _package(kind) in ("jax", "jaxlib"):  # what their caches hold is not the user's
        return
    elif isinstance(value, dict):
        yield _of_mapping(value)
    elif isinstance(value, list | collections.deque):
        yield _of_sequence(value, list if isinstance(value, list) else collections.deque)
    elif isinstance(value, tuple):
        yield from value
    yield kind
    with contextlib.suppress(AttributeError):
        yield _of_mapping(kind.__getattribute__(value, "__dict__"))
    if slots := _slots(kind):
        yield _of_slots(value, slots)


def _slots(kind: type) -> list[Any]:
    members = (
        each for base in kind.__mro__ if "__slots__" in vars(base) for each in vars(base).values()
    )
    return [each for each in members if isinstance(each, types.MemberDescriptorType)]


def holders(*roots: Any) -> list[Holder]:
    """All that can be reached from these objects."""
    found, pending, seen = [], list(roots), {}
    while pending:
        value = pending.pop()
        if type(value) is Holder:
            found.append(value)
            pending += value.contents.values()
        elif not issubclass(type(value), (*_ATOMS, jax.core.Tracer)) and id(value) not in seen:
            seen[id(value)] = value  # kept, so that no other object gets its id
            pending += _parts(value)
    return found


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """`function` of a tracer, or of each one in a tuple, which is made anew only if it changes."""
    if issubclass(type(value), jax.core.Tracer):
        return function(value)
    if not issubclass(type(value), tuple):
        return value
    items = [mapped(function, item) for item in value]
    is_same = all(new is old for new, old in zip(items, value, strict=True))
    return value if is_same else tuple.__new__(type(value), items)
