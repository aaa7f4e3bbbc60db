"""Finds the neighbours that a norm's equation could take in. rule.py says whether it may."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jax.extend import core

from jaxnorm._api.notes import AFFINE
from jaxnorm._core import forms, internals, recognition
from jaxnorm._core.activations import Activation
from jaxnorm._core.internals import Kind
from jaxnorm._core.options import Options
from jaxnorm._core.roles import Arrays
from jaxnorm._core.shapes import FLOAT_TYPES
from jaxnorm._core.walker import UnreadableError, Walker
from jaxnorm._fuse import views
from jaxnorm._fuse.graph import Graph
from jaxnorm._fuse.views import View, is_cast, is_widening, width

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


class Matcher:
    """A name after the norm moves to the fused result, unless a checkpoint's policy may want it."""

    def __init__(self, graph: Graph, norm: core.JaxprEqn, has_policy: bool) -> None:
        self._graph, self._norm, self._has_policy = graph, norm, has_policy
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
        self, operation: Kind, atom: Any, match: Match, order: Sequence[int] | None = None
    ) -> BroadcastOperand | None:
        """An operand at the end of this match, if it can be folded into the parameters.

        `order` has the axis of that end for each of the operand's, where the two differ.
        """
        atom, places = self._unbroadcast(atom)
        places = places if order is None else [order[place] for place in places]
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
            if (added := self._add(match)) or not self._can_pass(match.end):
                break
            if self._arrays.addend is not None or self._options.returns_x:  # its total has x's type
                break
            source: Any = eqn.invars[0] if eqn.invars else None
            if view := views.through(eqn):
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

    def _can_pass(self, var: core.Var) -> bool:
        """Moments may pass a value that other norms use, since those can then pass it too."""
        if self._graph.only_consumer(var):
            return True
        return self._norm.params["op"] == "moments" and self._feeds_only_norms(var)

    def _feeds_only_norms(self, var: core.Var) -> bool:
        return var not in self._graph.outputs and all(
            (internals.kind(eqn) is Kind.NORM and eqn.invars[0] is var)
            or (views.through(eqn) and self._feeds_only_norms(eqn.outvars[0]))
            for eqn in self._graph.consumers[var]
        )

    def _add(self, match: Match) -> Match | None:
        """Its result may have other consumers, since the norm gives it too."""
        total = match.end
        while (eqn := self._graph.producer(match.end)) and internals.kind(eqn) in views.MARKS:
            if not self._graph.only_consumer(eqn.invars[0]):  # type: ignore[arg-type]
                return None
            match = match.taking([eqn], eqn.invars[0], views=(*match.views, views.through(eqn)))
        takes_one = self._options.is_row_norm and len(self._norm.outvars) == 1
        if not takes_one or not eqn or internals.kind(eqn) is not Kind.ADD:
            return None
        # XLA would have to write out a term that is only broadcast.
        terms: list[Any] = eqn.invars
        sources = [self._unbroadcast(term)[0] for term in terms]
        is_whole = all(term.aval.shape == match.end.aval.shape for term in terms)
        if not is_whole or any(source.aval.size != self._x.aval.size for source in sources):
            return None
        return match.taking([eqn], terms[0], "add", addend=terms[1], total=total)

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
            elif width(step.end) < width(matches[-1].end):
                matches.append(step.taking([], step.end, "cast"))
            match = step
        return matches, self._left(match)

    def _step(self, match: Match, eqn: core.JaxprEqn | None) -> Match | None:
        if eqn is None:
            return None
        end: Any = eqn.outvars[0] if eqn.outvars else None
        if (view := views.through(eqn)) and not (view.name and self._has_policy):
            return match.taking([eqn], end, views=(*match.views, view))
        if is_cast(eqn):
            return match.taking([eqn], end)

        kind = internals.kind(eqn)
        if kind is Kind.PRODUCT and not self._is_activated(match):
            return self._einsum(match, eqn)
        if kind not in _ARITHMETIC or self._is_activated(match):
            return None
        first = eqn.invars[0] is match.end
        same_type = (end.aval.shape, end.aval.dtype) == (match.end.aval.shape, match.end.aval.dtype)
        if not same_type or not (first or kind in (Kind.ADD, Kind.MUL)):
            return None
        other: Any = eqn.invars[1 if first else 0]
        has_residual = self._has_residual(match)
        operand = self._broadcast_operand(kind, other, match)
        if operand and (kind in (Kind.ADD, Kind.SUB) or not has_residual):
            return self._modulated(match, eqn, operand)
        if kind is not Kind.ADD or has_residual or other.aval.shape != end.aval.shape:
            return None
        eqns, cast = [eqn], self._graph.producer(other)
        if cast and is_cast(cast) and self._graph.only_consumer(other):
            narrow: Any = cast.invars[0]
            x = self.befores[0].end
            if narrow.aval.dtype == x.aval.dtype and width(narrow) < width(other):
                eqns, other = [cast, eqn], narrow
        return match.taking(eqns, end, "residual", residual=other, residual_views=match.views)

    def _einsum(self, match: Match, eqn: core.JaxprEqn) -> Match | None:
        """One that sums nothing is a factor, and a transpose."""
        summed, shared = eqn.params["dimension_numbers"]
        own = 0 if eqn.invars[0] is match.end else 1
        other: Any = eqn.invars[1 - own]
        if summed[0] or other.aval.ndim != len(shared[0]) or self._has_residual(match):
            return None
        order = dict(zip(shared[1 - own], shared[own], strict=True))
        operand = self._broadcast_operand(
            Kind.MUL, other, match, [order[axis] for axis in sorted(order)]
        )
        if not operand or other.aval.dtype not in FLOAT_TYPES:
            return None
        rest = (axis for axis in range(match.end.aval.ndim) if axis not in shared[own])
        view = View(match.end.aval, eqn.outvars[0].aval, (*map(int, shared[own]), *rest))
        return dataclasses.replace(self._modulated(match, eqn, operand), views=(*match.views, view))

    def _modulated(self, match: Match, eqn: core.JaxprEqn, operand: BroadcastOperand) -> Match:
        """A first factor and a first term for each feature would be a layer's scale and bias."""
        is_factor = operand.operation in (Kind.MUL, Kind.DIV)
        places = [AFFINE[0]] * is_factor + [AFFINE[1]]
        features = {None, *(self._x.aval.ndim + axis for axis in self._options.features)}
        is_own = set(operand.axes) <= features and not {*places, "modulation"} & {*match.names}
        name = places[0] if is_own or operand.atom.aval.ndim == 0 else "modulation"
        return match.taking([eqn], eqn.outvars[0], name, operands=(*match.operands, operand))

    def _has_residual(self, match: Match) -> bool:
        return match.residual is not None or self._arrays.residual is not None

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
            region = self._graph.serving_only({end}, eqns)
            if not self._graph.is_used_outside(match.end, region):
                eqns = self._graph.in_order(region)
                return match.taking(eqns, end, repr(activation), activation=activation)
        return None

    def left_before(self) -> str | None:
        """Why the add that gives x stayed outside, if it did."""
        match = self.befores[0]
        end, is_shared = match.end, False
        while (eqn := self._graph.producer(end)) and (views.through(eqn) or is_widening(eqn)):
            is_shared = is_shared or not self._graph.only_consumer(end)
            end = eqn.invars[0]
        is_added = match.addend is not None or self._arrays.addend is not None
        if is_added or not eqn or internals.kind(eqn) is not Kind.ADD:
            return None
        terms = [self._unbroadcast(term)[0] for term in eqn.invars]
        is_whole = all(term.aval.size == self._x.aval.size for term in terms)
        if self._options.is_row_norm:
            return (
                "add before it: a widening cast or a shared view lies between" if is_whole else None
            )
        if is_whole:
            return "add before it: only layer and RMS norm take a sum of two whole arrays"
        if is_shared or not self._graph.only_consumer(end):
            return "pre-bias: its sum has a second consumer"
        return "pre-bias: it changes along the axes that the statistics cover"

    def _left(self, match: Match) -> str | None:
        for activation, _ in self._activations(match):
            return f"{activation!r}: its input has a second consumer"
        end, obstacle = match.end, None
        while (eqn := self._graph.only_consumer(end)) and internals.is_name(eqn):
            end, obstacle = eqn.outvars[0], "its input is named for a checkpoint's policy"
        near = neighbours_after(self._graph, end)
        if not near:
            return None
        name = internals.name(near[0])
        if self._is_activated(match):
            is_arithmetic = internals.kind(near[0]) in _ARITHMETIC
            is_own = is_arithmetic and self._graph.only_consumer(end)
            return f"{name}: it follows the activation" if is_own else None
        if obstacle:
            return f"{name}: {obstacle}"
        if self._graph.only_consumer(end) or not self._step(match, near[0]):
            return f"{name}: not a known activation, a modulation or a first residual add"
        return f"{name}: its input has a second consumer"


def neighbours_after(graph: Graph, var: Any) -> list[core.JaxprEqn]:
    """The consumers of a norm's result that look as if they could be fused."""
    return [
        eqn
        for eqn in graph.consumers[var]
        if internals.kind(eqn) is not Kind.NORM
        if internals.kind(eqn) in (*_ELEMENTWISE, *_CALLS) or any(internals.bodies(eqn))
        if any(getattr(each.aval, "size", 0) >= var.aval.size for each in eqn.outvars)
    ]
