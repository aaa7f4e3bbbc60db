"""A product of bfloat16 operands whose result, and each operand's gradient, can be float32.

JAX rounds the gradient of a bfloat16 operand to bfloat16. Folding subtracts the means' share from
such gradients afterwards, which would leave only the rounding error. Here an operand may come as
float32: it is rounded on its way in, and its gradient is not.
"""

import functools
import string
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad, mlir
from jax.sharding import PartitionSpec

from jaxnorm._core import primitives
from jaxnorm._core.sharding import vary, varying

Subscripts = tuple[str, str, str]  # of the two operands, and of the result


def einsum(subscripts: Subscripts, left: jax.Array, right: jax.Array, dtype: Any) -> jax.Array:
    """Each letter must stand in two of the subscripts, or in all three."""
    operands = (vary(each, varying(left, right)) for each in (left, right))
    return _primitive.bind(*operands, subscripts=subscripts, dtype=jnp.dtype(dtype))[0]


def _value(*operands: jax.Array, subscripts: Subscripts, dtype: Any) -> list[jax.Array]:
    shardings = [jax.typeof(operand).sharding for operand in operands]
    pairs = zip("".join(subscripts[:2]), (*shardings[0].spec, *shardings[1].spec), strict=True)
    split = {letter: entry for letter, entry in pairs if entry}
    mesh = next((each for each in shardings if any(each.spec)), None)
    result = jnp.einsum(
        "{},{}->{}".format(*subscripts),
        *(operand.astype(jnp.bfloat16) for operand in operands),
        preferred_element_type=dtype,
        out_sharding=mesh and mesh.update(spec=PartitionSpec(*map(split.get, subscripts[2]))),
    )
    return [result]


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
    product = functools.partial(einsum, params["subscripts"], dtype=params["dtype"])
    pairs = (tangents[0], primals[1]), (primals[0], tangents[1])
    terms = [product(*pair) for pair in pairs if not any(map(primitives.is_zero, pair))]
    return [product(*primals)], [functools.reduce(jnp.add, terms)]


def _transpose(
    cotangents: Any, left: Any, right: Any, *, subscripts: Subscripts, dtype: Any
) -> Any:
    (cotangent,), (of_left, of_right, of_result) = cotangents, subscripts
    if primitives.is_zero(cotangent):
        return None, None
    if ad.is_undefined_primal(left):
        return einsum((of_result, of_right, of_left), cotangent, right, left.aval.dtype), None
    return None, einsum((of_left, of_result, of_right), left, cotangent, right.aval.dtype)


def _batch(axis: Any, values: Any, dims: Any, *, subscripts: Subscripts, dtype: Any) -> Any:
    if all(dim is None for dim in dims):
        return [einsum(subscripts, *values, dtype=dtype)], [None]  # type: ignore[misc]
    letter = next(each for each in string.ascii_uppercase if each not in "".join(subscripts))
    left, right = (
        letters if dim is None else letters[:dim] + letter + letters[dim:]
        for letters, dim in zip(subscripts, dims, strict=False)
    )
    return [einsum((left, right, letter + subscripts[2]), *values, dtype=dtype)], [0]  # type: ignore[misc]


_primitive = primitives.define("jaxnorm_einsum", _value)
_primitive.def_abstract_eval(
    lambda *avals, **params: jax.make_jaxpr(functools.partial(_value, **params))(*avals).out_avals
)
primitives.register(_primitive, _jvp, _batch, _transpose)
mlir.register_lowering(_primitive, mlir.lower_fun(_value), cacheable=False)
