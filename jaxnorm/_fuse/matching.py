"""Finds the neighbours that a norm's equation could take in. rule.py says whether it may."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jax.extend import core

from jaxnorm._core import forms, internals, recognition
from jaxnorm._core.activations import Activation
from jaxnorm._core.internals import Kind
from jaxnorm._core.options import Options
from jaxnorm._core.roles import Arrays
from jaxnorm._core.shapes import FLOAT_TYPES
from jaxnorm._core.walker import UnreadableError, Walker
from jaxnorm._fuse import views
from jaxnorm._fuse.graph import Graph
from jaxnorm._fuse.views import View

_LONGEST_ACTIVATION = 24  # equations
_ARITHMETIC = (Kind.ADD, Kind.SUB, Kind.MUL, Kind.DIV)
_ELEMENTWISE = (*_ARITHMETIC, Kind.MAX, Kind.MIN, Kind.SELECT, Kind.TANH, Kind.LOGISTIC)
_CALLS = (Kind.JIT, Kind.CUSTOM_JVP, Kind.CUSTOM_VJP)


class BroadcastOperand(NamedTuple):
    """An operand that is constant along the axes that a statistic covers."""

    operation: Kind  # add, subtract, multiply or divide
    atom: Any
    axes: tuple[int | None, ...]  # for each of its own, that of x; None where its size is 1


@dataclasses.dataclass(frozen=True)
class Match:
    """What a norm takes in before it, or after it."""

    end: Any  # the variable that becomes its x, or its y
    eqns: tuple[core.JaxprEqn, ...] = ()
    names: tuple[str, ...] = ()  # for the report
    views: tuple[View, ...] = ()  # from the norm outwards
    operands: tuple[BroadcastOperand, ...] = ()
    residual: Any = None
    residual_views: tuple[View, ...] = ()
    activation: Activation | None = None
    addend: Any = None  # before the norm: it joins `end` to make `total`
    total: Any = None

    def taking(
        self, eqns: Sequence[core.JaxprEqn], end: Any, name: str | None = None, **changes: Any
    ) -> "Match":
        names = self.names if name is None or name in self.names else (*self.names, name)
        return dataclasses.replace(self, eqns=(*self.eqns, *eqns), end=end, names=names, **changes)


def is_cast(eqn: core.JaxprEqn) -> bool:
    atoms: list[Any] = [*eqn.invars, *eqn.outvars]
    is_conversion = internals.kind(eqn) is Kind.CAST
    return is_conversion and all(atom.aval.dtype in FLOAT_TYPES for atom in atoms)


def _width(atom: Any) -> int:
    return atom.aval.dtype.itemsize


def is_widening(eqn: core.JaxprEqn) -> bool:
    """From a half type to float32, in which the kernels compute anyway."""
    return is_cast(eqn) and _width(eqn.invars[0]) < _width(eqn.outvars[0]) <= 4


class Matcher:
    def __init__(self, graph: Graph, norm: core.JaxprEqn) -> None:
        self._graph, self._norm = graph, norm
        self._options: Options = norm.params["options"]
        self._arrays = Arrays.of(norm.params["roles"], norm.invars)
        self._x: Any = self._arrays.x
        shape, options = self._x.aval.shape, self._options
        # A lone row is no larger than its parameters.
        self._row_size = options.is_row_norm and math.prod(shape[i] for i in options.reduced)
        self.befores = self._befores()

    def _unbroadcast(self, atom: Any) -> tuple[Any, list[int]]:
        """What an operand was broadcast from, and where that one's axes went."""
        places = list(range(atom.aval.ndim))
        while (eqn := self._graph.producer(atom)) and internals.kind(eqn) is Kind.BROADCAST:
            atom, places = eqn.invars[0], [places[i] for i in eqn.params["broadcast_dimensions"]]
        return atom, places

    def _broadcast_operand(
        self, operation: Kind, atom: Any, match: Match
    ) -> BroadcastOperand | None:
        """An operand at the end of this match, if it can be folded into the parameters."""
        atom, places = self._unbroadcast(atom)
        shape, back = atom.aval.shape, views.undoing(match.views)
        axes = {i: views.follow(back, places[i]) for i, size in enumerate(shape) if size != 1}

        rank, options = self._x.aval.ndim, self._options
        # Batch norm takes a row for each sample, though its statistics cover the samples.
        rows = options.reduced[0] if len(options.reduced) > 1 else None
        fixed = [i + rank for i in options.reduced if i != rows or i > options.axis]
        if options.uses_row_kernels("forward"):
            # They take no parameter for each position, and one for each row would be as large as x.
            inner = {i + rank for i in (*options.features, *options.reduced)}
            fixed = [i + rank for i in options.reduced if not options.is_row_norm]
            fixed += [i for i in range(rank) if i not in inner and options.is_row_norm][-1:]
        is_large = atom.aval.size == self._x.aval.size != self._row_size
        if is_large or set(axes.values()) & {None, *fixed}:
            return None
        return BroadcastOperand(operation, atom, tuple(map(axes.get, range(len(shape)))))

    def _befores(self) -> list[Match]:
        """The longest first: a widening cast, and an add or small terms that become `pre_bias`."""
        best = match = nothing = Match(self._x)
        added = None
        while eqn := self._graph.producer(match.end):
            if (added := self._add(eqn, match)) or not self._graph.only_consumer(match.end):
                break
            if self._arrays.addend is not None:  # its total has x's type
                break
            source: Any = eqn.invars[0] if eqn.invars else None
            if view := views.of(eqn):
                match = match.taking([eqn], source, views=(*match.views, view.inverse()))
            elif is_widening(eqn):
                best = match = match.taking([eqn], source, "cast")
            elif not self._options.uses_row_kernels("forward") and (
                step := self._pre_bias(eqn, match)
            ):
                best = match = step
            else:
                break
        return [*([added] if added else []), *([best] if best.eqns else []), nothing]

    def _add(self, eqn: core.JaxprEqn, match: Match) -> Match | None:
        """Its result may have other consumers, since the norm gives it too."""
        takes_one = self._options.is_row_norm and self._arrays.addend is None
        if not takes_one or internals.kind(eqn) is not Kind.ADD:
            return None
        # XLA would have to write out a term that is only broadcast.
        terms: list[Any] = eqn.invars
        sources = [self._unbroadcast(term)[0] for term in terms]
        is_whole = all(term.aval.shape == match.end.aval.shape for term in terms)
        if not is_whole or any(source.aval.size != self._x.aval.size for source in sources):
            return None
        return match.taking([eqn], terms[0], "add", addend=terms[1], total=match.end)

    def _pre_bias(self, eqn: core.JaxprEqn, match: Match) -> Match | None:
        kind = internals.kind(eqn)
        orders = {Kind.ADD: (1, -1), Kind.SUB: (1,)}.get(kind, ())
        for order in orders:
            large, other = eqn.invars[::order]
            whole = large.aval.shape == match.end.aval.shape  # type: ignore[attr-defined]
            if whole and (operand := self._broadcast_operand(kind, other, match)):
                return match.taking([eqn], large, "pre-bias", operands=(*match.operands, operand))
        return None

    def after(self) -> tuple[list[Match], str | None]:
        """Ever longer matches, from the empty one, and why a neighbour was left, if one was."""
        match = Match(self._norm.outvars[0])
        matches = [match]
        while step := self._activation(match) or self._step(
            match, self._graph.only_consumer(match.end)
        ):
            # A view or a widening cast is worth taking only on the way to something else.
            if step.names != match.names or step.operands != match.operands:
                matches.append(step)
            elif _width(step.end) < _width(matches[-1].end):
                matches.append(step.taking([], step.end, "cast"))
            match = step
        return matches, self._left(match)

    def _step(self, match: Match, eqn: core.JaxprEqn | None) -> Match | None:
        if eqn is None:
            return None
        end: Any = eqn.outvars[0] if eqn.outvars else None
        if view := views.of(eqn):
            return match.taking([eqn], end, views=(*match.views, view))
        if is_cast(eqn):
            return match.taking([eqn], end)

        kind = internals.kind(eqn)
        if kind not in _ARITHMETIC or self._is_activated(match):
            return None
        first = eqn.invars[0] is match.end
        same_type = (end.aval.shape, end.aval.dtype) == (match.end.aval.shape, match.end.aval.dtype)
        if not same_type or not (first or kind in (Kind.ADD, Kind.MUL)):
            return None
        other: Any = eqn.invars[1 if first else 0]
        has_residual = match.residual is not None or self._arrays.residual is not None
        operand = self._broadcast_operand(kind, other, match)
        if operand and (kind in (Kind.ADD, Kind.SUB) or not has_residual):
            return match.taking([eqn], end, "modulation", operands=(*match.operands, operand))
        if kind is not Kind.ADD or has_residual or other.aval.shape != end.aval.shape:
            return None
        eqns, cast = [eqn], self._graph.producer(other)
        if cast and is_cast(cast) and self._graph.only_consumer(other):
            narrow: Any = cast.invars[0]
            x = self.befores[0].end
            if narrow.aval.dtype == x.aval.dtype and _width(narrow) < _width(other):
                eqns, other = [cast, eqn], narrow
        return match.taking(eqns, end, "residual", residual=other, residual_views=match.views)

    def _is_activated(self, match: Match) -> bool:
        return bool(match.activation or self._options.activation)

    def _activations(self, match: Match) -> Iterator[tuple[Activation, Any]]:
        """The known activations of a match's end, each with the variable that holds it."""
        rules = forms.Elementwise()
        walker = Walker(rules, self._graph.producers, {match.end: forms.Z})

        def is_readable(var: core.Var) -> bool:
            try:
                return bool(walker.read(var))
            except UnreadableError:
                return False

        if self._is_activated(match):
            return
        values = self._graph.downstream(match.end, is_readable)
        for var in itertools.islice(values, _LONGEST_ACTIVATION):
            try:
                activation = recognition.of_form(forms.canonical(walker.read(var)), rules.epsilon)
            except UnreadableError:
                continue
            if activation and var.aval.shape == match.end.aval.shape:  # type: ignore[attr-defined]
                yield activation, var

    def _activation(self, match: Match) -> Match | None:
        for activation, end in self._activations(match):
            eqns = self._graph.between({match.end}, end)
            region = self._graph.serving_only(end, eqns)
            if not self._graph.is_used_outside(match.end, region):
                eqns = self._graph.in_order(region)
                return match.taking(eqns, end, repr(activation), activation=activation)
        return None

    def _left(self, match: Match) -> str | None:
        for activation, _ in self._activations(match):
            return f"{activation!r}: its input has a second consumer"
        consumers = self._graph.consumers[match.end]
        near = [
            eqn
            for eqn in consumers
            if internals.kind(eqn) is not Kind.NORM
            if internals.kind(eqn) in (*_ELEMENTWISE, *_CALLS) or any(internals.bodies(eqn))
            if any(getattr(var.aval, "size", 0) >= match.end.aval.size for var in eqn.outvars)
        ]
        if self._is_activated(match) or not near:
            return None
        name = internals.name(near[0])
        if self._graph.only_consumer(match.end) or not self._step(match, near[0]):
            return f"{name}: not a known activation, a modulation or a first residual add"
        return f"{name}: its input has a second consumer"
