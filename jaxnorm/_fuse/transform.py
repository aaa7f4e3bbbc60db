"""`fuse`: trace, rewrite, evaluate."""

import functools
import sys
import warnings
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax.extend import core

from jaxnorm._api import notes
from jaxnorm._core import config, internals
from jaxnorm._core.primitives import keeping_float64
from jaxnorm._fuse.rewrite import rewritten
from jaxnorm._fuse.tracing import Trace

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")
_SCOPE = "jaxnorm.fuse"


def _is_differentiated(jaxpr: core.Jaxpr) -> bool:
    """Whether a norm's gradient was taken before any `fuse` saw it."""
    return any(
        internals.kind(eqn) is internals.Kind.KERNEL
        or any(map(_is_differentiated, internals.bodies(eqn)))
        for eqn in jaxpr.eqns
        if _SCOPE not in internals.scopes(eqn)
    )


def checked_callable(fn: Any) -> None:
    if not callable(fn):
        raise TypeError(f"fn must be a function, such as model.apply, got {type(fn).__name__}.")
    if (linen := sys.modules.get("flax.linen")) and isinstance(fn, linen.Module) and not fn.scope:
        raise TypeError(
            f"fn must be a function, got the linen module {type(fn).__name__}. "
            "Pass its apply method: jaxnorm.fuse(model.apply)(variables, x)."
        )


def _evaluated(program: core.ClosedJaxpr) -> list[jax.Array]:
    results = (var for eqn in program.jaxpr.eqns for var in eqn.outvars)
    with jax.named_scope(_SCOPE), keeping_float64(*results, *program.out_avals):
        # Not jaxpr_as_fun, which switches jax_debug_nans off.
        values = jax.core.eval_jaxpr(program.jaxpr, program.consts)
        return list(map(jnp.asarray, values))  # a constant is a literal


def fuse(fn: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Runs `fn` with Flax's norm layers as jaxnorm's, and with every norm's neighbours fused.

    A norm takes in an activation, a residual add and a modulation after it, a bias or a time
    embedding before it, the add before a layer or RMS norm, and the casts and reshapes between
    these. Layer and RMS norms that are written out by hand count too. What cannot be fused safely
    is left as it is, and `explain` tells which is which. Only rounding differs from `fn`.

    It goes inside the gradient: `jax.grad(jaxnorm.fuse(loss))`. For a function that takes NNX
    modules, use `jaxnorm.nnx.fuse`.

    Args:
      fn: is traced in every call, with its arguments as they are given. As under `jax.jit`, it
        cannot branch in Python on an array that it computes.

    Raises:
      TypeError: `fn` is not callable.
    """
    checked_callable(fn)
    warned = False

    @functools.wraps(fn, updated=())  # or it would pass for a jitted function, or for a module
    def fused(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        nonlocal warned
        with notes.fusing():
            trace = Trace(fn, lambda: fn(*args, **kwargs), (args, kwargs))
            program = rewritten(trace.program, config.requested(None))
        if not warned and _is_differentiated(trace.program.jaxpr):
            warned = True
            warnings.warn(
                "jaxnorm.fuse met norms whose gradient is already taken, and cannot fuse them. "
                "Put it inside the gradient: jax.grad(jaxnorm.fuse(loss)).",
                stacklevel=2,
            )
        return trace.result(_evaluated(program))

    return fused
