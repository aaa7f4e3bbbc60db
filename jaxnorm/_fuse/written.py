"""A norm that is written out in plain operations, and the equations that replace it."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core

from jaxnorm._api import notes
from jaxnorm._core import forms, internals
from jaxnorm._core.forms import Form, Key
from jaxnorm._core.internals import Kind
from jaxnorm._core.options import Implementation, Op, Options, Peers
from jaxnorm._core.roles import Arrays
from jaxnorm._core.shapes import statistics_dtype
from jaxnorm._core.sharding import vary
from jaxnorm._core.walker import UnreadableError
from jaxnorm._fuse import frames, layouts, replacement, rule, views
from jaxnorm._fuse.arithmetic import (
    GIVEN,
    INV_STD,
    MEAN,
    MEAN_SQUARE,
    OPERAND,
    STD,
    Cover,
    Reader,
    without_zeros,
)
from jaxnorm._fuse.arithmetic import X as _X
from jaxnorm._fuse.frames import Frame
from jaxnorm._fuse.graph import Graph, variables
from jaxnorm._fuse.layouts import Layout, Run
from jaxnorm._kernels import limits
from jaxnorm._norm import primitive

_Values = Callable[[Any], jax.Array]
_VAR = Key("var")
_SEARCHED = 48  # equations between the batch's moments and statistics that are derived from them


class Operand(NamedTuple):
    atom: Any
    runs: tuple[Run, ...]  # those of x along which it changes, in its own order
    factor: float = 1.0

    def placed(self, value: _Values, layout: Layout, dtype: Any) -> jax.Array:
        array = layouts.moved(value(self.atom).astype(dtype), (self.runs,), layout, whole=False)
        return array if self.factor == 1 else array * self.factor


@dataclasses.dataclass(frozen=True)
class Written:
    """`end` is `normalized(x) * factor * scales + biases + offset`."""

    graph: Graph
    reader: Reader
    x: Any
    end: Any
    root: Key
    given: tuple[Operand, ...]  # the mean and the variance, unless they are x's
    factor: float
    scales: tuple[Operand, ...]
    biases: tuple[Operand, ...]
    offset: float

    def replace(
        self, longer: Sequence["Written"], is_derived: bool, implementation: Implementation | None
    ) -> None:
        """`longer` are this norm with more of its scale and bias. Given statistics may be derived.

        Raises:
          UnreadableError: says why it must stay as it is.
        """
        shapes = self._shapes()
        covered = self._covered()
        operands = (each for norm in longer for each in (*norm.scales, *norm.biases))
        small = (
            o.runs for o in operands if o.atom.aval.size != self.x.aval.size or not self._kept()
        )
        centered, epsilon = bool(self.root.numbers[1]), self.root.numbers[2]
        is_frozen = bool(self.given) and not is_derived
        frame = frames.choose(
            list(shapes.values()), covered, next(small, None), centered, is_frozen
        )
        if not frame or (self.given and not self._can_be_given(frame)):
            raise UnreadableError("its statistics are not a batch norm's" * is_frozen)
        options = Options(
            features=frame.features,
            reduced=frame.reduced,
            dtype=statistics_dtype(self.x.aval.dtype),
            group=frame.group,
            transposed=frame.transposed,
            centered=centered,
            epsilon=epsilon,
            peers=None if self.given else _peers(self.reader.cover(self.root)),
            implementation=implementation,
        )
        source = _Source(self.x, shapes[self.x], frame)
        moments = _derived_from(self, source, options) if is_derived else None
        # Where it returns to the kernels' shape, its neighbours are in sight.
        back = next((norm for norm in longer if norm._has_layout(frame.layout)), self)
        try:
            back._exchange(source, options, is_frozen)
        except UnreadableError:
            if back is self:
                raise
            self._exchange(source, options, is_frozen)
        if moments:
            moments()

    def _has_layout(self, layout: Layout) -> bool:
        own = self.reader.known[self.end].layouts[_X]
        return list(map(layouts.joined, own)) == list(map(layouts.joined, layout))

    def _shapes(self) -> dict[Any, Layout]:
        """x, and each of the program's views of it on the way."""
        eqns = self._equations()
        found = {self.x: self.reader.known[self.x].layouts[_X]}
        for eqn in eqns:
            if (views.of(eqn) or views.is_widening(eqn)) and eqn.invars[0] in found:
                found[eqn.outvars[0]] = self.reader.known[eqn.outvars[0]].layouts[_X]
        return found

    def _kept(self) -> list[Run]:
        covered = self._covered()
        whole = layouts.cut(self.reader.known[self.x].layouts[_X], covered)
        return [run for run in layouts.runs(whole) if not layouts.is_within(run, covered)]

    def _covered(self) -> Sequence[Run]:
        if not self.given:
            return self.reader.cover(self.root).runs
        kept = [run for each in self.given for run in each.runs]
        whole = layouts.cut(self.reader.known[self.x].layouts[_X], kept)
        return [run for run in layouts.runs(whole) if not layouts.is_within(run, kept)]

    def _can_be_given(self, frame: Frame) -> bool:
        mean, var = (layouts.joined(layouts.checked(each.runs)) for each in self.given)
        return frame.has_channel_statistics and len(frame.statistics) == 1 and mean == var

    def _equations(self) -> list[core.JaxprEqn]:
        """Those that lead from x, or from a given root, to the end."""
        known = self.reader.known
        eqns = self.graph.between({self.x, *variables(self.reader.operands)}, self.end)
        return [e for e in eqns if e.outvars[0] in known and known[e.outvars[0]].layouts]

    def _exchange(self, source: "_Source", options: Options, is_frozen: bool) -> None:
        graph, known, end, eqns = self.graph, self.reader.known, self.end, self._equations()
        # Moments that are rounded to x's own type are only taken carelessly.
        narrowest = min(self.x, end, key=lambda var: var.aval.dtype.itemsize)
        _check(rule.for_equations(eqns, eqns[-1], self.x, narrowest))
        gives_moments = not self.given and source.frame.has_channel_statistics
        cover = self.root.numbers[:1]
        moments = [
            var
            for eqn in eqns
            for var in eqn.outvars
            if gives_moments and _in_moments(self.reader, var, cover) is not None
        ]
        region = graph.serving_only({end, *moments}, eqns)
        if any(known[e.outvars[0]].has(STD, INV_STD) for e in eqns if e not in region):
            raise UnreadableError("something else uses its standard deviation")
        results = [end, *(v for v in moments if graph.is_used_outside(v, region))]
        results = [var for var in results if graph.producers[var] in region]
        marks = [e for e in eqns if e in region and internals.kind(e) in views.MARKS]
        op: Op = "apply" if self.given else "forward"
        options = options.replace(
            saved_as=tuple(self._names(marks)),
            dtype=options.dtype if self._has_parameters() else end.aval.dtype,
        )

        def call(value: _Values) -> list[jax.Array]:
            arrays = Arrays(x=source.x(value))
            small = (
                o.placed(value, source.frame.statistics, statistics_dtype(arrays.x.dtype))
                for o in self.given
            )
            arrays |= Arrays.of(("mean", "var")[: len(self.given)], small)
            chosen = options if self.given or gives_moments else limits.for_y_only(options, arrays)
            _check(limits.obstacle(chosen, arrays))
            outputs = primitive.bind(op, chosen, arrays)
            y = self._finished(value, outputs.y, source.frame.layout, marks)
            return [y, *(source.moment(self.reader, var, cover, outputs) for var in results[1:])]

        atoms = [source.var, *(each.atom for each in (*self.given, *self.scales, *self.biases))]
        new = _spliced(eqns[-1], call, atoms, results)
        new = notes.written_out(
            new,
            layouts.shape_of(source.frame.layout),
            self.x.aval.dtype,
            is_frozen and not options.implementation,
        )
        _check(graph.exchange(graph.in_order(region)[0], region, new))

    def _has_parameters(self) -> bool:
        return bool(self.scales or self.biases or self.offset or self.factor != 1)

    def _names(self, marks: Sequence[core.JaxprEqn]) -> Iterator[tuple[str, str]]:
        """A checkpoint's names pass to what the backward keeps in their values' place."""
        for eqn in marks:
            value = self.reader.known[eqn.outvars[0]]
            if internals.kind(eqn) is Kind.NAME:
                if value.has(_X.skeleton) and value.has(INV_STD):
                    raise UnreadableError("a value inside it is named for a checkpoint")
                yield "x" if value.has(_X.skeleton) else "statistics", eqn.params["name"]

    def _finished(
        self, value: _Values, y: jax.Array, layout: Layout, marks: Sequence[core.JaxprEqn]
    ) -> jax.Array:
        """The norm takes its scale and bias in later, as it would any neighbours."""
        for scale in self.scales:
            y *= scale.placed(value, layout, y.dtype)
        y = y if self.factor == 1 else y * self.factor
        for bias in self.biases:
            y += bias.placed(value, layout, y.dtype)
        y = (y + self.offset if self.offset else y).astype(self.end.aval.dtype)
        for eqn in marks:
            marked = self.reader.known[eqn.outvars[0]]
            if internals.kind(eqn) is Kind.CONSTRAIN and marked.has(_X.skeleton):
                (y,) = internals.bind(eqn, layouts.moved(y, layout, marked.layouts[_X]))
                layout = marked.layouts[_X]
        y = layouts.moved(y, layout, self.reader.known[self.end].layouts[_X])
        return vary(y, self.end.aval.manual_axis_type.varying)


