"""Forward mode for a function that has a `custom_vjp`.

JAX linearizes such a function to a map that it can transpose, but not evaluate. This primitive
holds that map. Transposed, it runs the `custom_vjp`'s backward rule. Evaluated, it is the
transpose of that rule, for which the kernels stand in plain JAX.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.interpreters import ad, mlir

from jaxnorm._core import primitives
from jaxnorm._core.roles import Arrays


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _Map:
    """All of the map but the arrays that it saved, which are the first operands."""

    structure: Any
    inputs: Arrays  # types
    outputs: Arrays

    def __repr__(self) -> str:
        return f"{self.inputs.roles()} -> {self.outputs.roles()}"

    def pull_back(self, operands: Sequence[Any], cotangents: Arrays) -> Arrays:
        function = self.structure.unflatten(operands[: self.structure.num_leaves])
        return primitives.pull_back(function, self.inputs, cotangents)


def push_forward(linear: Callable[[Arrays], Arrays], tangents: Arrays, results: Arrays) -> Arrays:
    """The tangents of `results`, by the function that `jax.linearize` returned with them."""
    saved, structure = jax.tree.flatten(linear)
    inputs = tangents.map(lambda _, tangent: jax.typeof(tangent))
    outputs = results.map(lambda _, result: jax.typeof(result).to_tangent_aval())
    values = _primitive.bind(*saved, *tangents.values(), map=_Map(structure, inputs, outputs))
    return Arrays.of(outputs.roles(), values)


def _evaluate(*operands: jax.Array, map: _Map) -> list[jax.Array]:
    tangents = Arrays.of(map.inputs.roles(), operands[map.structure.num_leaves :])
    transposed = functools.partial(map.pull_back, operands)
    return primitives.pull_back(transposed, map.outputs, tangents).values()


def _transpose(cotangents: Sequence[Any], *operands: Any, map: _Map) -> list[jax.Array | None]:
    live = primitives.without_zeros(Arrays.of(map.outputs.roles(), cotangents))
    if not live:
        return [None] * len(operands)
    pulled = [None] * map.structure.num_leaves + map.pull_back(operands, live).values()
    return [p if ad.is_undefined_primal(o) else None for p, o in zip(pulled, operands, strict=True)]


def _jvp(primals: Sequence[jax.Array], tangents: Sequence[Any], *, map: _Map) -> Any:
    return primitives.jvp_of(functools.partial(_evaluate, map=map), primals, tangents)


def _batch(axis: Any, values: Sequence[jax.Array], dims: Sequence[int | None], *, map: _Map) -> Any:
    roles = map.outputs.roles()
    if all(dim is None for dim in dims):
        return _primitive.bind(*values, map=map), [None] * len(roles)

    def mapped(out_axes: list[int | None]) -> Any:
        function = functools.partial(_evaluate, map=map)
        return jax.vmap(function, tuple(dims), out_axes)(*values), out_axes

    try:  # members that share their data and its tangent also share their statistics' tangents
        return mapped([0 if role == "y" else None for role in roles])
    except ValueError:
        return mapped([0] * len(roles))


_primitive = primitives.define("jaxnorm_tangent", _evaluate)
_primitive.def_abstract_eval(lambda *operands, map: map.outputs.values())
primitives.register(_primitive, _jvp, _batch, _transpose)
mlir.register_lowering(_primitive, primitives.in_own_precision(mlir.lower_fun(_evaluate)))
