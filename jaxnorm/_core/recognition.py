"""Tells a known activation by what it computes and by its derivative, never by its name."""

import functools
import inspect
import math
import numbers
import types
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxnorm._core import forms, internals, walker
from jaxnorm._core.activations import ACTIVATIONS, Activation, leaky_relu
from jaxnorm._core.shapes import FLOAT_TYPES

Function = Callable[[jax.Array], jax.Array]

_ANY_SLOPE = 0.123  # stands for leaky ReLU's
# Other spellings agree at the kinks and on NaN too. `maximum(z, 0)` has slope 1/2 at zero.
_SPELLINGS: list[tuple[str, Function]] = [
    *((name, each.value) for name, each in ACTIVATIONS.items() if each.slope is None),
    ("leaky_relu", lambda z: jax.nn.leaky_relu(z, _ANY_SLOPE)),
    ("leaky_relu", lambda z: jnp.where(z < 0, _ANY_SLOPE * z, z)),
    ("gelu_exact", lambda z: z * (1 + lax.erf(z / math.sqrt(2))) / 2),
]


def _read(function: Function, z: jax.ShapeDtypeStruct) -> tuple[forms.Key, float]:
    # By a new function, since JAX would keep the trace of one whose slope has changed since.
    program, rules = jax.make_jaxpr(lambda z: function(z))(z), forms.Elementwise()
    if [aval.shape for aval in program.out_avals] != [z.shape]:
        raise walker.UnreadableError
    # Not through a narrower type, whose rounding the kernels would leave out.
    for eqn in (each for outer in program.eqns for each in internals.all_equations(outer)):
        types = [var.aval.dtype for var in eqn.outvars if var.aval.shape == z.shape]  # type: ignore[attr-defined]
        if any(dtype in FLOAT_TYPES and dtype != z.dtype for dtype in types):
            raise walker.UnreadableError
    return forms.canonical(*walker.results_of(rules, program, [forms.Z])), rules.epsilon


@functools.cache
def _templates() -> dict[str, tuple[str, tuple[float, ...]]]:
    with jax.enable_x64(True), jax.disable_jit(False):
        z = jax.ShapeDtypeStruct((), np.float64)
        keys = [(name, _read(function, z)[0]) for name, function in _SPELLINGS]
    return {key.skeleton: (name, key.numbers) for name, key in keys}


def of_form(key: forms.Key, epsilon: float) -> Activation | None:
    """The activation with this form, in which constants were rounded to `epsilon`."""
    if key.skeleton not in _templates():
        return None
    name, expected = _templates()[key.skeleton]
    activation = ACTIVATIONS[name]
    for found, right in zip(key.numbers, expected, strict=True):
        if right == _ANY_SLOPE and math.isfinite(found):
            activation = leaky_relu(found)
        # No type rounds a half or a small integer. The others are products of up to three numbers.
        elif not math.isclose(found, right, rel_tol=0 if right * 2 % 1 == 0 else 1.5 * epsilon):
            return None
    return activation


def _is_stateless(value: Any, names: tuple[str, ...] = (), depth: int = 0) -> bool:
    """Whether a callable reaches only numbers, JAX and other such functions.

    Any other may be a Flax module, say, which must not be called one more time to see what it
    does. `names` are those that its code looks up.
    """

    def are_stateless(*values: Any) -> bool:
        return depth < 8 and all(_is_stateless(each, names, depth + 1) for each in values)

    if value is None or isinstance(value, numbers.Number | np.generic | str | np.ufunc):
        return True
    if isinstance(value, functools.partial):
        return are_stateless(value.func, *value.args, *value.keywords.values())
    if isinstance(value, types.ModuleType):
        used = (vars(value)[name] for name in names if name in vars(value))
        return value.__name__.split(".")[0] in ("jax", "math") or are_stateless(*used)
    if (getattr(value, "__module__", None) or "").split(".")[0] == "jax":
        return hasattr(value, "__name__")
    if not inspect.isfunction(value) or any(map(inspect.iscode, value.__code__.co_consts)):
        return False
    scope, names = inspect.getclosurevars(value), value.__code__.co_names
    reached = scope.nonlocals, scope.globals, value.__kwdefaults__ or {}, vars(value)
    values = [*(value.__defaults__ or ()), *(each for part in reached for each in part.values())]
    # Of the builtins, those that share a name with an attribute are harmless: jnp.abs, jnp.max.
    return scope.builtins.keys() <= {"abs", "float", "max", "min", "pow"} and are_stateless(*values)


def of_callable(function: Function, z: jax.ShapeDtypeStruct) -> Activation | None:
    """It is read anew in each call, since anything that it reaches may have changed."""
    try:
        return of_form(*_read(function, z)) if _is_stateless(function) else None
    except Exception:  # if the function is at fault, it raises again when it is applied
        return None