class _Source(NamedTuple):
    """Where the kernels' x comes from."""

    var: Any
    layout: Layout
    frame: Frame

    def x(self, value: _Values) -> jax.Array:
        return layouts.moved(value(self.var), self.layout, self.frame.layout)

    def moment(self, reader: Reader, var: Any, cover: Any, outputs: Arrays) -> jax.Array:
        """A value that the program derived from x's moments, from those of the kernels."""
        atoms = {Key(MEAN, cover): outputs.mean, _VAR: outputs.var}
        terms: list[Any] = [
            math.prod(map(atoms.__getitem__, term), start=number)
            for term, number in (_in_moments(reader, var, cover) or {}).items()
        ]
        total = functools.reduce(jnp.add, terms).astype(var.aval.dtype)
        total = layouts.moved(total, self.frame.statistics, reader.known[var].layouts[_X])
        return vary(total, var.aval.manual_axis_type.varying)


def written_at(graph: Graph, reader: Reader, x: Any, end: Any) -> Written | None:
    """None unless this value is a norm of x."""
    form, placings = reader.known[end]
    leading = [atoms for atoms in form if _X in atoms]
    if end.aval.size != x.aval.size or len(leading) != 1 or not (factor := form[leading[0]]):
        return None
    factors = tuple(atom for atom in leading[0] if atom.skeleton in (INV_STD, OPERAND))
    if [atom.skeleton for atom in factors].count(INV_STD) != 1:
        return None

    def operand(key: Key, number: float = 1.0) -> Operand:
        axes = zip(placings[key], placings[_X], strict=True)
        pairs = [pair for own, of_x in axes for pair in layouts.paired(own, of_x) if pair[0].stride]
        runs = tuple(of_x for _, of_x in sorted(pairs, key=lambda pair: -pair[0].stride))
        return Operand(reader.operands[int(key.numbers[0])], runs, number)

    root, scales = factors[0], factors[1:]
    deviation: Form = {(_X,): 1.0}
    given: tuple[Operand, ...] = ()
    if root.numbers[0] == GIVEN:
        terms = (atoms for atoms in form if root in atoms and _X not in atoms)
        term = next(terms, ())
        means = [atom for atom in term if atom.skeleton == OPERAND and atom not in scales]
        if len(means) != 1:
            return None
        deviation[means[0],] = form[term] / factor
        given = operand(means[0], -form[term] / factor), operand(Key(OPERAND, (0,)))
    elif root.numbers[1]:
        deviation[Key(MEAN, root.numbers[:1]),] = -1.0
    rest = {a: n for a, n in form.items() if [each.skeleton for each in a] in ([], [OPERAND])}
    if not reader.same(form, forms.product(deviation, {factors: factor}) | rest):
        return None
    biases = tuple(operand(atoms[0], number) for atoms, number in rest.items() if atoms)
    parameters = tuple(map(operand, scales)), biases, rest.get((), 0.0)
    return Written(graph, reader, x, end, root, given, factor, *parameters)


