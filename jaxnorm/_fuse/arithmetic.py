"""Reads a value as a polynomial in x, its moments, their inverse root, and other arrays.

Every spelling of the variance then has one form, and so has every order of the products. Beside the
polynomial, a layout for each array tells which of its elements meet. Whatever else is met,
`stop_gradient` and custom derivatives among it, cannot be read.
"""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from jaxnorm._core import forms, internals, walker
from jaxnorm._core.forms import Form, Key
from jaxnorm._core.internals import Kind
from jaxnorm._core.shapes import FLOAT_TYPES, statistics_dtype
from jaxnorm._core.walker import UnreadableError
from jaxnorm._fuse import layouts, views
from jaxnorm._fuse.graph import Graph
from jaxnorm._fuse.layouts import Layout, Run

# The atoms' skeletons. The first number of a moment or a root is that of its `Cover`, and that of
# an operand is its place in `Reader.operands`. A row is 1 in its place of a stack, and else 0.
MEAN, MEAN_SQUARE, STD, INV_STD, OPERAND, _ROW = "mean", "square", "std", "1/std", "operand", "row"
X = Key("x")
GIVEN = -1  # in place of a cover, for the root of a variance that is an operand
_STACK = Key("stack")
_MOST_EQUATIONS, _DEEPEST = 200, 40  # `jnp.var` has about twenty
_JOINING = (Kind.MUL, Kind.DIV, Kind.ADD, Kind.SUB, Kind.PRODUCT, Kind.JIT)
_UNCHANGING = (Kind.VARY, *views.MARKS)


class Cover(NamedTuple):
    """What a moment is taken over."""

    runs: tuple[Run, ...] = ()  # of x
    names: tuple[Hashable, ...] = ()  # of mapped axes
    groups: tuple[tuple[int, ...], ...] | None = None

    def holds(self, other: "Cover") -> bool:
        pieces = layouts.runs(layouts.cut((other.runs,), self.runs))
        layouts.cut((self.runs,), other.runs)  # raises if the two are tangled
        if other.names and (other.groups != self.groups or set(other.names) - set(self.names)):
            return False
        return all(layouts.is_within(run, self.runs) for run in pieces)

    def plus(self, other: "Cover") -> "Cover":
        if self.names and other.names and (self.groups or other.groups or self.holds(other)):
            raise UnreadableError("its moments pass through several groups of devices")
        runs = layouts.joined(layouts.checked([*self.runs, *other.runs]))
        return Cover(runs, (*self.names, *other.names), self.groups or other.groups)


class Value(NamedTuple):
    form: Form
    layouts: dict[Key, Layout]  # for x, whose moments share its layout, and for each operand

    def has(self, *skeletons: str) -> bool:
        return any(atom.skeleton in skeletons for term in self.form for atom in term)


