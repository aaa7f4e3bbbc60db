"""Rewrites every norm in a jaxpr, and in the jaxprs that it holds: first fuses, then folds."""

import contextlib
import itertools
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from jax.extend import core

from jaxnorm._api import notes
from jaxnorm._core import config, internals
from jaxnorm._core.internals import Kind
from jaxnorm._core.options import Implementation
from jaxnorm._fuse import (
    folding,
    inlining,
    omissions,
    recogniser,
    recomputation,
    replacement,
    rule,
    streams,
)
from jaxnorm._fuse.graph import Graph, is_norm
from jaxnorm._fuse.matching import Match, Matcher

SCOPE = "jaxnorm.fuse"  # around all that `fuse` has rewritten
_PLAIN = "in_plain_jax"  # the function that holds a norm of ours which is to stay plain
# JAX caches by a jaxpr's identity, so each gets one rewriting for each `Goal`. None stands for the
# jaxpr itself.
_rewritten: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()


class Goal(NamedTuple):
    implementation: Implementation | None  # the default around the jaxpr
    on_gpu: bool
    save_memory: bool = False
    has_policy: bool = False  # it is inside a `checkpoint` that may save values by their names
    in_scan: bool = False


def rewritten(program: Any, goal: Goal) -> Any:
    """The same object, if nothing in it changes."""
    # The first rewriting does not depend on the platform, so both share it.
    fused = _cached(program, _fused_equations, Goal(goal.implementation, on_gpu=False))
    return _cached(fused, _folded_equations, goal)


def _cached(program: Any, rewrite: Callable[..., list[core.JaxprEqn]], goal: Goal) -> Any:
    def with_new_bodies(eqn: core.JaxprEqn) -> core.JaxprEqn:
        if internals.is_rewritable(eqn) and internals.name(eqn) != _PLAIN:
            has_policy = goal.has_policy or internals.has_policy(eqn)
            inner = goal._replace(implementation=_requested(eqn, goal), has_policy=has_policy)
            inner = inner._replace(in_scan=goal.in_scan or internals.kind(eqn) is Kind.SCAN)
            with _surviving_faults(eqn):
                return internals.map_bodies(eqn, lambda body: _cached(body, rewrite, inner))
        return eqn

    versions, old = _rewritten.setdefault(program, {}), list(internals.opened(program).eqns)
    if (rewrite, goal) not in versions:
        eqns = inlining.opened(old) if rewrite is _fused_equations else old
        new = rewrite(program, list(map(with_new_bodies, eqns)), goal)
        versions[rewrite, goal] = None if new == old else internals.with_equations(program, new)
    return versions[rewrite, goal] or program


def _requested(eqn: core.JaxprEqn, goal: Goal) -> Implementation | None:
    return config.requested_in(internals.scopes(eqn), goal.implementation)


@contextlib.contextmanager
def _surviving_faults(eqn: core.JaxprEqn) -> Iterator[None]:
    """The graph changes only in a step's last line, so a step that fails leaves a valid program."""
    try:
        yield
    except Exception as error:
        cause = f"a fault in jaxnorm ({error!r})"
        notes.record_fusion(eqn, (), cause)
        message = f"jaxnorm.fuse left {internals.source_line(eqn)} as it is, because of {cause}."
        warnings.warn(f"{message} Please report it.", stacklevel=1)


def _is_moments(eqn: core.JaxprEqn) -> bool:
    return internals.kind(eqn) is Kind.NORM and not is_norm(eqn)


def _fused_equations(program: Any, eqns: list[core.JaxprEqn], goal: Goal) -> list[core.JaxprEqn]:
    # What an earlier `fuse` has made may look like a norm, and is none.
    roots = [e for e in eqns if recogniser.may_be_root(e) and SCOPE not in internals.scopes(e)]
    is_explained = notes.collecting.value is not None
    if not (roots or any(map(is_norm, eqns)) or is_explained):
        return eqns
    graph = Graph(program, eqns)
    causes = dict.fromkeys(roots, "implementation='xla' was asked for")
    for root in roots:
        if root in graph.places and (implementation := _requested(root, goal)) != "xla":
            with _surviving_faults(root):
                causes[root] = recogniser.recognise(graph, root, implementation)
    for moments in graph.in_order(filter(_is_moments, graph.places)):
        with _surviving_faults(moments):
            _fuse_moments(graph, moments)
    # Of two norms that are added, the later takes the other as its residual, and none must wait.
    for norm in reversed(graph.in_order(filter(is_norm, graph.places))):
        with _surviving_faults(norm):
            _fuse(graph, norm, goal.has_policy)
    for norm in graph.in_order(filter(is_norm, graph.places))[:1] if goal.in_scan else ():
        with _surviving_faults(norm):
            streams.pass_through(graph, norm)
    if is_explained:
        omissions.note_missed(graph, causes)
        omissions.note_boundaries(graph)
    return graph.in_order(graph.places)


def _folded_equations(program: Any, eqns: list[core.JaxprEqn], goal: Goal) -> list[core.JaxprEqn]:
    if not (norms := list(filter(is_norm, eqns))):
        return eqns
    graph = Graph(program, eqns)
    # The last first, since a folded layer may compute its input again from the norm before it.
    for norm in reversed(norms):
        with _surviving_faults(norm):
            folding.fold(graph, norm, goal.on_gpu, goal.save_memory)
    for norm in norms if goal.save_memory else ():
        if norm in graph.places:
            with _surviving_faults(norm):
                recomputation.recompute(graph, norm)
    return graph.in_order(graph.places)


def _fuse_moments(graph: Graph, moments: core.JaxprEqn) -> None:
    """They take in a bias first, or a norm of the same x could not, as in renormalization."""
    before = Matcher(graph, moments, has_policy=False).befores[0]
    # Behind a widening cast, the two parts of x's gradient are added before they are rounded.
    if before.names != ("pre-bias",) or any(view.name for view in before.views):
        return
    if not rule.for_equations(before.eqns, moments, moments.invars[0], None):
        with contextlib.suppress(replacement.UnfitError):
            new = replacement.equations(moments, before, Match(moments.outvars[0]))
            old = graph.serving_only(moments.outvars, graph.in_order([*before.eqns, moments]))
            graph.exchange(moments, old, new)


def _fuse(graph: Graph, norm: core.JaxprEqn, has_policy: bool) -> None:
    matcher = Matcher(graph, norm, has_policy)
    afters, left = matcher.after()
    left_before = matcher.left_before()
    refusals: list[tuple[tuple[str, ...], str]] = []
    for after, before in itertools.product(reversed(afters), matcher.befores):
        cause = _exchange(graph, norm, before, after) if before.eqns or after.eqns else None
        names = tuple(dict.fromkeys((*before.names, *after.names)))
        if cause is None:
            if refusals:  # the last is that of the least that could not be added
                left = f"{', '.join(n for n in refusals[-1][0] if n not in names) or 'more'}: "
                left += refusals[-1][1]
            notes.record_fusion(norm, names, left)
            return notes.record_left(norm, left_before)
        refusals.append((names, cause))


def _exchange(graph: Graph, norm: core.JaxprEqn, before: Match, after: Match) -> str | None:
    if objection := rule.for_neighbours(graph, norm, before, after):
        return objection
    try:
        new = replacement.equations(norm, before, after)
    except replacement.UnfitError as error:
        return str(error)
    return graph.exchange(norm, {norm, *before.eqns, *after.eqns}, new)
