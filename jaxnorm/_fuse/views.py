"""The reshapes and transposes that lie between a norm and its neighbours."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.extend import core

from jaxnorm._core import internals
from jaxnorm._core.internals import Kind

KINDS = (Kind.TRANSPOSE, Kind.RESHAPE, Kind.SQUEEZE, Kind.BROADCAST)


class View(NamedTuple):
    source: Any  # the two types
    target: Any
    permutation: tuple[int, ...] | None  # None for a reshape

    def inverse(self) -> "View":
        inverse = self.permutation and tuple(map(int, np.argsort(self.permutation)))
        return View(self.target, self.source, inverse)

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


def undoing(views: Sequence[View]) -> list[View]:
    return [view.inverse() for view in reversed(views)]


def follow(views: Iterable[View], axis: int | None) -> int | None:
    for view in views:
        axis = None if axis is None else view.axis(axis)
    return axis


def apply(views: Iterable[View], array: jax.Array) -> jax.Array:
    for _, target, permutation in views:
        if permutation:
            array = lax.transpose(array, permutation)
        else:
            sharding = target.sharding if target.sharding.mesh.explicit_axes else None
            array = lax.reshape(array, target.shape, out_sharding=sharding)
    return array
