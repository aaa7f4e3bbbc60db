"""Evaluates a jaxpr's variables on demand, by any rules: as arrays, or as formulas."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, Protocol, TypeVar

from jax.extend import core

from jaxnorm._core import internals

_Value = TypeVar("_Value")


class UnreadableError(Exception):
    """The rules have no value for this variable."""


class Rules(Protocol[_Value]):
    def constant(self, value: Any, aval: Any) -> _Value: ...

    def results(self, eqn: core.JaxprEqn, read: Callable[[Any], _Value]) -> Sequence[_Value]:
        """`read` gives the value of an operand."""


class Walker(Generic[_Value]):
    def __init__(
        self,
        rules: Rules[_Value],
        producers: Mapping[core.Var, core.JaxprEqn],
        known: dict[core.Var, _Value],
    ) -> None:
        self._rules, self._producers, self.known = rules, producers, known

    def read(self, atom: Any) -> _Value:
        if isinstance(atom, core.Literal):
            return self._rules.constant(atom.val, atom.aval)
        if atom not in self.known:
            if (eqn := self._producers.get(atom)) is None:
                raise UnreadableError
            self.known.update(zip(eqn.outvars, self._rules.results(eqn, self.read), strict=True))
        return self.known[atom]


def results_of(rules: Rules[_Value], program: Any, arguments: Sequence[_Value]) -> list[_Value]:
    jaxpr = internals.opened(program)
    known = dict(zip(jaxpr.invars, arguments, strict=True))
    known |= {var: rules.constant(c, var.aval) for var, c in internals.constants(program).items()}
    producers = {var: eqn for eqn in jaxpr.eqns for var in eqn.outvars}
    return list(map(Walker(rules, producers, known).read, jaxpr.outvars))
