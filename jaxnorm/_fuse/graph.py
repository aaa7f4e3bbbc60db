"""A jaxpr's equations as a graph in which some can be exchanged for others."""

import collections
import heapq
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jaxnorm._core import forms, internals
from jaxnorm._core.internals import Kind
from jaxnorm._core.shapes import FLOAT_TYPES


def variables(atoms: Iterable[Any]) -> list[core.Var]:
    return [atom for atom in atoms if isinstance(atom, core.Var)]


def is_norm(eqn: core.JaxprEqn) -> bool:
    """Whether it is one of ours that gives y, and not only moments."""
    return internals.kind(eqn) is Kind.NORM and eqn.params["op"] != "moments"


class Graph:
    def __init__(self, program: Any, eqns: Sequence[core.JaxprEqn]) -> None:
        """`eqns` stand for the program's own."""
        self.outputs = set(variables(internals.opened(program).outvars))
        self.constants = internals.constants(program)
        self.producers: dict[core.Var, core.JaxprEqn] = {}
        self.consumers: dict[core.Var, list[core.JaxprEqn]] = collections.defaultdict(list)
        # Tuples, so that there is always room between two.
        self.places: dict[core.JaxprEqn, tuple[int, ...]] = {}
        self._exchanges = itertools.count(1)
        for index, eqn in enumerate(eqns):
            self._add(eqn, (index,))
        self._donors = list(filter(internals.donates, eqns))

    def _add(self, eqn: core.JaxprEqn, place: tuple[int, ...]) -> None:
        self.places[eqn] = place
        self.producers.update(dict.fromkeys(eqn.outvars, eqn))
        for var in variables(eqn.invars):
            self.consumers[var].append(eqn)

    def _remove(self, eqn: core.JaxprEqn) -> None:
        del self.places[eqn]
        for var in variables(eqn.invars):
            self.consumers[var].remove(eqn)

    def in_order(self, eqns: Iterable[core.JaxprEqn]) -> list[core.JaxprEqn]:
        return sorted(eqns, key=self.places.__getitem__)

    def producer(self, atom: Any) -> core.JaxprEqn | None:
        return self.producers.get(atom) if isinstance(atom, core.Var) else None

    def known(self, atom: Any) -> np.ndarray | None:
        """A small constant's value, in float64."""
        if (eqn := self.producer(atom)) and internals.kind(eqn) in (Kind.CAST, *forms.PLACING):
            value = self.known(eqn.invars[0])
            with np.errstate(over="ignore"):
                return None if value is None else value.astype(atom.aval.dtype).astype(np.float64)
        is_literal = isinstance(atom, core.Literal)
        value = atom.val if is_literal else self.constants.get(atom)
        is_array = isinstance(value, jax.Array | np.ndarray) and atom.aval.dtype in FLOAT_TYPES
        is_number = is_literal and (
            atom.aval.dtype in FLOAT_TYPES or atom.aval.dtype in (np.int32, np.int64)
        )
        if isinstance(value, jax.core.Tracer) or not getattr(value, "is_fully_addressable", True):
            return None
        return np.asarray(value, np.float64) if is_number or is_array else None

    def number(self, atom: Any) -> float | None:
        """That of a constant which is only one number."""
        if not isinstance(atom, core.Literal) and atom in self.constants and atom.aval.size != 1:
            return None
        value = self.known(atom)
        return value.item() if value is not None and value.size == 1 else None

    def only_consumer(self, var: core.Var) -> core.JaxprEqn | None:
        consumers = self.consumers[var]
        return consumers[0] if len(consumers) == 1 and var not in self.outputs else None

    def downstream(self, start: core.Var, follow: Callable[[core.Var], bool]) -> Iterator[core.Var]:
        """What is computed from a variable, in order, by way of those that `follow` accepts."""
        waiting = [start]
        seen: set[core.JaxprEqn] = set()
        queue: list[tuple[tuple[int, ...], core.JaxprEqn]] = []
        while True:
            for eqn in {eqn for var in waiting for eqn in self.consumers[var]} - seen:
                seen.add(eqn)
                heapq.heappush(queue, (self.places[eqn], eqn))
            if not queue:
                return
            waiting = list(filter(follow, heapq.heappop(queue)[1].outvars))
            yield from waiting

    def between(self, sources: Collection[core.Var], end: core.Var) -> list[core.JaxprEqn]:
        """The equations that make `end` from these variables, in order."""
        found, pending = set(), [end]
        while pending:
            var = pending.pop()
            if var not in sources and (eqn := self.producers.get(var)) and eqn not in found:
                found.add(eqn)
                pending += variables(eqn.invars)
        return self.in_order(found)

    def is_used_outside(self, var: core.Var, region: Collection[core.JaxprEqn]) -> bool:
        return var in self.outputs or any(eqn not in region for eqn in self.consumers[var])

    def serving_only(
        self, ends: Collection[core.Var], eqns: Sequence[core.JaxprEqn]
    ) -> set[core.JaxprEqn]:
        """Those of these equations, which are in order, of which only `ends` are used elsewhere."""
        region = set(eqns)
        for eqn in reversed(eqns):
            if any(var not in ends and self.is_used_outside(var, region) for var in eqn.outvars):
                region.remove(eqn)
        return region

    def exchange(
        self, anchor: core.JaxprEqn, old: Collection[core.JaxprEqn], new: Sequence[core.JaxprEqn]
    ) -> str | None:
        """Puts `new` where `anchor`, one of `old`, is; or later if it needs a later value.

        What uses its results before that is put off too. Returns why not, if that cannot be.
        """
        made = {var for eqn in new for var in eqn.outvars}
        needed = {var for eqn in new for var in variables(eqn.invars)} - made
        sources = {self.producers[var] for var in needed if var in self.producers}
        place = max(self.places[eqn] for eqn in (anchor, *sources))

        delayed, pending = set(), list(made)
        while pending:
            for eqn in self.consumers[pending.pop()]:
                if self.places[eqn] <= place and eqn not in delayed and eqn not in old:
                    delayed.add(eqn)
                    pending += eqn.outvars
        if delayed & sources:
            return "an operand depends on the norm's own statistics"
        if any(map(internals.has_effects, delayed)):
            return "it would change the order of effects"
        # Any donation counts, since another variable may stand for the same buffer.
        first = min(self.places[eqn] for eqn in old)
        if any(first <= self.places[eqn] <= place or eqn in old for eqn in self._donors):
            return "an operand may be donated meanwhile"
        moved = [*new, *self.in_order(delayed)]

        for eqn in (*old, *delayed):
            self._remove(eqn)
        rank = -next(self._exchanges)  # before whatever was put behind this place earlier
        for index, eqn in enumerate(moved):
            self._add(eqn, (*place, rank, index))
        return None
