"""For `explain`: finds what looks like a norm or a neighbour, and is still outside after `fuse`."""

from collections.abc import Iterator, Mapping
from typing import Any

from jax.extend import core

from jaxnorm._api import notes
from jaxnorm._core import internals
from jaxnorm._core.internals import Kind
from jaxnorm._fuse import recogniser, views
from jaxnorm._fuse.graph import Graph, is_norm
from jaxnorm._fuse.matching import neighbours_after


def note_missed(graph: Graph, causes: Mapping[core.JaxprEqn, str]) -> None:
    """`causes` tell, for each root, why it did not become a norm."""
    for root, cause in causes.items():
        is_new = root in graph.places and notes.index_of(root) is None
        if is_new and (x := recogniser.scaled_by(graph, root)) is not None:
            graph.exchange(root, {root}, [notes.missed(root, x.aval, cause)])


def note_boundaries(graph: Graph) -> None:
    """A norm at the edge of a `jit`, a loop or a branch cannot take in what lies beyond."""
    for eqn in filter(internals.is_rewritable, graph.places):
        place = "jit" if internals.kind(eqn) is Kind.JIT else internals.name(eqn)
        for body in internals.bodies(eqn):
            inner = Graph(body, body.eqns)
            for own, outer in zip(body.outvars, eqn.outvars, strict=False):
                norm = inner.producer(_before_views(inner, own))
                if norm and is_norm(norm) and not norm.params["options"].activation:
                    is_y = _before_views(inner, own) is norm.outvars[0]
                    for after in neighbours_after(graph, outer)[:is_y]:
                        notes.record_left(
                            norm, f"{internals.name(after)}: it is outside the {place}"
                        )
            for norm, own in _inputs_of_norms(inner):
                if _is_sum(graph, _source(eqn, body, own)):
                    notes.record_left(norm, f"add before it: it is outside the {place}")
                if _is_sum(inner, _carried_to(eqn, body, own)):
                    notes.record_left(norm, "add before it: it is in the scan's previous step")


def _before_views(graph: Graph, atom: Any) -> Any:
    while (eqn := graph.producer(atom)) and (views.through(eqn) or views.is_cast(eqn)):
        atom = eqn.invars[0]
    return atom


def _inputs_of_norms(graph: Graph) -> Iterator[tuple[core.JaxprEqn, Any]]:
    """The row norms that could take an add, at any depth, each with its x in this graph."""
    for eqn in graph.places:
        if is_norm(eqn) and eqn.params["options"].is_row_norm:
            if "addend" not in eqn.params["roles"]:
                yield eqn, _before_views(graph, eqn.invars[0])
        elif internals.kind(eqn) in (Kind.JIT, Kind.CHECKPOINT):
            for body in internals.bodies(eqn):
                for norm, own in _inputs_of_norms(Graph(body, body.eqns)):
                    if (source := _source(eqn, body, own)) is not None:
                        yield norm, _before_views(graph, source)


def _is_sum(graph: Graph, atom: Any) -> bool:
    eqn = graph.producer(atom := _before_views(graph, atom))
    if eqn and internals.kind(eqn) in (Kind.JIT, Kind.CHECKPOINT):
        body = next(internals.bodies(eqn))
        return _is_sum(Graph(body, body.eqns), body.outvars[eqn.outvars.index(atom)])
    return bool(eqn and internals.kind(eqn) is Kind.ADD)


def _source(eqn: core.JaxprEqn, body: core.Jaxpr, var: Any) -> Any:
    """The operand that a body's argument stands for. Any others, such as an index, come first."""
    pairs = zip(body.invars[::-1], eqn.invars[::-1], strict=False)
    return next((operand for own, operand in pairs if own is var), None)


def _carried_to(eqn: core.JaxprEqn, body: core.Jaxpr, var: Any) -> Any:
    if internals.kind(eqn) is not Kind.SCAN:
        return None
    constants, carried = internals.scan_counts(eqn)
    pairs = zip(body.invars[constants:], body.outvars[:carried], strict=False)
    return next((result for own, result in pairs if own is var), None)
