"""`fuse`: trace, rewrite, evaluate."""

import functools
import sys
import warnings
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from jaxnorm._api import notes
from jaxnorm._core import config, internals
from jaxnorm._core.primitives import keeping_float64
from jaxnorm._fuse import recogniser
from jaxnorm._fuse.rewrite import SCOPE, Goal, rewritten
from jaxnorm._fuse.tracing import Trace
from jaxnorm._kernels import loader

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def _is_differentiated(jaxpr: core.Jaxpr) -> bool:
    """Whether a norm's gradient was taken before any `fuse` saw it."""
    eqns = [eqn for eqn in jaxpr.eqns if SCOPE not in internals.scopes(eqn)]
    return recogniser.has_differentiated_norm(jaxpr, eqns) or any(
        internals.kind(eqn) is internals.Kind.KERNEL
        or any(map(_is_differentiated, internals.bodies(eqn)))
        for eqn in eqns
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
    with keeping_float64(*results, *program.out_avals):
        # Not jaxpr_as_fun, which switches jax_debug_nans off.
        values = jax.core.eval_jaxpr(program.jaxpr, program.consts)
        return list(map(jnp.asarray, values))  # a constant is a literal


def _values(program: core.ClosedJaxpr, save_memory: bool) -> list[jax.Array]:
    on_gpu = loader.is_for_gpu(program.consts)
    goal = Goal(config.requested(None), bool(on_gpu), save_memory)
    with notes.fusing():
        likely = for_gpu = rewritten(program, goal)
        # `jax.export` and ahead-of-time compilers name their platform only after the trace. Keeping
        # both programs doubles the tracing, so that is only for the folds that no CPU takes.
        is_open = on_gpu is None and notes.collecting.value is None and not program.effects
        candidates = _foldable_in_training(likely.jaxpr) if is_open else 0
        if candidates:
            for_gpu = rewritten(program, goal._replace(on_gpu=True))
    with jax.named_scope(SCOPE):
        if not candidates or _foldable_in_training(for_gpu.jaxpr) == candidates:
            return _evaluated(likely)
        return lax.platform_dependent(
            cuda=lambda: _evaluated(for_gpu), default=lambda: _evaluated(likely)
        )


def _foldable_in_training(jaxpr: core.Jaxpr) -> int:
    """How many norms take the statistics of a bfloat16 array."""
    eqns = (each for eqn in jaxpr.eqns for each in internals.all_equations(eqn))
    norms = (eqn for eqn in eqns if internals.kind(eqn) is internals.Kind.NORM)
    inputs: list[Any] = [norm.invars[0].aval for norm in norms if norm.params["op"] == "forward"]
    return sum(each.dtype == jnp.bfloat16 for each in inputs)


def fuse(
    fn: Callable[_Parameters, _Result], *, save_memory: bool = False
) -> Callable[_Parameters, _Result]:
    """Runs `fn` with Flax's norm layers as jaxnorm's, and fuses each norm with its neighbours.

    Those are an activation, a residual add and a modulation after the norm; a bias or a time
    embedding before it; the add before a layer or RMS norm; and the casts and reshapes between
    these. Norms of other frameworks, and those written by hand, are found by their arithmetic.
    Where it pays, a batch norm is folded into the convolution or dense layer before it. What cannot
    be fused safely is left as it is, and `explain` says why. Only rounding differs from `fn`.

    It goes inside the gradient: `jax.grad(jaxnorm.fuse(loss))`. For a function that takes NNX
    modules, use `jaxnorm.nnx.fuse`.

    Args:
      fn: is traced in every call, with its arguments as they are given. As under `jax.jit`, it
        cannot branch in Python on an array that it computes.
      save_memory: the backward computes a norm's output again from its input, where the next
        layer's gradient needs it. That takes one more pass over each, and no product is repeated.

    Raises:
      TypeError: `fn` is not callable, or `save_memory` is not a bool.
    """
    checked_callable(fn)
    if not isinstance(save_memory, bool):
        raise TypeError(f"save_memory must be True or False, got {save_memory!r}.")
    warned = False

    @functools.wraps(fn, updated=())  # or it would pass for a jitted function, or for a module
    def fused(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        nonlocal warned
        with notes.fusing():
            trace = Trace(fn, lambda: fn(*args, **kwargs), (args, kwargs))
        if not warned and _is_differentiated(trace.program.jaxpr):
            warned = True
            warnings.warn(
                "jaxnorm.fuse met norms whose gradient is already taken, and cannot fuse them. "
                "Put it inside the gradient: jax.grad(jaxnorm.fuse(loss)).",
                stacklevel=2,
            )
        return trace.result(_values(trace.program, save_memory))

    return fused