class Reader:
    """A `Walker`'s rules for the values that are computed from x.

    `given` is a root whose variance is to be taken as it comes, with that variance and epsilon.
    """

    def __init__(self, graph: Graph, x: Any, given: tuple[Any, Any, float] | None = None) -> None:
        self._graph, self._is_given = graph, given is not None
        self._equations = self._depth = 0
        self._tolerance = 4 * float(jnp.finfo(statistics_dtype(x.aval.dtype)).eps)
        self._unreadable: dict[core.Var, UnreadableError] = {}
        self.operands: list[Any] = []
        self.covers: list[Cover] = []
        self.known = {x: Value({(X,): 1.0}, {X: layouts.of_source(x.aval.shape)})}
        if given:
            root, variance, epsilon = given
            atom = Key(STD if internals.kind(root) is Kind.SQRT else INV_STD, (GIVEN, 1, epsilon))
            self.known[root.outvars[0]] = Value({(atom,): 1.0}, self._operand(variance).layouts)
        self._start = min(graph.places.get(graph.producer(var), ()) for var in self.known)  # type: ignore[arg-type]
        self._walker = walker.Walker(self, graph.producers, self.known)

    def read(self, atom: Any) -> Value:
        if isinstance(atom, core.Literal) or atom in self.known:
            return self._walker.read(atom)
        if self._depth == _DEEPEST:
            raise UnreadableError
        if atom not in self._unreadable:
            self._depth += 1
            try:
                if atom in self._graph.constants and hasattr(atom.aval, "dtype"):
                    return self.constant(self._graph.constants[atom], atom.aval)
                return self._walker.read(atom)
            except UnreadableError as error:
                self._unreadable[atom] = error
            finally:
                self._depth -= 1
        raise self._unreadable[atom]

    def can_read(self, atom: Any) -> bool:
        try:
            return bool(self.read(atom))
        except UnreadableError:
            return False

    def same(self, form: Form, expected: Form) -> bool:
        """But for this reader's own rounding. Any more, times a large mean, could be the result."""
        return form.keys() == expected.keys() and all(
            math.isclose(form[atoms], number, rel_tol=min(self._tolerance, 1e-12))
            for atoms, number in expected.items()
        )

    def _unrounded(self, form: Form) -> Form:
        """Undoes the rounding of n or 1 / n, by scaling the whole value by a few ulp at most."""
        most = max((abs(number) for atoms, number in form.items() if atoms), default=0)
        if not 0 < most < math.inf or not math.isclose(most, round(most), rel_tol=self._tolerance):
            return form
        return {atoms: number / most * round(most) for atoms, number in form.items()}

    def constant(self, value: Any, aval: Any) -> Value:
        return Value(forms.of_number(value, aval), {})

    def results(self, eqn: core.JaxprEqn, read: Callable[[Any], Value]) -> list[Value]:
        self._equations += 1
        kind, place = internals.kind(eqn), self._graph.places.get(eqn)
        # What is made before x can only be a number.
        is_earlier = place is not None and place < self._start
        if is_earlier and kind not in (Kind.CAST, *forms.PLACING):
            raise UnreadableError
        if internals.has_effects(eqn) or not eqn.invars or self._equations > _MOST_EQUATIONS:
            raise UnreadableError
        is_in_call = place is None
        arguments = list(map(read, eqn.invars)) if is_in_call else self._arguments(eqn)
        if kind is Kind.JIT:
            return walker.results_of(self, internals.called(eqn), arguments)
        if kind in (Kind.SLICE, Kind.SPLIT, Kind.UNSTACK):
            return _rows(eqn, arguments[0])
        if len(eqn.outvars) != 1:
            raise UnreadableError
        return [self._result(eqn, arguments)]

    def _arguments(self, eqn: core.JaxprEqn) -> list[Value]:
        """Beside one that comes from x, the others may be any arrays: a scale, a bias or a mean."""
        kind, known = internals.kind(eqn), [self.read(a) for a in eqn.invars if self.can_read(a)]
        # A scale may join at any time, but an earlier add would only lead on to the next norm.
        is_early = kind in (Kind.ADD, Kind.SUB) and not self._is_given
        needed = (STD, INV_STD) if is_early else (STD, INV_STD, X.skeleton, MEAN, MEAN_SQUARE)
        if kind not in _JOINING or not any(value.has(*needed) for value in known):
            return list(map(self.read, eqn.invars))
        return [self.read(a) if self.can_read(a) else self._operand(a) for a in eqn.invars]

    def _operand(self, atom: Any) -> Value:
        """It is taken from before any broadcast, while it is still small."""
        eqn = self._graph.producer(atom)
        if eqn and views.is_widening(eqn):
            return self._operand(eqn.invars[0])
        if eqn and (views.of(eqn) or internals.kind(eqn) is Kind.BROADCAST):
            return _rearranged(eqn, self._operand(eqn.invars[0]))
        if getattr(atom.aval, "dtype", None) not in FLOAT_TYPES:
            raise UnreadableError("it has a mask, or another operand that is not a real float")
        if isinstance(atom, core.Var) and atom in self.known and self.known[atom].has(STD, INV_STD):
            raise UnreadableError  # the norm itself, shuffled
        self.operands.append(atom)
        key = Key(OPERAND, (len(self.operands) - 1,))
        return Value({(key,): 1.0}, {key: layouts.of_source(atom.aval.shape)})

    def _result(self, eqn: core.JaxprEqn, arguments: Sequence[Value]) -> Value:
        kind, first = internals.kind(eqn), arguments[0]
        constants = [forms.constant(each.form) for each in arguments]
        result: Any = eqn.outvars[0].aval
        # With these, `jnp.var` checks its count.
        if kind is Kind.GT and constants[0] is not None and constants[1] is not None:
            return Value({(): float(constants[0] > constants[1])}, {})
        if kind is Kind.SELECT and constants[0] is not None:
            return arguments[1 + int(constants[0])]
        if kind in forms.PLACING and constants[0] is not None:
            return Value(first.form, {})

        if result.dtype not in FLOAT_TYPES or result.size == 0:
            raise UnreadableError
        if kind is Kind.CAST and constants[0] is not None:
            with np.errstate(over="ignore"):  # float16 makes 0 of a small epsilon
                return Value({(): float(np.asarray(constants[0]).astype(result.dtype))}, {})
        if kind in _UNCHANGING:
            return first
        if kind in views.KINDS:
            return _rearranged(eqn, first)
        if kind in (Kind.STACK, Kind.CONCATENATE):
            return _stacked(eqn, arguments)
        if kind in (Kind.SUM, Kind.PSUM, Kind.INVARIANT_PSUM):
            shape = eqn.invars[0].aval.shape  # type: ignore[attr-defined]
            return self._sum(first, shape, eqn.params["axes"], eqn.params.get("axis_index_groups"))
        if kind is Kind.PRODUCT:
            return self._product(eqn, arguments)
        placed = [_placed(each, range(result.ndim), result.shape) for each in arguments]
        return Value(self._elementwise(eqn, [each.form for each in arguments]), _merged(placed))

    def _elementwise(self, eqn: core.JaxprEqn, arguments: Sequence[Form]) -> Form:
        kind, first, last = internals.kind(eqn), arguments[0], arguments[-1]
        constants = list(map(forms.constant, arguments))
        if kind is Kind.MAX and 0 in constants:
            variance = last if constants[0] == 0 else first
            self._root(STD, variance)  # which is never negative
            return variance
        power = forms.exponent(eqn, constants[-1])
        if power in (0.5, -0.5) and constants[0] is None:
            return self._root(STD if power == 0.5 else INV_STD, first)
        if kind is Kind.DIV and constants[1] is None:
            return forms.product(first, _inverse(last))
        try:
            form = _inverse(first) if power == -1 else forms.polynomial(eqn, arguments)
        except UnreadableError:
            raise UnreadableError(f"it passes through {internals.name(eqn)}") from None
        return self._unrounded(form) if kind in (Kind.MUL, Kind.DIV) else form

    def _product(self, eqn: core.JaxprEqn, arguments: Sequence[Value]) -> Value:
        """As `einsum` makes it: a broadcast product, and a sum over further axes behind it."""
        summed, shared = eqn.params["dimension_numbers"]
        operands: list[Any] = [atom.aval for atom in eqn.invars]
        result: Any = eqn.outvars[0].aval
        shape = (*result.shape, *(operands[0].shape[axis] for axis in summed[0]))
        own, placed = iter(range(len(shared[0]), result.ndim)), []
        for value, aval, batch, inner in zip(arguments, operands, shared, summed, strict=True):
            fixed = {axis: i for i, axis in enumerate(batch)}
            fixed |= {axis: result.ndim + i for i, axis in enumerate(inner)}
            places = [fixed[axis] if axis in fixed else next(own) for axis in range(aval.ndim)]
            placed.append(_placed(value, places, shape))
        value = Value(forms.product(*(each.form for each in arguments)), _merged(placed))
        return self._sum(value, shape, range(result.ndim, len(shape))) if summed[0] else value

    def _sum(self, value: Value, shape: Any, axes: Any, groups: Any = None) -> Value:
        """Over positions, and over the devices along any axes that are given by name."""
        positions = [axis for axis in axes if isinstance(axis, int | np.integer)]
        names = tuple(axis for axis in axes if axis not in positions)
        count = math.prod(shape[axis] for axis in positions)
        if value.has(OPERAND) or self._is_given or not isinstance(count, int):
            raise UnreadableError("its sums are weighted or masked" * value.has(OPERAND))
        if groups and (positions or len(set(map(len, groups))) > 1):
            raise UnreadableError("its moments pass through uneven groups of devices")
        count *= len(groups[0]) if groups else lax.axis_size(names) if names else 1
        summed = {k: layouts.runs(each[i] for i in positions) for k, each in value.layouts.items()}
        if summed.get(_STACK):
            raise UnreadableError
        over = Cover(tuple(summed.get(X, ())), names, groups and tuple(map(tuple, groups)))
        terms = without_zeros(value.form).items()
        total = forms.total((self._averaged(atoms, over), count * n) for atoms, n in terms)
        return Value(
            self._unrounded(total),
            {
                key: tuple(axis for i, axis in enumerate(layout) if i not in positions)
                for key, layout in value.layouts.items()
            },
        )

    def _averaged(self, atoms: tuple[Key, ...], over: Cover) -> tuple[Key, ...]:
        def is_constant(atom: Key) -> bool:
            return atom.skeleton == _ROW or (atom != X and self.cover(atom).holds(over))

        fixed, moving = list(filter(is_constant, atoms)), [a for a in atoms if not is_constant(a)]
        match moving:
            case []:
                return atoms
            case [Key("x")] | [Key("x"), Key("x")]:
                skeleton, cover = (MEAN, MEAN_SQUARE)[len(moving) - 1], Cover().plus(over)
            case [atom] if atom.skeleton in (MEAN, MEAN_SQUARE):
                skeleton, cover = atom.skeleton, self.cover(atom).plus(over)
            case _:
                raise UnreadableError("it sums something other than x or its square")
        if cover not in self.covers:
            self.covers.append(cover)
        return tuple(sorted([*fixed, Key(skeleton, (self.covers.index(cover),))]))

    def cover(self, atom: Key) -> Cover:
        return self.covers[int(atom.numbers[0])]

    def _root(self, skeleton: str, form: Form) -> Form:
        """Of a variance or a mean square, plus epsilon."""
        form = without_zeros({(): 0.0} | form)
        cover = next((a.numbers for term in form for a in term if a.skeleton == MEAN_SQUARE), ())
        mean, square = Key(MEAN, cover), (Key(MEAN_SQUARE, cover),)
        epsilon, centered = form[()], (mean, mean) in form
        expected: Form = {(): epsilon, square: 1.0} | ({(mean, mean): -1.0} if centered else {})
        if form.keys() != expected.keys():
            raise UnreadableError("its root is not that of a variance or a mean square")
        if not self.same(form, expected):
            raise UnreadableError("it does not divide by the count, as in an unbiased or L2 norm")
        if not 0 <= epsilon < math.inf:
            raise UnreadableError("its epsilon is negative")
        return {(Key(skeleton, (*cover, centered, epsilon)),): 1.0}


