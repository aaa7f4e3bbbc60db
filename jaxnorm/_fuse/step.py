"""A user's call as a pure function of arrays, with its gradient if it gives a loss."""

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxnorm._fuse import escapes, frameworks


def _is_float(array: Any) -> bool:
    return hasattr(array, "dtype") and jnp.issubdtype(array.dtype, jnp.floating)


def _trainable(argument: Any) -> list[bool]:
    """For each leaf: whether it is a float array, and no NNX state other than a parameter."""
    nnx: Any = sys.modules.get("flax.nnx")
    nodes = jax.tree.leaves(argument, lambda node: bool(nnx) and isinstance(node, nnx.Variable))
    return [
        _is_float(leaf) and (leaf is node or isinstance(node, nnx.Param))
        for node in nodes
        for leaf in jax.tree.leaves(node)
    ]


class Step:
    """Python values among the arguments stay as they are. NNX modules are copied in each trace."""

    def __init__(self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: Any) -> None:
        if inspect.ismethod(fn):  # so that an NNX module is among the leaves
            fn = jax.tree_util.Partial(fn.__func__, fn.__self__)
        self._roots = args, kwargs, fn
        self._structure: Any
        self._leaves, self._structure = jax.tree.flatten(self._roots)
        if any(isinstance(leaf, jax.ShapeDtypeStruct | jax.core.Tracer) for leaf in self._leaves):
            raise TypeError(
                "compare runs fn, so its arguments must be real arrays. Call it outside jit and "
                "grad, or use jaxnorm.explain, which takes shapes."
            )
        self.arrays = {
            i: jax.device_put(leaf[...] if isinstance(leaf, jax.Ref) else leaf)
            for i, leaf in enumerate(self._leaves)
            if isinstance(leaf, jax.Array | jax.Ref | np.ndarray)
        }
        with self.leaving_no_trace():
            has_loss = jax.eval_shape(self._call, self.arrays)[0] is not None
        flags = enumerate(_trainable(args[:1]) if has_loss else ())
        self.trained = [i for i, is_trainable in flags if is_trainable and i in self.arrays]

    def _call(self, arrays: dict[int, jax.Array]) -> tuple[jax.Array | None, list[jax.Array]]:
        """The loss if there is one, and all the arrays that `fn` returns."""
        leaves = [
            jax.new_ref(arrays[i]) if isinstance(leaf, jax.Ref) else arrays.get(i, leaf)
            for i, leaf in enumerate(self._leaves)
        ]
        args, kwargs, fn = self._structure.unflatten(leaves)
        result = fn(*args, **kwargs)
        first = result[0] if isinstance(result, tuple) and result else result
        returned = [leaf for leaf in jax.tree.leaves(result) if isinstance(leaf, jax.Array)]
        return first if _is_float(first) and first.shape == () else None, returned

    def function(self, wrap: Callable[[Any], Any]) -> Callable[[Any], tuple[Any, Any]]:
        """From `arrays` to the results and the gradients, with `wrap` inside the gradient."""

        def step(arrays: dict[int, jax.Array]) -> tuple[Any, Any]:
            call = wrap(lambda trained: self._call(arrays | trained))
            if not self.trained:
                return call({})[1], {}
            gradients, results = jax.grad(call, has_aux=True)({i: arrays[i] for i in self.trained})
            return results, gradients

        return step

    @contextlib.contextmanager
    def leaving_no_trace(self) -> Iterator[None]:
        """Undoes what a trace stores in Python objects, such as a Keras model's variables."""
        holders = escapes.holders(self._roots, frameworks.hidden_state())
        try:
            yield
        finally:
            held = (value for holder in holders for value in holder.read().values())
            if any(isinstance(value, jax.core.Tracer) for value in held):
                for holder in holders:
                    holder.restore(holder.contents)
