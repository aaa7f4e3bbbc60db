"""The one rule for what may be fused. Each function gives an objection, or None.

Operations may become one equation only if
  1. they have the same context: device, sharding and metadata;
  2. no information that the program threw away comes back;
  3. nothing is narrowed, so what was computed in float64 stays so;
  4. infinities and NaN come out as they would;
  5. the result is no slower.
"""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from jax.extend import core

from jaxnorm._core import forms, internals
from jaxnorm._core.internals import Kind
from jaxnorm._core.options import Options
from jaxnorm._core.roles import Arrays
from jaxnorm._core.shapes import FLOAT_TYPES, holds, statistics_dtype
from jaxnorm._fuse.graph import Graph
from jaxnorm._fuse.matching import BroadcastOperand, Match
from jaxnorm._fuse.views import is_cast

# These can make an infinity of ordinary numbers.
_UNBOUNDED = (Kind.EXP, Kind.EXPM1, Kind.LOG, Kind.LOG1P, Kind.RSQRT, Kind.POW)
_SEARCHED = 32  # equations that lead to a factor
# A parameter for each sample costs the kernels about as much as this many elements of x. Up to
# _FREE_VALUES of them cost less than a call.
_ELEMENTS_PER_VALUE, _FREE_VALUES = 32, 4096


def for_equations(
    eqns: Iterable[core.JaxprEqn], model: core.JaxprEqn, x: Any, result: Any | None
) -> str | None:
    """Clauses 1 to 3, for equations that join `model`, a norm of x, on their way to `result`."""
    precision = statistics_dtype(x.aval.dtype)
    for eqn in (each for outer in eqns for each in internals.all_equations(outer)):
        if not internals.shares_context(eqn, model):
            return "it has another device, sharding or metadata than the norm"
        for dtype in _float_types(eqn.outvars) or _rounds_a_scalar(eqn):
            if not holds(precision, dtype):
                return f"it is computed in {dtype}, and the norm in {precision}"
            if result is not None and not holds(dtype, result.aval.dtype):
                return f"it would lose a rounding to {dtype}"
    return None


def for_neighbours(graph: Graph, norm: core.JaxprEqn, before: Match, after: Match) -> str | None:
    options: Options = norm.params["options"]
    arrays = Arrays.of(norm.params["roles"], norm.invars)
    return (
        for_equations(before.eqns, norm, arrays.x, None)
        or for_equations(after.eqns, norm, arrays.x, after.end)
        or _loses_rounding(options, after)
        or _changes_infinities(graph, options, arrays, after)
        or _is_slower(options, arrays.x.aval.shape, (*before.operands, *after.operands))
    )


def _float_types(atoms: Iterable[Any]) -> list[np.dtype]:
    """Scalars are constants, and have whatever type they were written in."""
    avals = (atom.aval for atom in atoms if getattr(atom.aval, "shape", ()))
    return [aval.dtype for aval in avals if aval.dtype in FLOAT_TYPES]


def _rounds_a_scalar(eqn: core.JaxprEqn) -> list[np.dtype]:
    """The type to which it casts one that is no constant, such as the mean of a whole array."""
    source: Any = eqn.invars[0] if is_cast(eqn) else None
    is_computed = isinstance(source, core.Var) and not source.aval.weak_type  # type: ignore[attr-defined]
    return [eqn.params["new_dtype"]] if is_computed else []


def _loses_rounding(options: Options, after: Match) -> str | None:
    """The norm's own, or one that is meant, since the value is then made wider again."""
    if not holds(options.dtype, after.end.aval.dtype):
        return f"it would lose a rounding to {options.dtype}"
    rounded = None
    for eqn in (each for outer in after.eqns for each in internals.all_equations(outer)):
        types = _float_types([*eqn.invars, *eqn.outvars]) if is_cast(eqn) else []
        if len(types) == 2 and rounded == types[0] and not holds(*types):
            return f"it would lose a rounding to {rounded}"
        if len(types) == 2 and not holds(types[1], types[0]):
            rounded = types[1]
    return None


def _changes_infinities(graph: Graph, options: Options, arrays: Arrays, after: Match) -> str | None:
    """`(n + b) * f` is `n * f + b * f` only if f is finite."""
    # Only the row kernels keep the mean apart from the bias.
    has_bias = arrays.bias is not None or not options.is_row_norm
    for operation, atom, _ in after.operands:
        if operation in (Kind.ADD, Kind.SUB):
            has_bias = True
        elif operation is Kind.DIV and not _is_safe_divisor(graph, atom):
            return "the divisor may be zero"
        elif operation is Kind.MUL and has_bias and _may_be_infinite(graph, atom):
            return "the factor may be infinite"
    return None


def _is_safe_divisor(graph: Graph, atom: Any) -> bool:
    value = graph.known(atom)
    return value is not None and bool(np.all(abs(value) > 1e-30))


def _may_be_infinite(graph: Graph, factor: Any) -> bool:
    """Arrays that come from arguments and products are taken to be finite, as a scale is.

    A lone number may well be infinite, such as the inverse of a temperature.
    """
    if (value := graph.known(factor)) is not None:
        return not np.all(abs(value) < 1e30)
    for atom, eqn in _sources(graph, factor):
        if (value := graph.known(atom)) is not None and not np.isfinite(value).all():
            return True
        if eqn and internals.kind(eqn) is Kind.DIV and not _is_safe_divisor(graph, eqn.invars[1]):
            return True
        for each in internals.all_equations(eqn) if eqn else ():
            divides = each is not eqn and internals.kind(each) is Kind.DIV
            if divides or internals.kind(each) in _UNBOUNDED or (forms.exponent(each, 0) or 0) < 0:
                return True
    return factor.aval.size == 1


def _sources(graph: Graph, atom: Any) -> Iterator[tuple[Any, core.JaxprEqn | None]]:
    """The small arrays that lead to one without a product or a sum, each with its equation."""
    queue = [atom]
    for index, each in enumerate(queue):
        yield each, (eqn := graph.producer(each))
        if eqn and index < _SEARCHED and internals.kind(eqn) not in (Kind.PRODUCT, Kind.SUM):
            queue += eqn.invars


def _is_slower(options: Options, shape: Any, operands: Iterable[BroadcastOperand]) -> str | None:
    """Where x has few positions, parameters for each sample outweigh it."""
    features = {axis + len(shape) for axis in options.features}
    axes = {axis for operand in operands for axis in operand.axes if axis is not None} - features
    # Group norm has coefficients for each sample anyway.
    shared = {axis + len(shape) for axis in options.reduced}
    if not (axes if options.is_row_norm else axes & shared):
        return None
    values, size = math.prod(shape[i] for i in axes | features), math.prod(shape)
    is_known = isinstance(size, int)
    if is_known and values > max(_FREE_VALUES, size / _ELEMENTS_PER_VALUE):
        return "it would be slower, with so few positions for each sample"
    return None