def without_zeros(form: Form) -> Form:
    """A small coefficient stays, since its atoms may be large."""
    return {atoms: number for atoms, number in form.items() if number or not atoms}


def _inverse(form: Form) -> Form:
    match list(form.items()):
        case [((atom,), 1.0)] if atom.skeleton == STD:
            return {(Key(INV_STD, atom.numbers),): 1.0}
    is_shifted = () in form and any(atom.skeleton == STD for term in form for atom in term)
    raise UnreadableError("its epsilon is outside the root" * is_shifted)


def _rearranged(eqn: core.JaxprEqn, value: Value) -> Value:
    moved = {key: layouts.after(eqn, layout) for key, layout in value.layouts.items()}
    if None in moved.values():
        raise UnreadableError
    return Value(value.form, moved)  # type: ignore[arg-type]


def _placed(value: Value, places: Sequence[int], shape: Any) -> dict[Key, Layout]:
    return {key: layouts.broadcast(layout, places, shape) for key, layout in value.layouts.items()}


def _merged(parts: Sequence[dict[Key, Layout]]) -> dict[Key, Layout]:
    keys = dict.fromkeys(key for part in parts for key in part)
    return {k: functools.reduce(layouts.merged, [p[k] for p in parts if k in p]) for k in keys}


def _stacked(eqn: core.JaxprEqn, rows: Sequence[Value]) -> Value:
    """Moments are stacked so that one collective carries them all."""
    shape = eqn.outvars[0].aval.shape  # type: ignore[attr-defined]
    is_stack = internals.kind(eqn) is Kind.STACK
    axis = eqn.params["axis" if is_stack else "dimension"]
    if shape[axis] != len(rows) or any(row.has(_ROW) for row in rows):
        raise UnreadableError
    if not is_stack and any(atom.aval.shape[axis] != 1 for atom in eqn.invars):  # type: ignore[attr-defined]
        raise UnreadableError
    places = [i for i in range(len(shape)) if i != axis or not is_stack]
    stack = layouts.broadcast(layouts.of_source([len(rows)]), [axis], shape)
    terms = (forms.product(row.form, {(Key(_ROW, (i,)),): 1.0}) for i, row in enumerate(rows))
    return Value(
        forms.total(term for form in terms for term in form.items()),
        _merged([*(_placed(row, places, shape) for row in rows), {_STACK: stack}]),
    )


