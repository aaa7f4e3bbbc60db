"""What the rules of jaxnorm's primitives have in common."""

import contextlib
import functools
import typing
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.experimental import jet
from jax.extend import core
from jax.interpreters import ad, batching, xla

from jaxnorm._core import internals, walker
from jaxnorm._core.roles import CONSTANT, Arrays

# Takes a primitive's operands and parameters, and gives its results.
Function = Callable[..., Sequence[jax.Array]]
_Callable = TypeVar("_Callable", bound=Callable[..., Any])


def inline_jit(*static_argnums: int) -> Callable[[_Callable], _Callable]:
    """Traces equal layers once, and leaves their equations in the caller's jaxpr."""
    inline = internals.inline_early()  # or the neighbours would be out of sight
    decorator: Any = functools.partial(jax.jit, static_argnums=static_argnums, inline=inline)
    return decorator


def define(name: str, in_plain_jax: Function) -> core.Primitive:
    """A primitive with several results that runs eagerly, and has Taylor series under `jet`."""
    primitive = core.Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(in_own_precision(functools.partial(xla.apply_primitive, primitive)))

    def series(primals_in: Any, series_in: Any, **params: Any) -> Any:
        function = functools.partial(inlined, functools.partial(in_plain_jax, **params))
        return jet.jet(function, primals_in, series_in, factorial_scaled=False)

    jet.jet_rules[primitive] = series
    return primitive


def register(primitive: core.Primitive, jvp: Any, batch: Any, transpose: Any = None) -> None:
    ad.primitive_jvps[primitive] = in_own_precision(jvp)
    batching.fancy_primitive_batchers[primitive] = in_own_precision(batch)
    if transpose:
        ad.primitive_transposes[primitive] = in_own_precision(transpose)


def inlined(function: Callable[..., Any], *args: Any) -> Any:
    """Calls a function with those of `custom_jvp` inlined, since `jet` leaks tracers in them."""
    program, types = jax.make_jaxpr(function, return_shape=True)(*args)
    results = walker.results_of(Inlining(), program, jax.tree.leaves(args))
    return jax.tree.unflatten(jax.tree.structure(types), results)


class Inlining:
    """A `Walker`'s rules that run each equation, with `jit` and `custom_jvp` functions inlined."""

    def constant(self, value: Any, aval: Any) -> Any:
        return value

    def results(self, eqn: core.JaxprEqn, read: Callable[[Any], Any]) -> list[Any]:
        operands, body = list(map(read, eqn.invars)), internals.called(eqn)
        return walker.results_of(self, body, operands) if body else internals.bind(eqn, *operands)


def keeping_float64(*values: Any) -> contextlib.AbstractContextManager[Any]:
    """A rule can run long after its `enable_x64` block has ended, when its arrays would shrink."""
    wide = any(getattr(getattr(v, "aval", v), "dtype", None) == np.float64 for v in values)
    return jax.enable_x64(True) if wide else contextlib.nullcontext()


def in_own_precision(rule: _Callable) -> _Callable:
    """For any rule of a primitive: `keeping_float64` of its arrays, or of those that it lowers."""

    @functools.wraps(rule)
    def run(*args: Any, **params: Any) -> Any:
        avals = getattr(args[0], "avals_in", ())
        with keeping_float64(*avals, *jax.tree.leaves(args, is_leaf=ad.is_undefined_primal)):
            return rule(*args, **params)

    return typing.cast(_Callable, run)


def is_zero(derivative: Any) -> bool:
    return isinstance(derivative, ad.Zero | SymbolicZero) or derivative.dtype == jax.dtypes.float0


def without_zeros(derivatives: Arrays) -> Arrays:
    return derivatives.map(lambda _, value: None if is_zero(value) else value)


def jvp_of(function: Function, primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
    """`jax.jvp` for a rule's arguments, among which are symbolic zeros."""
    moving = {i: tangent for i, tangent in enumerate(tangents) if not is_zero(tangent)}

    def of_moving(values: dict[int, jax.Array]) -> Sequence[jax.Array]:
        return function(*(values.get(i, primal) for i, primal in enumerate(primals)))

    return jax.jvp(of_moving, ({i: primals[i] for i in moving},), (moving,))


def with_tangents(results: Arrays, tangents: Arrays) -> tuple[list[Any], list[Any]]:
    """What a JVP rule returns. Constant results, and those with no tangent, get a symbolic zero."""
    zeros = results.map(lambda _, value: ad.Zero(jax.typeof(value).to_tangent_aval()))
    return results.values(), (zeros | tangents.without(*CONSTANT)).values()


def pull_back(linear: Callable[[Arrays], Arrays], types: Arrays, cotangents: Arrays) -> Arrays:
    """Transposes a linear function of arrays of these types. Absent cotangents are zero."""
    roles = cotangents.roles()
    return jax.linear_transpose(lambda inputs: linear(inputs).only(*roles), types)(cotangents)[0]


def leading(values: Sequence[jax.Array], dims: Sequence[int | None]) -> tuple[jax.Array, ...]:
    """Gives every value the mapped axis as its first, sharded as it is in those that have it."""
    return jax.vmap(lambda *operands: operands, in_axes=tuple(dims))(*values)
