"""`fuse` for functions that take NNX modules."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
from flax import nnx

from jaxnorm._fuse import transform

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")
_TAG = "jaxnorm.fuse"


def _to_tree(nodes: Any) -> Any:
    # Without paths the leaves are bare arrays and refs. NNX would copy a variable, and its ref.
    def split(context: Any, path: Any, prefix: Any, node: Any) -> Any:
        return nnx.NodeStates.from_split(*context.flatten(node, with_paths=False))

    return nnx.to_tree(nodes, split_fn=split, ctxtag=_TAG)


def _from_tree(tree: Any, is_inner: bool) -> Any:
    def merge(context: Any, path: Any, prefix: Any, node: Any) -> Any:
        return context.unflatten(node.graphdef, *node.states)

    return nnx.from_tree(tree, merge_fn=merge, ctxtag=_TAG, is_inner=is_inner)


def fuse(
    fn: Callable[_Parameters, _Result], *, save_memory: bool = False
) -> Callable[_Parameters, _Result]:
    """`jaxnorm.fuse` for a function that takes NNX modules, whose state it updates as `fn` does.

    It goes inside the gradient: `nnx.grad(jaxnorm.nnx.fuse(loss))`. `fn` may also be a module, or
    a method of one. `save_memory` is as in `jaxnorm.fuse`.

    Raises:
      TypeError: `fn` is not callable, or `save_memory` is not a bool.
    """
    transform.checked_callable(fn)

    @functools.partial(transform.fuse, save_memory=save_memory)
    @functools.wraps(fn, ("__name__", "__qualname__"), ())
    def fused(inputs: Any) -> Any:
        fn, args, kwargs = inputs = _from_tree(inputs, is_inner=True)
        return _to_tree((inputs, fn(*args, **kwargs)))

    def call(fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        with nnx.update_context(_TAG):
            return _from_tree(fused(_to_tree((fn, args, kwargs))), is_inner=False)[1]

    # As part of a pytree, a module is an argument here, and to `explain` too.
    if inspect.ismethod(fn) and isinstance(fn.__self__, nnx.Module):
        return jax.tree_util.Partial(call, jax.tree_util.Partial(fn.__func__, fn.__self__))
    if isinstance(fn, nnx.Module | jax.tree_util.Partial):
        return jax.tree_util.Partial(call, fn)

    @functools.wraps(fn, updated=())
    def function(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        return call(fn, *args, **kwargs)

    return function
