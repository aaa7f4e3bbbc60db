"""For a residual stream that a `scan` carries from one block to the next.

The add that makes a block's input is in the step before, out of the norm's reach. Carrying its two
terms instead would copy as much as it saves. But the backward kernel can still do that add's part:
it sums the stream's two gradients, if the stream passes through the norm.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core

from jaxnorm._api import notes
from jaxnorm._core import internals
from jaxnorm._core.internals import Kind
from jaxnorm._core.options import Options
from jaxnorm._core.roles import Arrays
from jaxnorm._fuse import replacement
from jaxnorm._fuse.graph import Graph
from jaxnorm._norm import primitive


def pass_through(graph: Graph, norm: core.JaxprEqn) -> None:
    """If x is an argument of the body, a later add of x takes it from the norm instead."""
    options: Options = norm.params["options"]
    operands = Arrays.of(norm.params["roles"], norm.invars)
    x: Any = operands.x
    is_free = options.is_row_norm and norm.params["op"] == "forward" and len(norm.outvars) == 1
    if not is_free or not isinstance(x, core.Var) or graph.producer(x) or x.aval.weak_type:  # type: ignore[attr-defined]
        return
    later = (eqn for eqn in graph.consumers[x] if graph.places[eqn] > graph.places[norm])
    add = next((eqn for eqn in later if _adds(eqn, x)), None)
    if add is None:
        return
    total = core.Var(x.aval)

    def call(value: Callable[[Any], jax.Array]) -> list[jax.Array]:
        arrays = operands.map(lambda _, atom: value(atom))
        return primitive.bind("forward", options.replace(returns_x=True), arrays).values()

    try:
        new = replacement.spliced(norm, call, norm.invars, [*norm.outvars, total])
    except replacement.UnfitError:
        return
    if graph.exchange(norm, {norm}, new) is None:
        graph.exchange(
            add, {add}, [add.replace(invars=[total if a is x else a for a in add.invars])]
        )
        notes.record_taken(norm, "the gradient of the add")


def _adds(eqn: core.JaxprEqn, x: core.Var) -> bool:
    if internals.kind(eqn) is not Kind.NORM:
        return internals.kind(eqn) is Kind.ADD
    terms = Arrays.of(eqn.params["roles"], eqn.invars)
    return terms.addend is not None and (terms.x is x or terms.addend is x)
