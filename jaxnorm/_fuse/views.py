"""What may lie between a norm and its neighbours: reshapes, transposes, casts and marks."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.extend import core

from jaxnorm._core import internals
from jaxnorm._core.internals import Kind
from jaxnorm._core.shapes import FLOAT_TYPES

KINDS = (Kind.TRANSPOSE, Kind.RESHAPE, Kind.SQUEEZE, Kind.BROADCAST)
MARKS = (Kind.NAME, Kind.CONSTRAIN)  # these tell JAX or XLA something of a value, and change none


class View(NamedTuple):
    source: Any  # the two types
    target: Any
    permutation: tuple[int, ...] | None  # None for a reshape
    mark: core.JaxprEqn | None = None

    @property
    def name(self) -> str | None:
        """The one that `checkpoint_name` gives here."""
        is_name = self.mark and internals.kind(self.mark) is Kind.NAME
        return self.mark.params["name"] if self.mark and is_name else None

    def inverse(self) -> "View":
        inverse = self.permutation and tuple(map(int, np.argsort(self.permutation)))
        return View(self.target, self.source, inverse, self.mark)

    def axis(self, source_axis: int) -> int | None:
        """Where an axis goes, if it stays whole."""
        if self.permutation:
            return self.permutation.index(source_axis)

        def extents(shape: Sequence[int]) -> list[tuple[int, int]]:
            return [(math.prod(shape[:i]), size) for i, size in enumerate(shape)]

        extent, targets = extents(self.source.shape)[source_axis], extents(self.target.shape)
        return targets.index(extent) if extent in targets else None


def of(eqn: core.JaxprEqn) -> View | None:
    kind = internals.kind(eqn)
    if kind not in KINDS or len(eqn.invars) != 1:
        return None
    source: Any = eqn.invars[0].aval
    target: Any = eqn.outvars[0].aval
    if kind is Kind.TRANSPOSE:
        return View(source, target, tuple(eqn.params["permutation"]))
    if kind is Kind.BROADCAST:
        dims = list(eqn.params["broadcast_dimensions"])
        in_order = dims == sorted(dims)
    else:
        in_order = kind is Kind.SQUEEZE or eqn.params["dimensions"] is None
    return View(source, target, None) if in_order and source.size == target.size else None


def through(eqn: core.JaxprEqn) -> View | None:
    """The same, or a mark."""
    if internals.kind(eqn) in MARKS:
        return View(eqn.invars[0].aval, eqn.outvars[0].aval, None, eqn)
    return of(eqn)


def is_cast(eqn: core.JaxprEqn) -> bool:
    atoms: list[Any] = [*eqn.invars, *eqn.outvars]
    is_conversion = internals.kind(eqn) is Kind.CAST
    return is_conversion and all(atom.aval.dtype in FLOAT_TYPES for atom in atoms)


def width(atom: Any) -> int:
    return atom.aval.dtype.itemsize


def is_widening(eqn: core.JaxprEqn) -> bool:
    """From a half type to float32, in which the kernels compute anyway."""
    return is_cast(eqn) and width(eqn.invars[0]) < width(eqn.outvars[0]) <= 4


def rough_size(shape: Sequence[Any]) -> int:
    """A symbolic size stands for a large one."""
    return math.prod(size if isinstance(size, int) else 1024 for size in shape)


def undoing(views: Sequence[View]) -> list[View]:
    return [view.inverse() for view in reversed(views)]


def follow(views: Iterable[View], axis: int | None) -> int | None:
    for view in views:
        axis = None if axis is None else view.axis(axis)
    return axis


def apply(views: Iterable[View], array: jax.Array, with_names: bool = False) -> jax.Array:
    for view in views:
        _, target, permutation, mark = view
        if mark:
            array = internals.bind(mark, array)[0] if with_names or not view.name else array
        elif permutation:
            array = lax.transpose(array, permutation)
        else:
            sharding = target.sharding if target.sharding.mesh.explicit_axes else None
            array = lax.reshape(array, target.shape, out_sharding=sharding)
    return array
