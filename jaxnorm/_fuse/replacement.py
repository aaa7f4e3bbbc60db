"""The equations of a norm that has taken in its neighbours."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from jaxnorm._core import internals
from jaxnorm._core.internals import Kind
from jaxnorm._core.options import Options
from jaxnorm._core.primitives import keeping_float64
from jaxnorm._core.roles import PARAMETERS, Arrays
from jaxnorm._core.shapes import expanded, resized, statistics_dtype
from jaxnorm._core.sharding import like
from jaxnorm._fuse import views
from jaxnorm._fuse.graph import variables
from jaxnorm._fuse.matching import BroadcastOperand, Match
from jaxnorm._kernels import limits
from jaxnorm._norm import primitive


class UnfitError(Exception):
    """Says why these neighbours must stay outside."""


def _placed(operand: BroadcastOperand, array: jax.Array, x: jax.Array) -> jax.Array:
    """With x's rank and order of axes, in the type of the statistics."""
    axes = [axis for axis in operand.axes if axis is not None]
    array = lax.squeeze(array, [i for i, axis in enumerate(operand.axes) if axis is None])
    array = lax.transpose(array.astype(statistics_dtype(x.dtype)), list(map(int, np.argsort(axes))))
    return like(x, lax.expand_dims(array, [i for i in range(x.ndim) if i not in axes]))


def _plus(total: jax.Array | None, operation: Kind, term: jax.Array) -> jax.Array:
    term = -term if operation is Kind.SUB else term
    return term if total is None else total + term


def _folded(
    options: Options, arrays: Arrays, before: Match, after: Match, value: Callable[[Any], jax.Array]
) -> Arrays:
    """The parameters, with the small operands folded into them."""
    x = arrays.x
    given = expanded(options, arrays.only("x", *PARAMETERS)).map(lambda _, array: like(x, array))
    scale, bias, pre_bias = given.scale, given.bias, given.pre_bias
    for each in before.operands:
        pre_bias = _plus(pre_bias, each.operation, _placed(each, value(each.atom), x))
    for each in after.operands:
        operand = _placed(each, value(each.atom), x)
        if each.operation in (Kind.ADD, Kind.SUB):
            bias = _plus(bias, each.operation, operand)
        else:
            factor = operand if each.operation is Kind.MUL else 1 / operand
            scale = factor if scale is None else scale * factor
            bias = None if bias is None else bias * factor

    def in_each_channel(_: str, array: jax.Array) -> jax.Array:
        return jnp.broadcast_to(array, resized(array.shape, options.axis, x.shape[options.axis]))

    return Arrays(scale=scale, bias=bias, pre_bias=pre_bias).map(in_each_channel)


def _fused(
    norm: core.JaxprEqn, before: Match, after: Match, value: Callable[[Any], jax.Array]
) -> list[jax.Array]:
    options: Options = norm.params["options"]
    arrays = Arrays.of(norm.params["roles"], norm.invars).without("x").map(lambda _, a: value(a))
    arrays |= Arrays(x=views.apply(views.undoing(before.views), value(before.end)))
    if before.addend is not None:
        arrays |= Arrays(addend=views.apply(views.undoing(before.views), value(before.addend)))
    if before.operands or after.operands:
        arrays |= _folded(options, arrays, before, after, value)
    if after.residual is not None:
        residual = views.apply(views.undoing(after.residual_views), value(after.residual))
        arrays |= Arrays(residual=residual)
    activation = after.activation or options.activation
    saved_as = (*options.saved_as, *(("x", view.name) for view in before.views if view.name))
    options = options.replace(dtype=after.end.aval.dtype, activation=activation, saved_as=saved_as)
    if obstacle := limits.obstacle(options, arrays):
        raise UnfitError(obstacle)
    results = primitive.bind(norm.params["op"], options, arrays)
    results |= results.only("total").map(lambda _, total: views.apply(before.views, total))
    return (results | Arrays(y=views.apply(after.views, results.y, with_names=True))).values()


def _renamed(atoms: Iterable[Any], names: dict[core.Var, Any]) -> list[Any]:
    return [names.get(atom, atom) if isinstance(atom, core.Var) else atom for atom in atoms]


def equations(norm: core.JaxprEqn, before: Match, after: Match) -> list[core.JaxprEqn]:
    """They define the variables that the norm and the last of `after` do.

    Raises:
      UnfitError: the kernels cannot serve the fused call, or it would change a type.
    """
    others = [each.atom for each in (*before.operands, *after.operands)]
    others += [atom for atom in (before.addend, after.residual) if atom is not None]
    if any(atom is before.total for atom in (*norm.invars[1:], *others)):
        raise UnfitError("the sum is one of the norm's other operands")
    results = [after.end, *norm.outvars[1:], *variables([before.total])]
    call = functools.partial(_fused, norm, before, after)
    return spliced(norm, call, [*norm.invars, before.end, *others], results)


def _type(atom: Any) -> tuple[Any, ...]:
    """Without the mesh, which a value that is not split may name or not."""
    aval = atom.aval
    return aval.shape, aval.dtype, aval.weak_type, tuple(aval.sharding.spec), aval.manual_axis_type


def spliced(
    model: core.JaxprEqn,
    function: Callable[[Callable[[Any], jax.Array]], list[jax.Array]],
    atoms: Iterable[Any],
    results: Sequence[core.Var],
) -> list[core.JaxprEqn]:
    """Equations that define `results` in the context of `model`.

    `function` computes them, and is given a function from each of `atoms` to its value.
    """
    operands = list({id(atom): atom for atom in atoms}.values())

    def call(*values: jax.Array) -> list[jax.Array]:
        by_id = dict(zip(map(id, operands), values, strict=True))
        return function(lambda atom: by_id[id(atom)])

    try:
        with internals.in_context(model), keeping_float64(*operands, *results):
            jaxpr = jax.make_jaxpr(call)(*(atom.aval for atom in operands)).jaxpr
    except Exception as error:
        if internals.is_sharding_error(error):
            raise UnfitError("the result would be sharded differently") from error
        raise
    if jaxpr.constvars or list(map(_type, jaxpr.outvars)) != list(map(_type, results)):
        raise UnfitError("the result would have another type, or be sharded differently")
    outputs = set(variables(jaxpr.outvars)) - set(jaxpr.invars)
    if len(outputs) < len(results):
        raise UnfitError("a result would be computed by no equation")
    names = dict(zip(jaxpr.invars, operands, strict=True))
    names.update(zip(variables(jaxpr.outvars), results, strict=True))
    return [
        eqn.replace(
            invars=_renamed(eqn.invars, names),
            outvars=_renamed(eqn.outvars, names),
            source_info=model.source_info,
        )
        for eqn in jaxpr.eqns
    ]
