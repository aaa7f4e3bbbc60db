"""Finds the layer and RMS norms that a model writes out by hand, and makes each one equation.

The search starts from a square root, which every norm has and little else does. So its cost does
not depend on what else uses x.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from jaxnorm._api import notes
from jaxnorm._core import forms, internals
from jaxnorm._core.internals import Kind
from jaxnorm._core.options import Implementation, Options
from jaxnorm._core.roles import Arrays
from jaxnorm._core.shapes import FLOAT_TYPES, statistics_dtype
from jaxnorm._core.walker import UnreadableError
from jaxnorm._fuse import replacement, rule
from jaxnorm._fuse.arithmetic import Moments, Norm
from jaxnorm._fuse.graph import Graph, variables
from jaxnorm._fuse.matching import is_widening
from jaxnorm._kernels import limits
from jaxnorm._norm import primitive

_SEARCHED = 48  # values before a root, and as many after it


def _calls(eqn: core.JaxprEqn, *kinds: Kind) -> bool:
    """Whether it is one of these, or a function like `jnp.std` that has one."""
    if internals.kind(eqn) is not Kind.JIT:
        return internals.kind(eqn) in kinds
    is_small = len(eqn.outvars) == 1 and 1 <= len(eqn.invars) <= 2
    return is_small and any(_calls(each, *kinds) for b in internals.bodies(eqn) for each in b.eqns)


def may_be_root(eqn: core.JaxprEqn) -> bool:
    return _calls(eqn, Kind.SQRT, Kind.RSQRT, Kind.POW)


def recognise(graph: Graph, root: core.JaxprEqn, implementation: Implementation | None) -> None:
    # The earliest first: a layer norm is also the RMS norm of its deviations.
    for x in reversed(list(_inputs(graph, root))):
        if root in graph.places and (found := _search(graph, root, x)):
            _replace(graph, x, *found, implementation)


def _inputs(graph: Graph, root: core.JaxprEqn) -> Iterator[core.Var]:
    """What a root may be the deviation of: the arrays that lead to the sums before it."""
    queue, seen = [(root.outvars[0], False)], set()
    for var, is_summed in itertools.islice(queue, _SEARCHED):
        if var in seen or getattr(var.aval, "dtype", None) not in FLOAT_TYPES:
            continue
        seen.add(var)
        eqn = graph.producer(var)
        if is_summed and not (eqn and is_widening(eqn)):
            yield var
        if eqn and (not is_summed or is_widening(eqn) or _may_square_or_center(eqn)):
            queue += [(v, is_summed or _calls(eqn, Kind.SUM)) for v in variables(eqn.invars)]


def _may_square_or_center(eqn: core.JaxprEqn) -> bool:
    kinds = (Kind.MUL, Kind.SUB, Kind.ADD, Kind.CAST, Kind.SELECT, Kind.JIT)
    return internals.kind(eqn) in kinds or forms.exponent(eqn, 2) == 2


def _search(graph: Graph, root: core.JaxprEqn, x: core.Var) -> tuple[core.Var, Norm] | None:
    """The first value after the root that is a norm of x."""
    moments = Moments(graph, x)

    def is_readable(var: core.Var) -> bool:
        try:
            return bool(moments.walker.read(var))
        except UnreadableError:
            return False

    start = root.outvars[0]
    later = itertools.islice(graph.downstream(start, is_readable), _SEARCHED)
    for var in itertools.chain([start], later) if is_readable(start) else ():
        if norm := moments.norm(var):
            return var, norm
    return None


def _replace(
    graph: Graph, x: Any, end: Any, norm: Norm, implementation: Implementation | None
) -> None:
    last, operands = graph.producers[end], [*norm.scales, *norm.biases]
    eqns = graph.between({x, *variables(operands)}, end)
    # Constants may come by any way, and an argument that a constant condition drops is not read.
    from_x = set(graph.consumers[x]) & set(eqns)
    for eqn in eqns:
        if any(graph.producer(atom) in from_x for atom in eqn.invars):
            from_x.add(eqn)
    region = graph.serving_only(end, graph.in_order(from_x))
    # A moment that something else uses would be taken twice.
    if last not in region or any(_calls(eqn, Kind.SUM) for eqn in from_x - region):
        return
    # Moments that are rounded to x's own type are only taken carelessly.
    if rule.for_equations(from_x, last, x, min(x, end, key=lambda var: var.aval.dtype.itemsize)):
        return
    axes = tuple(range(-norm.axes, 0))
    options = Options(
        features=axes,
        reduced=axes,
        dtype=statistics_dtype(x.aval.dtype) if operands else end.aval.dtype,
        centered=norm.centered,
        statistics=False,
        epsilon=norm.epsilon,
        implementation=implementation,
    )

    def call(value: Callable[[Any], jax.Array]) -> list[jax.Array]:
        if obstacle := limits.obstacle(options, Arrays(x=value(x))):
            raise replacement.UnfitError(obstacle)
        y = primitive.bind("forward", options, Arrays(x=value(x))).y
        # The norm takes these in as it would any neighbours.
        wide = [value(atom).astype(y.dtype) for atom in operands]
        y = functools.reduce(jnp.multiply, wide[: len(norm.scales)], y)
        return [sum(wide[len(norm.scales) :], y).astype(end.aval.dtype)]

    try:
        new = replacement.spliced(last, call, [x, *operands], [end])
    except replacement.UnfitError:
        return
    graph.exchange(last, region, notes.written_out(new, x.aval))
