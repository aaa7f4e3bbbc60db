"""What produces a call's operands, read from the program as far as it has been lowered.

A custom call fixes the layout of its operands, and XLA fuses nothing into it. What that costs on a
GPU depends on these neighbours. A wrong reading costs speed, and never changes a result.
"""

import collections
from typing import Any, NamedTuple

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from jaxnorm._core.roles import Arrays

_SEARCHED = 64  # operations; a norm is seldom more than a few from its convolution
_PRODUCTS = ("stablehlo.convolution", "stablehlo.dot_general")
_BROADCAST = "stablehlo.broadcast_in_dim"
_ARGUMENT = "argument"  # of the whole program
_KERNEL = "_on_backend"  # the function of primitive.py that holds a call


class Neighbours(NamedTuple):
    # The nearest operation upstream that fixes a layout. Neither holds if none is in sight.
    follows_convolution: bool = False  # one whose result has x's order of axes
    is_row_major: bool = False  # a product, or an argument of the program
    is_transposed_product: bool = False  # XLA can have a product write its result in any order
    dtype: str = "f32"  # of that convolution, or else of x
    rank: int = 0  # of that convolution
    dy_is_stored: bool = False  # whatever takes it, XLA writes it to memory
    dy_is_product: bool = False
    dy_is_sum: bool = False
    dy_terms_are_stored: bool = False
    term_is_gated: bool = False  # x or the addend comes from a pass that could add them too
    term_is_biased: bool = False
    term_is_product: bool = False


def _producer(value: Any) -> tuple[str | None, Any]:
    """The name of the operation that makes a value, and the operation."""
    if isinstance(value.owner, ir.Block):
        name = value.owner.owner.attributes
        is_main = "sym_name" in name and ir.StringAttr(name["sym_name"]).value == "main"
        return _ARGUMENT if is_main else None, None
    operation = value.owner.operation
    if operation.name == "sdy.sharding_constraint":
        return _producer(operation.operands[0])
    if operation.name == "stablehlo.case" and len(operation.regions) == 1:  # for one platform
        *_, last = operation.regions[0].blocks[0].operations
        return _producer(last.operands[ir.OpResult(value).result_number])
    return operation.name, operation


def _unreshaped(value: Any) -> Any:
    """A reshape costs nothing, and so does not decide whether a value is in memory."""
    name, operation = _producer(value)
    return _unreshaped(operation.operands[0]) if name == "stablehlo.reshape" else value


def _is_stored(value: Any) -> bool:
    name, operation = _producer(_unreshaped(value))
    if name == "func.call":
        return ir.FlatSymbolRefAttr(operation.attributes["callee"]).value.startswith(_KERNEL)
    return name in (*_PRODUCTS, _ARGUMENT)


def _is_gated(value: Any) -> bool:
    """As by adaLN's gate, a layer scale or dropout."""
    return _producer(value)[0] in ("stablehlo.multiply", "stablehlo.select")


def _is_biased(value: Any) -> bool:
    name, operation = _producer(value)
    operands = operation.operands if name == "stablehlo.add" else ()
    return any(_producer(each)[0] == _BROADCAST for each in operands)


def stored_addends(value: Any) -> tuple[Any, ...]:
    """The two operands of the add that makes a value, if both are in memory anyway; or nothing."""
    name, operation = _producer(_unreshaped(value))
    is_in_reach = name == "stablehlo.add" and operation.parent == value.owner.operation.parent
    if is_in_reach and all(map(_is_stored, operation.operands)):
        return tuple(operation.operands)
    return ()


def _before_reshape(operation: Any, places: tuple[int, ...]) -> tuple[int, ...] | None:
    """Where these axes were, if it splits the batch into runs, or adds or drops axes of size 1."""
    shapes = operation.result.type.shape, operation.operands[0].type.shape
    if len(shapes[0]) > 2 and shapes[0][2:] == shapes[1][1:] and 1 not in shapes[0][:2]:
        return tuple(max(place - 1, 0) for place in places)
    after, before = ([(i, size) for i, size in enumerate(s) if size != 1] for s in shapes)
    if [size for _, size in after] != [size for _, size in before]:
        return None
    moved = {new: old for (new, _), (old, _) in zip(after, before, strict=True)}
    return tuple(map(moved.__getitem__, places)) if moved.keys() >= {*places} else None


def _layout_source(start: Any, axis: int) -> Neighbours | None:
    rank = start.type.rank
    queue = collections.deque([(start, tuple(range(rank)))])  # with where each axis of x is in it
    for _ in range(_SEARCHED):
        if not queue:
            break
        value, places = queue.popleft()
        name, operation = _producer(value)
        if name == "stablehlo.convolution":
            dims = stablehlo.ConvDimensionNumbers(operation.attributes["dimension_numbers"])
            spatial = [place for place in places if place not in (places[0], places[axis])]
            usual = dims.output_feature_dimension, list(dims.output_spatial_dimensions)
            found = Neighbours(True, dtype=str(value.type.element_type), rank=value.type.rank)
            return found if usual == (places[axis], spatial) else None
        if name in ("stablehlo.dot_general", _ARGUMENT):
            if list(places) == sorted(places):
                return Neighbours(is_row_major=True)
            return None if name == _ARGUMENT else Neighbours(is_transposed_product=True)
        if name == "stablehlo.transpose":
            permutation = list(ir.DenseI64ArrayAttr(operation.attributes["permutation"]))
            places = tuple(permutation[place] for place in places)
        if name == "stablehlo.reshape" and (before := _before_reshape(operation, places)):
            queue.append((operation.operands[0], before))
        if name not in (None, "stablehlo.reshape", _BROADCAST):
            alike = (o for o in operation.operands if getattr(o.type, "rank", 0) == value.type.rank)
            queue.extend((operand, places) for operand in alike)
    return None


def of(values: Arrays, axis: int) -> Neighbours:
    """`values` are the operands in the program, and `axis` is that of their channels."""
    x: Any = values.x
    sources = (_layout_source(value, axis) for value in values.only("x", "dy").values())
    found = sorted(filter(None, sources), key=lambda each: each.is_transposed_product)
    source = found[0] if found else Neighbours()
    if not source.follows_convolution:
        source = source._replace(dtype=str(x.type.element_type))
    dy = None if values.dy is None else _producer(_unreshaped(values.dy))[0]
    terms = values.only("x", "addend").values()
    return source._replace(
        dy_is_stored=dy in (*_PRODUCTS, _ARGUMENT),
        dy_is_product=dy in _PRODUCTS,
        dy_is_sum=dy == "stablehlo.add",
        dy_terms_are_stored=values.dy is not None and bool(stored_addends(values.dy)),
        term_is_gated=any(map(_is_gated, terms)),
        term_is_biased=any(map(_is_biased, terms)),
        term_is_product=any(_producer(term)[0] == "stablehlo.dot_general" for term in terms),
    )
