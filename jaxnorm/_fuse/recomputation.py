"""`save_memory`: the products after a norm keep its input for their gradients, not its output."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.extend import core

from jaxnorm._api import notes
from jaxnorm._core import internals, primitives
from jaxnorm._core.internals import Kind
from jaxnorm._core.options import Op, Options
from jaxnorm._core.recomputing import Recipe, with_recomputed
from jaxnorm._core.roles import STATISTICS, Arrays
from jaxnorm._core.shapes import result_types
from jaxnorm._fuse import replacement, views
from jaxnorm._fuse.graph import Graph, variables
from jaxnorm._norm import primitive

# These keep their input for the backward.
_KEEPING = (Kind.CONVOLUTION, Kind.PRODUCT, Kind.MAX_POOL)
# These may lie on the way to them, as dropout does, and are then computed again too.
_CHEAP = (*views.KINDS, Kind.CAST, Kind.PAD, Kind.VARY, Kind.ADD, Kind.MUL, Kind.DIV, Kind.SELECT)
_LONGEST_WAY = 8  # equations


class Source(NamedTuple):
    """The call that gives a norm's y again."""

    op: Op
    options: Options
    operands: Arrays  # variables
    statistics: Arrays  # as the norm returns them

    @property
    def atoms(self) -> list[Any]:
        return (self.operands | self.statistics).values()

    def recipe(self, value: Callable[[Any], jax.Array]) -> Recipe:
        reduced = self.options.reduced
        arrays = self.statistics.map(lambda _, atom: lax.expand_dims(value(atom), reduced))
        arrays |= self.operands.map(lambda _, atom: value(atom))
        return Recipe(_again(self.op, self.options), arrays)


@functools.cache
def _again(op: Op, options: Options) -> Callable[[Arrays], jax.Array]:
    return lambda arrays: primitive.bind(op, options, arrays).y


def source_of(graph: Graph, y: Any) -> Source | None:
    """None unless a norm gives y. With a residual, that would have to be kept in y's place."""
    norm = graph.producer(y)
    if not norm or internals.kind(norm) is not Kind.NORM or y is not norm.outvars[0]:
        return None
    op, options = norm.params["op"], norm.params["options"]
    operands = Arrays.of(norm.params["roles"], norm.invars)
    if op == "moments" or operands.residual is not None:
        return None
    results = Arrays.of(
        result_types(op, options, operands.map(lambda _, a: a.aval)).roles(), norm.outvars
    )
    operands = operands.without("addend") | Arrays(x=results.total)
    if results.mean is None:  # they are given, or a row takes them again at no cost
        return Source(op, options, operands, Arrays())
    return Source("apply", options.replace(peers=None), operands, results.only(*STATISTICS))


def _is_cheap(eqn: core.JaxprEqn) -> bool:
    kinds = set(map(internals.kind, internals.all_equations(eqn)))
    return len(eqn.outvars) == 1 and kinds <= {*_CHEAP, Kind.JIT}


def _keepers(graph: Graph, var: core.Var, depth: int = 0) -> Iterator[list[core.JaxprEqn]]:
    """Each way from a variable to an equation that keeps it."""
    for eqn in graph.consumers[var]:
        if internals.kind(eqn) in _KEEPING:
            yield [eqn]
        elif depth < _LONGEST_WAY and _is_cheap(eqn) and graph.only_consumer(eqn.outvars[0]):
            yield from ([eqn, *way] for way in _keepers(graph, eqn.outvars[0], depth + 1))


def recompute(graph: Graph, norm: core.JaxprEqn) -> None:
    y = norm.outvars[0]
    ways = list(_keepers(graph, y))
    eqns = graph.in_order({eqn for way in ways for eqn in way})
    # An add keeps nothing. Anything else may keep y all the same.
    others = [eqn for eqn in graph.consumers[y] if eqn not in eqns]
    if not ways or any(internals.kind(eqn) is not Kind.ADD for eqn in others):
        return
    if not (source := source_of(graph, y)):
        return
    made = {var for eqn in eqns for var in eqn.outvars}
    inputs = dict.fromkeys([y, *(v for e in eqns for v in variables(e.invars) if v not in made)])
    results = list(dict.fromkeys(way[-1].outvars[0] for way in ways))
    info = core.DebugInfo("jaxnorm.fuse", "save_memory", None, None)
    region = core.Jaxpr((), list(inputs), results, eqns, debug_info=info)

    def call(value: Callable[[Any], jax.Array]) -> list[jax.Array]:
        return _keeping_less(region, source.recipe(value), *map(value, inputs))

    try:
        new = replacement.spliced(eqns[-1], call, [*inputs, *source.atoms], results)
    except replacement.UnfitError:
        return
    if graph.exchange(ways[0][-1], set(eqns), new) is None:
        notes.record_recomputation(norm)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _keeping_less(region: core.Jaxpr, recipe: Recipe, *inputs: jax.Array) -> list[jax.Array]:
    """The first input is the one that the recipe gives."""
    return jax.core.eval_jaxpr(region, (), *inputs)


@functools.partial(_keeping_less.defjvp, symbolic_zeros=True)
def _(region: core.Jaxpr, primals: Any, tangents: Any) -> Any:
    (recipe, y, *others), tangents = primals, tangents[1:]
    moving = {i: tangent for i, tangent in enumerate(tangents) if not primitives.is_zero(tangent)}

    # Transposed, this has the weights' gradient taken at once, where XLA would keep its operands.
    moving = lax.optimization_barrier(moving)

    def linear(y: jax.Array, others: list[jax.Array], moving: dict[int, jax.Array]) -> Any:
        function = functools.partial(jax.core.eval_jaxpr, region, ())
        given = [moving.get(i, zero) for i, zero in enumerate(tangents)]
        return primitives.jvp_of(function, [y, *others], given)[1]

    return _keeping_less(region, *primals), with_recomputed(linear, y, recipe, others, moving)
