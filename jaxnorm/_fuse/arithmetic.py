"""Reads a value as a polynomial in x, its moments over the last axes, and their inverse root.

Every spelling of the variance then has one form, and so has every order of the products. Whatever
else is met, `stop_gradient` and custom derivatives among it, cannot be read.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxnorm._core import forms, internals, walker
from jaxnorm._core.forms import Form, Key
from jaxnorm._core.internals import Kind
from jaxnorm._core.shapes import FLOAT_TYPES, statistics_dtype
from jaxnorm._core.walker import UnreadableError
from jaxnorm._fuse.graph import Graph

_X = Key("x")
# The other atoms' skeletons. The first number of a moment or a root is how many axes it covers.
_MEAN, _MEAN_SQUARE, _STD, _INV_STD, _OPERAND = "mean", "square", "std", "inverse std", "operand"
_MOST_EQUATIONS = 200  # `jnp.var` has about twenty


class Norm(NamedTuple):
    """A value that is `normalized * product of scales + biases`."""

    axes: int  # how many of the last
    centered: bool
    epsilon: float
    scales: list[Any]
    biases: list[Any]  # at most one


class Moments:
    """A `Walker`'s rules for the values that are computed from x."""

    def __init__(self, graph: Graph, x: Any) -> None:
        self._graph, self._shape = graph, x.aval.shape
        self._precision = statistics_dtype(x.aval.dtype)
        self._start = graph.places.get(graph.producer(x), ())  # type: ignore[arg-type]
        self._equations = 0
        self._operands: list[Any] = []
        known: dict[core.Var, Form] = {x: {(_X,): 1.0}}
        self.walker = walker.Walker(self, graph.producers, known)

    def constant(self, value: Any, aval: Any) -> Form:
        return forms.of_number(value, aval)

    def results(self, eqn: core.JaxprEqn, read: Callable[[Any], Form]) -> list[Form]:
        self._equations += 1
        kind, place = internals.kind(eqn), self._graph.places.get(eqn)
        # What is made before x can only be a number.
        is_earlier = place is not None and place < self._start
        if is_earlier and kind not in (Kind.CAST, *forms.PLACING):
            raise UnreadableError
        if eqn.effects or not eqn.invars or self._equations > _MOST_EQUATIONS:
            raise UnreadableError
        if kind is Kind.JIT:
            return walker.results_of(self, internals.called(eqn), list(map(read, eqn.invars)))
        if len(eqn.outvars) != 1:
            raise UnreadableError
        if place is None or kind not in (Kind.MUL, Kind.ADD, Kind.SUB):
            return [self._result(eqn, list(map(read, eqn.invars)))]
        return [self._result(eqn, self._with_operand(eqn, read))]

    def _with_operand(self, eqn: core.JaxprEqn, read: Callable[[Any], Form]) -> list[Form]:
        """The two arguments, of which one may be any array: a scale or a bias."""

        def tried(atom: Any) -> Form:
            try:
                return read(atom)
            except UnreadableError:
                return {}

        arguments = list(map(tried, eqn.invars))
        if all(arguments):
            return arguments
        atoms = {atom.skeleton for form in arguments for term in form for atom in term}
        # A scale may join at any time, but an earlier add would only lead on to the next norm.
        joins = atoms - {_OPERAND} if internals.kind(eqn) is Kind.MUL else atoms & {_STD, _INV_STD}
        # Beside a value that lacks x's rank, an operand's axes would not be x's.
        if not joins or eqn.outvars[0].aval.ndim != len(self._shape):  # type: ignore[attr-defined]
            raise UnreadableError
        self._operands.append(eqn.invars[arguments.index({})])
        return [form or {(Key(_OPERAND, (len(self._operands) - 1,)),): 1.0} for form in arguments]

    def norm(self, var: Any) -> Norm | None:
        form = dict(self.walker.read(var))
        leading = [atoms for atoms in form if _X in atoms]
        if var.aval.shape != self._shape or len(leading) != 1:
            return None
        factors = [atom for atom in leading[0] if atom.skeleton in (_INV_STD, _OPERAND)]
        if [atom.skeleton for atom in factors].count(_INV_STD) != 1:
            return None
        (axes, centered, epsilon), scales = factors[0].numbers, factors[1:]
        deviation: Form = {(_X,): 1.0} | ({(Key(_MEAN, (axes,)),): -1.0} if centered else {})
        expected = forms.product(deviation, {tuple(factors): 1.0})
        bias = next((a for a in form if [each.skeleton for each in a] == [_OPERAND]), ())
        if not self._same(form, expected | ({bias: 1.0} if bias else {})):
            return None
        operands = ([self._operands[int(a.numbers[0])] for a in atoms] for atoms in (scales, bias))
        return Norm(int(axes), bool(centered), epsilon, *operands)

    def _same(self, form: Form, expected: Form) -> bool:
        tolerance = 4 * float(jnp.finfo(self._precision).eps)  # 1 / n may have been rounded
        return form.keys() == expected.keys() and all(
            math.isclose(form[atoms], number, rel_tol=tolerance)
            for atoms, number in expected.items()
        )

    def _result(self, eqn: core.JaxprEqn, arguments: Sequence[Form]) -> Form:
        kind, first, last = internals.kind(eqn), arguments[0], arguments[-1]
        constants = list(map(forms.constant, arguments))
        dtype = eqn.outvars[0].aval.dtype  # type: ignore[attr-defined]
        # With these, `jnp.var` checks its count.
        if kind is Kind.GT and constants[0] is not None and constants[1] is not None:
            return {(): float(constants[0] > constants[1])}
        if kind is Kind.SELECT and constants[0] is not None:
            return arguments[1 + int(constants[0])]
        if kind in forms.PLACING and constants[0] is not None:
            return first

        if dtype not in FLOAT_TYPES:
            raise UnreadableError
        if kind is Kind.CAST and constants[0] is not None:
            with np.errstate(over="ignore"):  # float16 makes 0 of a small epsilon
                return {(): float(np.asarray(constants[0]).astype(dtype))}
        if kind in (Kind.BROADCAST, Kind.RESHAPE) and self._keeps_axes(eqn):
            return first
        if kind is Kind.SUM:
            return self._sum(eqn, first)
        if kind is Kind.MAX and 0 in constants:
            variance = last if constants[0] == 0 else first
            self._root(_STD, variance)  # which is never negative
            return variance
        power = forms.exponent(eqn, constants[-1])
        if power in (0.5, -0.5) and constants[0] is None:
            return self._root(_STD if power == 0.5 else _INV_STD, first)
        if kind is Kind.DIV and constants[1] is None:
            return forms.product(first, _inverse(last))
        return _inverse(first) if power == -1 else forms.polynomial(eqn, arguments)

    def _keeps_axes(self, eqn: core.JaxprEqn) -> bool:
        """Whether it gives a value x's rank with each axis in its place, and so every row's own."""
        source, target = (atom.aval.shape for atom in (eqn.invars[0], eqn.outvars[0]))  # type: ignore[attr-defined]
        if len(target) != len(self._shape):
            return False
        if internals.kind(eqn) is Kind.RESHAPE:
            padded = (*source, *[1] * (len(target) - len(source)))
            return target == padded and eqn.params["dimensions"] is None
        return tuple(eqn.params["broadcast_dimensions"]) == tuple(range(len(source)))

    def _sum(self, eqn: core.JaxprEqn, form: Form) -> Form:
        axes, rank = sorted(eqn.params["axes"]), len(self._shape)
        trailing = axes == list(range(rank - len(axes), rank))
        whole = eqn.invars[0].aval.shape == self._shape  # type: ignore[attr-defined]
        count = math.prod(self._shape[axis] for axis in axes) if trailing else None
        if not (axes and whole and isinstance(count, int) and count):
            raise UnreadableError
        mean, mean_square = (Key(name, (len(axes),)) for name in (_MEAN, _MEAN_SQUARE))

        def summed(atoms: tuple[Key, ...]) -> tuple[Key, ...]:
            power, rest = atoms.count(_X), [atom for atom in atoms if atom != _X]
            if power > 2 or not set(rest) <= {mean, mean_square}:
                raise UnreadableError
            return tuple(sorted([*rest, *[(), (mean,), (mean_square,)][power]]))

        return forms.total((summed(atoms), count * number) for atoms, number in form.items())

    def _root(self, kind: str, form: Form) -> Form:
        """Of a variance or a mean square, plus epsilon."""
        axes = next((a.numbers for term in form for a in term if a.skeleton == _MEAN_SQUARE), ())
        mean = Key(_MEAN, axes)
        epsilon, centered = form.get((), 0.0), (mean, mean) in form
        expected: Form = {(): epsilon, (Key(_MEAN_SQUARE, axes),): 1.0}
        expected |= {(mean, mean): -1.0} if centered else {}
        if not (0 <= epsilon < math.inf and self._same({(): 0.0} | form, expected)):
            raise UnreadableError
        return {(Key(kind, (*axes, centered, epsilon)),): 1.0}


def _inverse(form: Form) -> Form:
    match list(form.items()):
        case [((atom,), 1.0)] if atom.skeleton == _STD:
            return {(Key(_INV_STD, atom.numbers),): 1.0}
    raise UnreadableError
