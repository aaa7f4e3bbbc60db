"""Runs Flax's own norm layers as jaxnorm's, with no change to the layers or their variables."""

import contextlib
import functools
import importlib
import inspect
import sys
import threading
import types
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from jaxnorm._api import notes
from jaxnorm._core import config
from jaxnorm._layers import flax_options

_OVERRIDDEN = "its class overrides __call__"
_WRAPPED = "something else wraps its __call__"


def _classes(flavour: str) -> Iterator[tuple[str, Any, Any]]:
    """Each kind of layer, with Flax's class and ours."""
    theirs, ours = (importlib.import_module(f"{name}.{flavour}") for name in ("flax", "jaxnorm"))
    return ((kind, getattr(theirs, kind), getattr(ours, kind)) for kind in flax_options.KINDS)


@functools.cache
def _additions(theirs: Any, ours: Any) -> dict[str, Any]:
    """The defaults of the options that our class adds."""
    inherited, own = (inspect.signature(cls.__init__).parameters for cls in (theirs, ours))
    return {name: own[name].default for name in own.keys() - inherited.keys()}


class _AsOurs:
    """A Flax layer as our class's methods need to see it."""

    def __init__(self, layer: Any, theirs: type, ours: type) -> None:
        vars(self).update(_additions(theirs, ours), stock_layer=layer, _ours=ours)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") and name in vars(self._ours):
            return types.MethodType(vars(self._ours)[name], self)
        return getattr(self.stock_layer, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Flax has already entered the module, which linen's wrappers would do again.
        return inspect.unwrap(vars(self._ours)["__call__"])(self, *args, **kwargs)


def _swapped(
    layer: Any, kind: tuple[str, Any, Any], cause: str | None, call: Any, args: Any, kwargs: Any
) -> Any:
    """Runs a layer as ours. If there is a cause not to, it runs Flax's `call`."""
    name, theirs, ours = kind
    if not cause and (new := ", ".join(flax_options.unknown(theirs, name))):
        cause = f"jaxnorm does not know its option {new}"
        warnings.warn(
            f"jaxnorm.fuse leaves {name} to Flax: {cause}. Upgrade jaxnorm.", stacklevel=1
        )
    if cause:
        with config.for_written_out("xla"):
            return notes.left_to_flax(layer, cause, call, args, kwargs)
    return _AsOurs(layer, theirs, ours)(*args, **kwargs)


def _intercept(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    layer = context.module
    for kind in _classes("linen") if context.method_name == "__call__" else ():
        theirs = kind[1]
        method = getattr(context.orig_method, "func", None)
        if isinstance(layer, theirs) and inspect.unwrap(method) is inspect.unwrap(theirs.__call__):  # type: ignore[arg-type]
            cause = None if call is context.orig_method else "it has another interceptor"
            cause = cause if type(layer).__call__ is theirs.__call__ else _OVERRIDDEN
            return _swapped(layer, kind, cause, call, args, kwargs)
    return call(*args, **kwargs)


def _dispatching(kind: tuple[str, Any, Any]) -> Callable[..., Any]:
    theirs = kind[1]
    original = vars(theirs)["__call__"]
    is_stock = getattr(original, "__globals__", {}).get("__name__") == theirs.__module__

    @functools.wraps(original, updated=())
    def call(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not config.is_swapping.value:  # another thread
            return original(layer, *args, **kwargs)
        cause = None if is_stock else _WRAPPED
        cause = cause if type(layer).__call__ is theirs.__call__ else _OVERRIDDEN
        return _swapped(layer, kind, cause, functools.partial(original, layer), args, kwargs)

    return call


class _NnxPatch:
    """NNX has no interceptors, so its classes dispatch for as long as any thread is swapping."""

    _lock = threading.Lock()
    _users = 0

    def __enter__(self) -> None:
        with self._lock:
            self._users += 1
            if self._users == 1:
                self._originals = {theirs: theirs.__call__ for _, theirs, _ in _classes("nnx")}
                for kind in _classes("nnx"):
                    kind[1].__call__ = _dispatching(kind)

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        with self._lock:
            self._users -= 1
            if self._users == 0:
                for theirs, original in self._originals.items():
                    theirs.__call__ = original
        if isinstance(error, sys.modules["flax.errors"].TraceContextError):
            error.args = (
                f"{error}. jaxnorm traces this function. To update NNX modules in it, pass them "
                "as arguments, and use jaxnorm.nnx.fuse in place of jaxnorm.fuse.",
            )


_nnx_patch = _NnxPatch()


@contextlib.contextmanager
def flax_layers() -> Iterator[None]:
    """Swaps them on this thread. A program that has not imported Flax has none."""
    with contextlib.ExitStack() as stack:
        if not config.is_swapping.value:
            stack.enter_context(config.is_swapping(True))
            if linen := sys.modules.get("flax.linen"):
                stack.enter_context(linen.intercept_methods(_intercept))
            if "flax.nnx" in sys.modules:
                stack.enter_context(_nnx_patch)
        yield
