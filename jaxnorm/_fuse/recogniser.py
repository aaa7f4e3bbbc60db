"""Finds the norms that a model computes with plain operations, in whatever framework.

The search starts from a square root, which every norm has and little else does. So its cost does
not depend on what else uses x. If the root is not that of x's own variance, the statistics are
taken as given: they may be running averages, or any function of the batch's moments.
"""

import itertools
from collections.abc import Iterator
from typing import Any

from jax.extend import core

from jaxnorm._core import forms, internals
from jaxnorm._core.internals import Kind
from jaxnorm._core.options import Implementation
from jaxnorm._core.shapes import FLOAT_TYPES
from jaxnorm._core.walker import UnreadableError
from jaxnorm._fuse import views
from jaxnorm._fuse.arithmetic import Reader
from jaxnorm._fuse.graph import Graph, variables
from jaxnorm._fuse.written import Written, written_at

_SEARCHED = 48  # values before a root, and as many after it
_ROOTS = (Kind.SQRT, Kind.RSQRT, Kind.POW)
_ON_THE_WAY = (Kind.MUL, Kind.SUB, Kind.ADD, Kind.CAST, Kind.VARY, *views.KINDS, *views.MARKS)
_SCALING = (Kind.MUL, Kind.DIV, Kind.PRODUCT)
_INVERTING = (Kind.DIV, Kind.INTEGER_POW, Kind.MAX, Kind.JIT)
_LAYERS = (Kind.PRODUCT, Kind.CONVOLUTION, Kind.NORM)
_UNKNOWN = "its arithmetic is not that of a known norm"


def may_be_root(eqn: core.JaxprEqn) -> bool:
    return internals.kind(eqn) in _ROOTS


def recognise(graph: Graph, root: core.JaxprEqn, implementation: Implementation | None) -> str:
    """Makes the norm around a root one equation. Returns why not, if the root is still there."""
    causes: list[str] = []  # first those of an x whose variance it is
    # The earliest first: a layer norm is also the RMS norm of its deviations.
    summed = _since_last_layer(graph, [_origin(graph, x) for x in _summed(graph, root)])[::-1]
    attempts: list[tuple[Any, Any]] = [(x, None) for x in summed]
    if given := _given_variance(graph, root):
        attempts += [(_origin(graph, x), given) for x in _normalized(graph, root)]
    for x, given in dict.fromkeys(attempts):
        try:
            reader = Reader(graph, x, given)
            norms = list(_norms(graph, reader, root.outvars[0], x))
            if norms:
                norms[0].replace(norms, bool(given and summed), implementation)
                return ""
        except UnreadableError as error:
            is_own_variance = not given and root.outvars[0] in reader.known
            causes.insert(0 if is_own_variance else len(causes), str(error))
    return next(filter(None, causes), _UNKNOWN)


def scaled_by(graph: Graph, root: core.JaxprEqn) -> Any | None:
    """The large array that a root divides, if the two look like a norm."""
    if internals.kind(root) is Kind.POW and graph.number(root.invars[1]) not in (0.5, -0.5):
        return None
    if not (any(_summed(graph, root)) or _given_variance(graph, root)):
        return None
    return next(_factors(graph, root), None)


def has_differentiated_norm(jaxpr: core.Jaxpr, eqns: list[core.JaxprEqn]) -> bool:
    """Whether these equations of the jaxpr hold what looks like a norm, under a derivative."""
    roots = [e for e in eqns if may_be_root(e) and internals.is_under_derivative(e)]
    if not roots:
        return False
    graph = Graph(jaxpr, jaxpr.eqns)
    return any(scaled_by(graph, root) is not None for root in roots)


def _norms(graph: Graph, reader: Reader, root: core.Var, x: Any) -> Iterator[Written]:
    """The values after a root that are norms of x, with ever more of a scale and a bias."""
    reader.read(root)
    found = False
    later = list(itertools.islice(graph.downstream(root, reader.can_read), _SEARCHED))
    for var in later:
        if norm := written_at(graph, reader, x, var):
            found = True
            yield norm
    for eqn in () if found else (e for var in [root, *later] for e in graph.consumers[var]):
        for var in eqn.outvars[:1]:
            reader.read(var)  # for its error, which tells what stands in the way


def _is_float(var: Any) -> bool:
    return getattr(var.aval, "dtype", None) in FLOAT_TYPES and var.aval.size != 0


def _size(graph: Graph, atom: Any) -> int:
    """Before any broadcast. A symbolic size stands for a large one."""
    while (eqn := graph.producer(atom)) and internals.kind(eqn) in (Kind.BROADCAST, Kind.VARY):
        atom = eqn.invars[0]
    return views.rough_size(getattr(atom.aval, "shape", ()))


def _variance_size(graph: Graph, root: core.JaxprEqn) -> int:
    """It may be broadcast before epsilon is added."""
    add = graph.producer(root.invars[0])
    is_add = add and internals.kind(add) is Kind.ADD
    return max(_size(graph, atom) for atom in (add.invars if add and is_add else root.invars[:1]))


