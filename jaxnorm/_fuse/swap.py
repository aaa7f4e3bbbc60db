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


def _with_masks(original: Callable[..., Any]) -> Callable[..., Any]:
    """Keras adds an epsilon to a mask's count, so its arithmetic is not quite a batch norm's."""

    @functools.wraps(original)
    def call(layer: Any, inputs: Any, training: Any = None, mask: Any = None) -> Any:
        y = None
        if config.is_swapping.value and training and mask is not None:
            y = importlib.import_module("jaxnorm.keras")._batch_norm(layer, inputs, training, mask)
        return original(layer, inputs, training=training, mask=mask) if y is None else y

    return call


class _Patch:
    """Where there are no interceptors, classes dispatch for as long as any thread is swapping."""

    def __init__(self, name: str, methods: Callable[[], dict[type, Any]]) -> None:
        self._name, self._methods = name, methods
        self._lock, self._users = threading.Lock(), 0

    def __enter__(self) -> None:
        with self._lock:
            self._users += 1
            if self._users == 1:
                methods = self._methods()
                self._originals = {cls: vars(cls)[self._name] for cls in methods}
                self._install(methods)

    def __exit__(self, *_: Any) -> None:
        with self._lock:
            self._users -= 1
            if self._users == 0:
                self._install(self._originals)

    def _install(self, methods: dict[type, Any]) -> None:
        for cls, method in methods.items():
            setattr(cls, self._name, method)


def _keras_methods() -> dict[type, Any]:
    cls = sys.modules["keras"].layers.BatchNormalization
    return {cls: _with_masks(cls.call)}


_nnx_patch = _Patch("__call__", lambda: {kind[1]: _dispatching(kind) for kind in _classes("nnx")})
_keras_patch = _Patch("call", _keras_methods)


@contextlib.contextmanager
def _naming_nnx_fuse() -> Iterator[None]:
    try:
        yield
    except sys.modules["flax.errors"].TraceContextError as error:
        error.args = (
            f"{error}. jaxnorm traces this function. To update NNX modules in it, pass them "
            "as arguments, and use jaxnorm.nnx.fuse in place of jaxnorm.fuse.",
        )
        raise


@contextlib.contextmanager
def stock_layers() -> Iterator[None]:
    """Swaps them on this thread, in the frameworks that the program has imported."""
    with contextlib.ExitStack() as stack:
        if not config.is_swapping.value:
            stack.enter_context(config.is_swapping(True))
            if linen := sys.modules.get("flax.linen"):
                stack.enter_context(linen.intercept_methods(_intercept))
            if "flax.nnx" in sys.modules:
                stack.enter_context(_nnx_patch)
                stack.enter_context(_naming_nnx_fuse())
            if (keras := sys.modules.get("keras")) and keras.config.backend() == "jax":
                stack.enter_context(_keras_patch)
        yield
