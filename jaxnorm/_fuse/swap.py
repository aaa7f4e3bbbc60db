"""Runs Flax's own norm layers as jaxnorm's, with no change to the layers or their variables."""

import contextlib
import contextvars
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
from jaxnorm._fuse import overrides
from jaxnorm._layers import flax_options

_OVERRIDDEN = "its class overrides __call__"
_INTERCEPTED = "it has another interceptor"
_OURS = "it is ours already"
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
    """A layer as our class's methods need to see it, with any options that are overridden."""

    def __init__(
        self, layer: Any, theirs: type, ours: type, options: dict[str, Any] | None
    ) -> None:
        additions = {} if isinstance(layer, ours) else _additions(theirs, ours)
        self._ours, self._options = ours, options or {}
        self.original, self.is_swapped_by_fuse = layer, options is None
        vars(self).update(additions | self._options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") and name in vars(self._ours):
            return types.MethodType(vars(self._ours)[name], self)
        return getattr(self.original, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if "use_running_average" in self._options:  # it is the field's now
            args, kwargs = args[:1], kwargs | {"use_running_average": None}
        if "update_stats" in self._options:
            kwargs["update_stats"] = self._options["update_stats"]
        return _own_call(self._ours)(self, *args, **kwargs)


def _own_call(cls: type) -> Any:
    """Flax has already entered the module, which linen's wrappers would do again."""
    return inspect.unwrap(vars(cls)["__call__"])


def _swapped(
    layer: Any, kind: tuple[str, Any, Any], cause: str | None, call: Any, args: Any, kwargs: Any
) -> Any:
    """Runs a layer as ours, if `fuse` or `override` wants that and there is no cause not to."""
    name, theirs, ours = kind
    options = overrides.for_layer(layer) if name == "BatchNorm" else None
    if options is None and (not config.is_swapping.value or cause == _OURS):
        return call(*args, **kwargs)
    if cause in (None, _OVERRIDDEN) and (new := ", ".join(flax_options.unknown(theirs, name))):
        cause = f"jaxnorm does not know its option {new}"
        warnings.warn(f"jaxnorm leaves {name} to Flax: {cause}. Upgrade jaxnorm.", stacklevel=1)
    # A subclass's own code has run by now, and it has asked for Flax's.
    if cause is None or (options is not None and cause in (_OVERRIDDEN, _OURS)):
        return _AsOurs(layer, theirs, ours, options)(*args, **kwargs)
    if options is not None:
        raise ValueError(f"override cannot change {type(layer).__name__}, because {cause}.")
    with config.for_written_out("xla"):
        return notes.left_to_flax(layer, cause, call, args, kwargs)


def _intercept(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    layer = context.module
    for kind in _classes("linen") if context.method_name == "__call__" else ():
        _, theirs, ours = kind
        method = inspect.unwrap(getattr(context.orig_method, "func", None))  # type: ignore[arg-type]
        is_last = call is context.orig_method
        if isinstance(layer, ours) and method is _own_call(ours) and overrides.in_force.value:
            return _swapped(layer, kind, _OURS if is_last else _INTERCEPTED, call, args, kwargs)
        if isinstance(layer, theirs) and method is _own_call(theirs):
            cause = None if type(layer).__call__ is theirs.__call__ else _OVERRIDDEN
            return _swapped(layer, kind, cause if is_last else _INTERCEPTED, call, args, kwargs)
    return call(*args, **kwargs)


def _dispatching(kind: tuple[str, Any, Any], cls: type) -> Callable[..., Any]:
    original = vars(cls)["__call__"]
    is_stock = getattr(original, "__globals__", {}).get("__name__") == cls.__module__

    @functools.wraps(original, updated=())
    def call(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        cause = None if type(layer).__call__ is cls.__call__ else _OVERRIDDEN
        cause = _OURS if cls is kind[2] else cause if is_stock else _WRAPPED
        return _swapped(layer, kind, cause, functools.partial(original, layer), args, kwargs)

    return call


def _nnx_methods() -> dict[type, Any]:
    kinds = list(_classes("nnx"))
    classes = [*((kind, kind[1]) for kind in kinds), (kinds[0], kinds[0][2])]  # and our BatchNorm
    return {cls: _dispatching(kind, cls) for kind, cls in classes}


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


_nnx_patch = _Patch("__call__", _nnx_methods)
_is_hooked = contextvars.ContextVar("is_hooked", default=False)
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
def hooks() -> Iterator[None]:
    """Lets us see the layers' calls on this thread, in the frameworks that have been imported."""
    with contextlib.ExitStack() as stack:
        if not _is_hooked.get():
            stack.callback(_is_hooked.reset, _is_hooked.set(True))
            if linen := sys.modules.get("flax.linen"):
                stack.enter_context(linen.intercept_methods(_intercept))
            if "flax.nnx" in sys.modules:
                stack.enter_context(_nnx_patch)
            if (keras := sys.modules.get("keras")) and keras.config.backend() == "jax":
                stack.enter_context(_keras_patch)
        yield


@contextlib.contextmanager
def stock_layers() -> Iterator[None]:
    """Swaps them all, while `fuse` traces."""
    is_outermost = not config.is_swapping.value and "flax.nnx" in sys.modules
    with (
        config.is_swapping(True),
        hooks(),
        _naming_nnx_fuse() if is_outermost else contextlib.nullcontext(),
    ):
        yield