def _origin(graph: Graph, x: Any) -> Any:
    """The array before any reshapes, transposes and widening casts, but with its marks."""
    while (eqn := graph.producer(x)) and (views.of(eqn) or views.is_widening(eqn)):
        if not isinstance(eqn.invars[0], core.Var):
            break
        x = eqn.invars[0]
    while (eqn := graph.only_consumer(x)) and internals.kind(eqn) in views.MARKS:
        x = eqn.outvars[0]
    return x


def _holds(eqn: core.JaxprEqn, *kinds: Kind) -> bool:
    """Whether it is one of these, or a function like `jnp.var` that has one."""
    if internals.kind(eqn) is not Kind.JIT:
        return internals.kind(eqn) in kinds
    is_small = len(eqn.outvars) == 1 and len(eqn.invars) <= 3
    return is_small and any(_holds(each, *kinds) for b in internals.bodies(eqn) for each in b.eqns)


def _sums(eqn: core.JaxprEqn) -> bool:
    is_dot = internals.kind(eqn) is Kind.PRODUCT and eqn.invars[0] is eqn.invars[1]
    return is_dot or _holds(eqn, Kind.SUM, Kind.PSUM, Kind.INVARIANT_PSUM)


def _summed(graph: Graph, root: core.JaxprEqn) -> Iterator[core.Var]:
    """What a root may be the deviation of: the large arrays that lead to the sums before it."""
    queue, seen = [(var, False) for var in variables(root.invars)], set()
    for var, is_summed in itertools.islice(queue, _SEARCHED):
        if var in seen or not _is_float(var):
            continue
        seen.add(var)
        if is_summed and _size(graph, var) > _variance_size(graph, root):
            yield var
        if not (eqn := graph.producer(var)):
            continue
        kind = internals.kind(eqn)
        if is_summed:
            follows = kind in (*_ON_THE_WAY, Kind.SELECT, Kind.JIT) or forms.exponent(eqn, 2) == 2
            follows = follows or _sums(eqn) or (kind is Kind.DIV and graph.number(eqn.invars[1]))
        else:  # statistics that another layer has computed are as good as given
            follows = _sums(eqn) or kind not in _LAYERS
        if follows:
            queue += [(each, is_summed or _sums(eqn)) for each in variables(eqn.invars)]


def _since_last_layer(graph: Graph, summed: list[Any]) -> list[Any]:
    """A sum that holds a layer's result is no moment of anything earlier in a residual stream."""
    made = {var: graph.producer(var) for var in summed}
    layers = (e for e in made.values() if e and internals.kind(e) in _LAYERS and not _sums(e))
    last = max(map(graph.places.__getitem__, layers), default=())
    return [var for var, eqn in made.items() if (graph.places[eqn] if eqn else ()) >= last]


def _given_variance(graph: Graph, root: core.JaxprEqn) -> tuple[Any, Any, float] | None:
    """For a root of some array plus an epsilon: the root, that array and the epsilon."""
    add = graph.producer(root.invars[0])
    if not add or internals.kind(add) is not Kind.ADD or not _is_float(root.invars[0]):
        return None
    if internals.kind(root) is Kind.POW and graph.number(root.invars[1]) != -0.5:
        return None
    for variance, epsilon in (add.invars, add.invars[::-1]):
        is_whole = variance.aval.shape == add.outvars[0].aval.shape  # type: ignore[attr-defined]
        if isinstance(variance, core.Var) and is_whole and (graph.number(epsilon) or 0) > 0:
            return root, variance, graph.number(epsilon)  # type: ignore[return-value]
    return None


def _factors(graph: Graph, root: core.JaxprEqn) -> Iterator[core.Var]:
    """The larger arrays that are multiplied or divided by what comes of a root."""
    queue, size = [root.outvars[0]], _variance_size(graph, root)
    for var in itertools.islice(queue, _SEARCHED):
        for eqn in graph.consumers[var][:_SEARCHED]:
            others = [v for v in variables(eqn.invars) if v not in queue and _size(graph, v) > size]
            if (kind := internals.kind(eqn)) in _SCALING:
                yield from filter(_is_float, others)
            if kind is Kind.MUL or (kind in (*_ON_THE_WAY, *_INVERTING) and not others):
                queue += eqn.outvars[:1]


def _normalized(graph: Graph, root: core.JaxprEqn) -> Iterator[core.Var]:
    """What given statistics may be those of: the first factor, or what leads to it."""
    queue = list(itertools.islice(_factors(graph, root), 2))
    for var in itertools.islice(queue, 6):
        yield var
        eqn = graph.producer(_origin(graph, var))
        if eqn and internals.kind(eqn) in _ON_THE_WAY:
            queue += [v for v in variables(eqn.invars) if _size(graph, v) == _size(graph, var)]