def _in_moments(reader: Reader, var: Any, cover: Any) -> Form | None:
    """A value as a polynomial in the mean and the variance, if it is one."""
    mean, square = Key(MEAN, cover), Key(MEAN_SQUARE, cover)
    meanings: dict[Key, Form] = {mean: {(mean,): 1.0}, square: {(_VAR,): 1.0, (mean, mean): 1.0}}
    form = reader.known[var].form
    atoms = {atom for term in form for atom in term}
    if not atoms or not atoms <= meanings.keys():
        return None
    factors: list[list[Form]] = [[{(): n}, *map(meanings.__getitem__, t)] for t, n in form.items()]
    products = (functools.reduce(forms.product, each) for each in factors)
    result = forms.total(term for each in products for term in each.items())
    result = without_zeros({a: n for a, n in result.items() if a})
    return (result | {a: n for a, n in form.items() if not a}) if result else None


def _derived_from(norm: Written, source: _Source, options: Options) -> Callable[[], None]:
    """Finds the moments of x behind given statistics. Calling the result gives them a kernel."""
    graph, reader = norm.graph, Reader(norm.graph, norm.x)
    queue, found = [each.atom for each in norm.given], []
    size = views.rough_size(norm.x.aval.shape)
    for var in itertools.islice(queue, _SEARCHED):
        if reader.can_read(var) and reader.read(var).has(MEAN, MEAN_SQUARE):
            found.append(var)
        elif (eqn := graph.producer(var)) and views.rough_size(var.aval.shape) < size:
            queue += [each for each in variables(eqn.invars) if each not in queue]
    atoms = [a for var in found for term in reader.known[var].form for a in term]
    cover = next((atom.numbers for atom in atoms if atom.skeleton == MEAN_SQUARE), None)
    found = [var for var in found if cover and _in_moments(reader, var, cover)]
    if not found:
        raise UnreadableError
    over = reader.cover(Key(MEAN, cover or ()))
    if over.runs != layouts.joined(layouts.checked(norm._covered())):
        raise UnreadableError
    eqns = {
        e for var in found for e in graph.between({norm.x}, var) if e.outvars[0] in reader.known
    }
    ordered = graph.in_order(e for e in eqns if reader.known[e.outvars[0]].layouts)
    if any(internals.kind(eqn) is Kind.NAME for eqn in ordered):
        raise UnreadableError("a value inside it is named for a checkpoint")
    _check(rule.for_equations(ordered, ordered[-1], norm.x, norm.x))

    def exchange() -> None:
        own = [v for e in ordered for v in e.outvars if _in_moments(reader, v, cover)]
        present = [eqn for eqn in ordered if eqn in graph.places]
        region = graph.serving_only(own, present)
        results = [v for v in own if graph.producers[v] in region]
        results = [var for var in results if graph.is_used_outside(var, region)]

        def call(value: _Values) -> list[jax.Array]:
            chosen = options.replace(peers=_peers(over))
            outputs = primitive.bind("moments", chosen, Arrays(x=source.x(value)))
            return [source.moment(reader, var, cover, outputs) for var in results]

        new = _spliced(ordered[-1], call, [source.var], results)
        graph.exchange(graph.in_order(region)[0], region, new)

    return exchange


def _peers(cover: Cover) -> Peers | None:
    return Peers(cover.names, cover.groups) if cover.names else None


def _check(objection: str | None) -> None:
    if objection:
        raise UnreadableError(objection)


def _spliced(*arguments: Any) -> list[core.JaxprEqn]:
    try:
        return replacement.spliced(*arguments)
    except replacement.UnfitError as error:
        raise UnreadableError(str(error)) from None
