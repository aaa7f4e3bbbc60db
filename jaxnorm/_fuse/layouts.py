"""Follows an array's elements through reshapes, transposes and broadcasts.

A layout tells, for each axis of a value, which element of a source array goes with each position.
An axis consists of runs, the outermost first. A step along a run is `stride` steps through the
flattened source. So `[N, C]` has the layout `[(C, N)], [(1, C)]`, whatever shape it is given later.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.extend import core

from jaxnorm._core import internals
from jaxnorm._core.internals import Kind
from jaxnorm._core.walker import UnreadableError

_TANGLED = "its statistics are not applied along the axes that they were taken over"


class Run(NamedTuple):
    stride: int  # 0 where the value is only repeated
    size: Any  # never 1

    @property
    def end(self) -> int:
        # A symbolic size is never split or joined, so any number above 1 can stand for it.
        return self.stride * (self.size if isinstance(self.size, int) else 2)


Layout = tuple[tuple[Run, ...], ...]


def of_source(shape: Sequence[Any]) -> Layout:
    axes, stride = [], 1
    for size in reversed(shape):
        axes.append(() if size == 1 else (Run(stride, size),))
        stride = Run(stride, size).end
    return tuple(reversed(axes))


def shape_of(layout: Layout) -> tuple[Any, ...]:
    return tuple(math.prod(run.size for run in axis) for axis in layout)


def runs(axes: Iterable[Iterable[Run]]) -> list[Run]:
    """Those along which the source changes."""
    return [run for axis in axes for run in axis if run.stride]


def joined(axis: Iterable[Run]) -> tuple[Run, ...]:
    """With as few runs as possible."""
    result: list[Run] = []
    for run in axis:
        if result and result[-1].stride == run.end and isinstance(result[-1].size * run.size, int):
            run = Run(run.stride, result.pop().size * run.size)
        result.append(run)
    return tuple(result)


def _regrouped(axis: Iterable[Run], sizes: Iterable[Any]) -> Layout:
    pending, result = list(joined(axis)), []
    for size in sizes:
        taken = []
        while size != 1:
            run = pending.pop(0)
            if size % run.size != 0:
                if not isinstance(run.size * size, int) or run.size % size:
                    raise UnreadableError(_TANGLED)
                pending.insert(0, inner := Run(run.stride, run.size // size))
                run = Run(inner.end, size)
            taken.append(run)
            size //= run.size
        result.append(tuple(taken))
    return tuple(result)


def paired(first: Sequence[Run], second: Sequence[Run]) -> Iterator[tuple[Run, Run]]:
    """Two layouts of one axis, cut into runs of equal sizes."""
    while first:
        size = second[0].size if first[0].size % second[0].size == 0 else first[0].size
        rest = math.prod(run.size for run in first) // size
        ((a,), first), ((b,), second) = (_regrouped(each, (size, rest)) for each in (first, second))
        yield a, b


def checked(parts: Iterable[Run]) -> list[Run]:
    """These runs from the outermost on, provided that each is independent of the others."""
    ordered = sorted(parts, key=lambda run: -run.stride)
    if any(outer.stride % inner.end for outer, inner in itertools.pairwise(ordered)):
        raise UnreadableError(_TANGLED)
    return ordered


def merged(first: Layout, second: Layout) -> Layout:
    """That of an elementwise result, whose operands have these."""

    def either(a: Run, b: Run) -> Run:
        if a.stride and b.stride and a != b:
            raise UnreadableError(_TANGLED)
        return a if a.stride else b

    axes = zip(first, second, strict=True)
    result = tuple(joined(either(*pair) for pair in paired(joined(a), joined(b))) for a, b in axes)
    checked(runs(result))
    return result


def broadcast(layout: Layout, places: Iterable[int], shape: Sequence[Any]) -> Layout:
    given = dict(zip(places, layout, strict=False))
    return tuple(given.get(i) or (Run(0, n),) * (n != 1) for i, n in enumerate(shape))


def after(eqn: core.JaxprEqn, layout: Layout) -> Layout | None:
    """That of an equation's result, if it only rearranges or repeats its operand."""
    kind, shape = internals.kind(eqn), eqn.outvars[0].aval.shape  # type: ignore[attr-defined]
    if kind is Kind.BROADCAST:
        return broadcast(layout, eqn.params["broadcast_dimensions"], shape)
    if kind is Kind.TRANSPOSE:
        return tuple(layout[i] for i in eqn.params["permutation"])
    if kind is Kind.SQUEEZE or (kind is Kind.RESHAPE and eqn.params["dimensions"] is None):
        return _regrouped(itertools.chain(*layout), shape)
    return None


def cut(layout: Layout, others: Iterable[Run]) -> Layout:
    """With a new run wherever one of the others begins or ends."""
    points = {point for run in others for point in (run.stride, run.end)}

    def pieces(run: Run) -> list[Run]:
        edges = [run.stride, *sorted(p for p in points if run.stride < p < run.end), run.end]
        if len(edges) == 2:
            return [run]
        if any(high % low for low, high in itertools.pairwise(edges)):
            raise UnreadableError(_TANGLED)
        return [Run(low, high // low) for low, high in itertools.pairwise(edges)][::-1]

    return tuple(tuple(piece for run in axis for piece in pieces(run)) for axis in layout)


def is_within(run: Run, others: Iterable[Run]) -> bool:
    return any(other.stride <= run.stride and run.end <= other.end for other in others)


def moved(array: jax.Array, source: Layout, target: Layout, whole: bool = True) -> jax.Array:
    """Rearranges an array. Unless `whole`, an axis along which it is constant gets size 1."""
    have, target = runs(cut(source, runs(target))), cut(target, runs(source))
    if not whole:
        target = tuple(axis if set(axis) & set(have) else () for axis in target)
    want = [run for axis in target for run in axis]
    if have != want:
        array = lax.reshape(array, [run.size for run in have])
        array = lax.transpose(array, [have.index(run) for run in want if run in have])
    if len(have) < len(want):
        places = [i for i, run in enumerate(want) if run in have]
        array = lax.broadcast_in_dim(array, [run.size for run in want], places)
    return lax.reshape(array, shape_of(target))
