"""A normal form for elementwise functions in a jaxpr, so that two can be told to be the same.

A form is a polynomial in atoms: the input, or another operation applied to forms. It ignores the
order of products, `jit`, and casts between float types. Terms that cancel stay, with a coefficient
of zero, because `(z + c) - c` is a way to round. A `custom_jvp` function is an atom that holds both
its value and its rule, so a straight-through ReLU is no ReLU.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxnorm._core import internals, walker
from jaxnorm._core.internals import Kind
from jaxnorm._core.primitives import keeping_float64
from jaxnorm._core.shapes import FLOAT_TYPES
from jaxnorm._core.walker import UnreadableError


class Key(NamedTuple):
    """A form or an atom as a string, with a # for each of its numbers."""

    skeleton: str
    numbers: tuple[float, ...] = ()


Form = dict[tuple[Key, ...], float]  # each product of atoms, and its coefficient
Z: Form = {(Key("z"),): 1.0}
_TANGENT: Form = {(Key("t"),): 1.0}

_FUNCTIONS = {Kind.ABS, Kind.ERF, Kind.ERFC, Kind.EXP, Kind.EXPM1, Kind.LOG, Kind.LOG1P}
_FUNCTIONS |= {Kind.LOGISTIC, Kind.TANH, Kind.MAX, Kind.MIN, Kind.SELECT, Kind.AND, Kind.OR}
_FUNCTIONS |= {Kind.EQ, Kind.NE, Kind.GE, Kind.GT, Kind.LE, Kind.LT}
PLACING = {Kind.BROADCAST, Kind.VARY, Kind.RESHARD, Kind.CONSTRAIN}  # leave a constant as it is
_MOST_EQUATIONS, _MOST_TERMS, _LONGEST = 300, 16, 4000  # far above any known activation's


def _joined(opening: str, parts: Iterable[Key]) -> Key:
    parts = list(parts)
    skeleton = f"{opening}({','.join(part.skeleton for part in parts)})"
    if len(skeleton) > _LONGEST:
        raise UnreadableError
    return Key(skeleton, tuple(number for part in parts for number in part.numbers))


def canonical(form: Form) -> Key:
    terms = (_joined("*", [*atoms, Key("#", (number,))]) for atoms, number in form.items())
    return _joined("+", sorted(terms))


def _atom(name: str, arguments: Iterable[Form]) -> Form:
    keys = list(map(canonical, arguments))
    return {(_joined(name, sorted(keys) if name in (Kind.MAX, Kind.MIN) else keys),): 1.0}


def total(terms: Iterable[tuple[tuple[Key, ...], float]]) -> Form:
    form: Form = {}
    for atoms, number in terms:
        form[atoms] = form.get(atoms, 0.0) + number
    if len(form) > _MOST_TERMS:
        raise UnreadableError
    return form


def product(left: Form, right: Form) -> Form:
    pairs = itertools.product(left.items(), right.items())
    return total((tuple(sorted(a + b)), m * n) for (a, m), (b, n) in pairs)


def constant(form: Form) -> float | None:
    return form[()] if form.keys() == {()} else None


def of_number(value: Any, aval: Any) -> Form:
    is_real = any(jnp.issubdtype(aval.dtype, kind) for kind in (jnp.floating, jnp.integer, bool))
    if aval.shape or isinstance(value, jax.core.Tracer) or not is_real:
        raise UnreadableError
    return {(): float(np.asarray(value))}


def polynomial(eqn: core.JaxprEqn, arguments: Sequence[Form]) -> Form:
    """The result of an operation that needs no new atom."""
    kind, first, last = internals.kind(eqn), arguments[0], arguments[-1]
    number, dtype = constant(last), eqn.outvars[0].aval.dtype  # type: ignore[attr-defined]
    if kind in PLACING and number is not None:
        return first
    if dtype not in FLOAT_TYPES:
        raise UnreadableError
    if kind in (Kind.CAST, Kind.COPY):
        return first
    if kind in (Kind.NEG, Kind.SUB):
        last = product(last, {(): -1.0})
    if kind is Kind.NEG:
        return last
    if kind in (Kind.ADD, Kind.ADD_TANGENTS, Kind.SUB):
        return total([*first.items(), *last.items()])
    if kind is Kind.MUL:
        return product(first, last)
    if kind is Kind.DIV and number:
        return product(first, {(): 1 / number})
    if kind is Kind.SQRT and number is not None and number >= 0:
        return {(): math.sqrt(number)}
    if (power := exponent(eqn, number)) in (2, 3):
        return functools.reduce(product, [first] * int(power))
    raise UnreadableError


def exponent(eqn: core.JaxprEqn, last_operand: float | None) -> Any:
    """The power to which an equation raises its first operand, or None."""
    powers = {Kind.SQUARE: 2, Kind.SQRT: 0.5, Kind.RSQRT: -0.5, Kind.POW: last_operand}
    kind = internals.kind(eqn)
    return eqn.params["y"] if kind is Kind.INTEGER_POW else powers.get(kind)


def _rule(eqn: core.JaxprEqn, index: int) -> core.ClosedJaxpr:
    """From a `custom_jvp` call's operands, and a tangent of one of them, to its results'."""

    def tangents(operands: list[jax.Array], tangent: jax.Array) -> Any:
        def call(moving: jax.Array) -> Any:
            return internals.bind(eqn, *operands[:index], moving, *operands[index + 1 :])

        return jax.jvp(call, (operands[index],), (tangent,))[1]

    types = [atom.aval for atom in eqn.invars]
    try:
        with keeping_float64(*types):
            return jax.make_jaxpr(tangents)(types, types[index])
    except Exception as error:  # the rule is the user's, and may never have been meant to run
        raise UnreadableError from error


class Elementwise:
    """A `Walker`'s rules for the forms of small elementwise functions."""

    def __init__(self) -> None:
        self.epsilon = 0.0  # of the narrowest type in which a number was written
        self._equations, self._in_rule = 0, False

    def constant(self, value: Any, aval: Any) -> Form:
        if jnp.issubdtype(aval.dtype, jnp.floating):
            self.epsilon = max(self.epsilon, float(jnp.finfo(aval.dtype).eps))
        return of_number(value, aval)

    def results(self, eqn: core.JaxprEqn, read: Callable[[Any], Form]) -> list[Form]:
        self._equations += 1
        kind, program = internals.kind(eqn), internals.called(eqn)
        is_simple = program or (len(eqn.outvars) == 1 and eqn.invars)
        if eqn.effects or not is_simple or self._equations > _MOST_EQUATIONS:
            raise UnreadableError
        arguments = list(map(read, eqn.invars))
        if not program:
            return [_atom(kind, arguments) if kind in _FUNCTIONS else polynomial(eqn, arguments)]
        values = walker.results_of(self, program, arguments)
        # A rule may call its own function, of which only the value then counts.
        if kind is Kind.JIT or self._in_rule:
            return values
        moving = [i for i, argument in enumerate(arguments) if constant(argument) is None]
        self._in_rule = True
        try:
            rules = [walker.results_of(self, _rule(eqn, i), [*arguments, _TANGENT]) for i in moving]
        finally:
            self._in_rule = False
        return [_atom("ruled", forms) for forms in zip(values, *rules, strict=True)]