def _rows(eqn: core.JaxprEqn, stack: Value) -> list[Value]:
    """Takes single rows out of a stack."""
    kind, shape = internals.kind(eqn), eqn.invars[0].aval.shape  # type: ignore[attr-defined]
    axes = [i for i, axis in enumerate(stack.layouts.get(_STACK, ())) if layouts.runs([axis])]
    if len(axes) != 1 or stack.layouts[_STACK][axes[0]] != (Run(1, shape[axes[0]]),):
        raise UnreadableError
    axis, unit = axes[0], () if kind is Kind.UNSTACK else (1,)
    expected = (*shape[:axis], *unit, *shape[axis + 1 :])
    if eqn.params.get("axis", axis) != axis or any(v.aval.shape != expected for v in eqn.outvars):  # type: ignore[attr-defined]
        raise UnreadableError
    others = {
        key: (*layout[:axis], *[()] * len(unit), *layout[axis + 1 :])
        for key, layout in stack.layouts.items()
        if key != _STACK
    }

    def row(index: int) -> Value:
        own = Key(_ROW, (index,))
        terms = ((tuple(a for a in atoms if a != own), n) for atoms, n in stack.form.items())
        kept = ((atoms, n) for atoms, n in terms if all(a.skeleton != _ROW for a in atoms))
        return Value(forms.total(kept), others)

    first = eqn.params["start_indices"][axis] if kind is Kind.SLICE else 0
    return [row(first + i) for i in range(len(eqn.outvars))]
