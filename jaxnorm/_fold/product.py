"""A convolution or a dense layer, as folding needs to know it."""

import dataclasses
import string
from typing import Any

import jax
from jax import lax
from jax.extend import core

from jaxnorm._core import internals
from jaxnorm._core.internals import Kind
from jaxnorm._core.sharding import vary, varying
from jaxnorm._fold.einsum import Subscripts


@dataclasses.dataclass(frozen=True)
class Pointwise:
    """Of a product that is one matrix at every position."""

    subscripts: Subscripts  # the matrix is "kc"
    weight_axes: tuple[int, int]  # k and c; any others have size 1
    strides: tuple[int, ...]  # for each axis of the input

    def matrix(self, weights: jax.Array) -> jax.Array:
        others = [axis for axis in range(weights.ndim) if axis not in self.weight_axes]
        return lax.squeeze(lax.transpose(weights, (*others, *self.weight_axes)), range(len(others)))

    def used(self, inputs: jax.Array) -> jax.Array:
        """The positions that the strides reach."""
        if set(self.strides) == {1}:
            return inputs
        return lax.slice(inputs, (0,) * inputs.ndim, inputs.shape, self.strides)


@dataclasses.dataclass(frozen=True)
class Product:
    """Equal for equal layers, so that they are traced once."""

    primitive: core.Primitive
    params: tuple[tuple[str, Any], ...]
    weights_index: int  # among the two operands
    weight_axis: int  # that of the output channels
    output_axis: int
    pointwise: Pointwise | None

    @property
    def name(self) -> str:
        return "convolution" if "window_strides" in dict(self.params) else "dense layer"

    @property
    def has_epilogue(self) -> bool:
        """Whether XLA has a GPU add the bias and residual, and take ReLU, in the same call."""
        return dict(self.params).get("feature_group_count") == 1

    def __call__(self, inputs: jax.Array, weights: jax.Array) -> jax.Array:
        pair = (inputs, weights.astype(inputs.dtype))[:: 1 if self.weights_index else -1]
        return self.primitive.bind(*(vary(a, varying(*pair)) for a in pair), **dict(self.params))

    def unstrided(self) -> "Product":
        """For the input that `Pointwise.used` gives."""
        assert self.pointwise
        params = ((k, (1,) * len(v) if k == "window_strides" else v) for k, v in self.params)
        pointwise = dataclasses.replace(self.pointwise, strides=(1,) * len(self.pointwise.strides))
        return dataclasses.replace(self, params=tuple(params), pointwise=pointwise)


def of(eqn: core.JaxprEqn, axis: int) -> Product | None:
    """If the equation's result has its output channels on this axis."""
    by_kind = {Kind.CONVOLUTION: _of_convolution, Kind.PRODUCT: _of_dense}.get(internals.kind(eqn))
    found = by_kind and by_kind(eqn, axis, *(atom.aval.shape for atom in eqn.invars))  # type: ignore[attr-defined]
    if not found:
        return None
    return Product(eqn.primitive, tuple(eqn.params.items()), found[0], found[1], axis, found[2])


def _letters(positions: int, place: int, letter: str) -> str:
    others = string.ascii_lowercase[11:][:positions]  # after k
    return others[:place] + letter + others[place:]


def _of_convolution(eqn: core.JaxprEqn, axis: int, inputs: Any, weights: Any) -> Any:
    params = eqn.params
    source, (c, k, *window), target = params["dimension_numbers"]
    if target[1] != axis or params["batch_group_count"] != 1:
        return None
    ones = (*(weights[i] for i in window), *params["lhs_dilation"], params["feature_group_count"])
    is_padded = any(any(pair) for pair in params["padding"])
    # Only at rank 4 do GPUs keep a convolution's channels last, as a matrix product has them.
    if set(ones) != {1} or is_padded or source != target or len(inputs) != 4:
        return 1, c, None
    strides = dict(zip(source[2:], params["window_strides"], strict=True))
    subscripts = _letters(3, axis, "k"), "kc", _letters(3, axis, "c")
    return 1, c, Pointwise(subscripts, (k, c), tuple(strides.get(i, 1) for i in range(4)))


def _of_dense(eqn: core.JaxprEqn, axis: int, *shapes: Any) -> Any:
    contracted, batch = eqn.params["dimension_numbers"]
    free = [
        (side, i)
        for side, shape in enumerate(shapes)
        for i in range(len(shape))
        if i not in (*contracted[side], *batch[side])
    ]
    if axis < len(batch[0]):
        return None
    side, c = free[axis - len(batch[0])]
    if batch[0] or len(contracted[0]) != 1 or len(shapes[side]) != 2:
        return side, c, None
    positions, (k,) = len(free) - 1, contracted[1 - side]
    subscripts = _letters(positions, k, "k"), "kc", _letters(positions, axis, "c")
    return side, c, Pointwise(subscripts, (1 - c, c), (1,) * (positions + 1))
