"""The shapes and types of an operation's arrays."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxnorm._core.options import Op, Options
from jaxnorm._core.roles import KINDS, PARAMETERS, STATISTICS, Arrays, Kind

Shape = tuple[int, ...]
# Those that the kernels take.
FLOAT_TYPES = tuple(map(np.dtype, (jnp.float32, jnp.bfloat16, jnp.float16, jnp.float64)))


def statistics_dtype(dtype: np.dtype) -> np.dtype:
    """The type in which data of this type is summed and scaled."""
    wide = dtype == np.float64 or jnp.issubdtype(dtype, jnp.complexfloating)
    return dtype if wide else np.dtype(np.float32)


def holds(wide: np.dtype, narrow: np.dtype) -> bool:
    """Whether every value of one float type is also one of another."""
    first, second = jnp.finfo(wide), jnp.finfo(narrow)
    return first.nmant >= second.nmant and first.nexp >= second.nexp


def resized(shape: Shape, axis: int, size: int) -> Shape:
    return tuple(size if i == axis % len(shape) else old for i, old in enumerate(shape))


def packed_shape(shape: Shape) -> Shape:
    """With a bit for each element. Bytes run along the last axis, or on from it if they must."""
    if shape[-1] % 8 == 0 or len(shape) == 1:
        return resized(shape, -1, shape[-1] // 8)
    return *packed_shape((*shape[:-2], shape[-2] * shape[-1])), 1


def reduced_shape(options: Options, shape: Shape) -> Shape:
    """With a value for each channel."""
    return tuple(1 if i in options.reduced else shape[i] for i in range(-len(shape), 0))


def statistics_shape(options: Options, shape: Shape) -> Shape:
    shape = reduced_shape(options, shape)
    return resized(shape, options.axis, shape[options.axis] // options.group)


def channel_shape(options: Options, arrays: Arrays) -> Shape:
    """That of the given statistics, with each group's in all its channels."""
    channels = reduced_shape(options, arrays.x.shape)[options.axis]
    return resized(arrays.mean.shape, options.axis, channels)


def sums_shape(options: Options, arrays: Arrays) -> Shape:
    """The backward sums over every axis along which all the small arrays are constant."""
    parameters = (a.shape for a in arrays.only(*PARAMETERS).values())
    return lax.broadcast_shapes(channel_shape(options, arrays), *parameters)


def omitted_axes(options: Options, role: str, rank: int, x_rank: int) -> list[int]:
    """The axes of x that an operand lacks as users pass it: `[C]`, `[N, C]`, or a short mask."""
    if KINDS[role] is Kind.SCALAR:
        return []
    if KINDS[role] is Kind.MASK or rank == x_rank:
        return list(range(x_rank - rank))
    first = rank - len(options.features)
    return [i for i in range(first, x_rank) if i - x_rank not in options.features]


def expanded_shapes(options: Options, arrays: Arrays) -> Arrays:
    """The shapes that `expanded` gives."""

    def expand(role: str, array: jax.Array) -> Shape:
        omitted, sizes = omitted_axes(options, role, array.ndim, arrays.x.ndim), iter(array.shape)
        return tuple(1 if i in omitted else next(sizes) for i in range(array.ndim + len(omitted)))

    return arrays.map(expand)


def expanded(options: Options, arrays: Arrays) -> Arrays:
    """The operands with x's rank, and the small ones in the statistics' type."""
    small = statistics_dtype(arrays.x.dtype)

    def expand(role: str, array: jax.Array) -> jax.Array:
        if role == "mask":
            array = array.astype(bool)
        elif role in ("count", "var"):
            array = jnp.real(array).astype(jnp.finfo(small).dtype)
        elif KINDS[role] in (Kind.PER_CHANNEL, Kind.PER_GROUP):
            array = array.astype(small)
        return lax.expand_dims(array, omitted_axes(options, role, array.ndim, arrays.x.ndim))

    return arrays.map(expand)


def squeezed(options: Options, results: Arrays) -> Arrays:
    """The results as users get them: the statistics lose the axes that they cover."""
    return results | results.only(*STATISTICS).map(lambda _, a: lax.squeeze(a, options.reduced))


def with_wide_x(arrays: Arrays) -> Arrays:
    """Converts x once, so that the parts of its gradient are added before they are rounded."""
    return arrays | Arrays(x=arrays.x.astype(statistics_dtype(arrays.x.dtype)))


def result_types(op: Op, options: Options, arrays: Arrays) -> Arrays:
    """What an operation returns, as `ShapeDtypeStruct`s. `arrays` may be abstract."""
    x = arrays.x
    small = statistics_dtype(x.dtype)
    results: dict[str, tuple[Shape, np.dtype]] = {}
    if op in ("forward", "apply"):
        results["y"] = x.shape, options.dtype
        if options.signs:
            results["signs"] = packed_shape(x.shape), np.dtype(np.uint8)
    if arrays.addend is not None or options.returns_x:
        results["total"] = x.shape, x.dtype
    if op == "moments" or (op == "forward" and options.statistics):
        results |= dict.fromkeys(STATISTICS, (statistics_shape(options, x.shape), small))
    if op in ("backward", "backward_apply"):
        results["dx"] = x.shape, x.dtype
        if options.dresidual is not None:
            results["dresidual"] = x.shape, options.dresidual
    if arrays.dy_addend is not None and not options.is_row_norm:  # the sum, from either pass
        results["dresidual"] = x.shape, x.dtype
    # A row's sums for each channel would be as large as x.
    finishes_sums = op == "backward_reduce" and options.is_row_norm
    if op == "backward" or finishes_sums:
        results |= {f"d{role}": (a.shape, small) for role, a in arrays.only(*PARAMETERS).items()}
    if finishes_sums:
        results |= dict.fromkeys(("dmean", "dvar"), (arrays.mean.shape, small))
    elif op == "backward_reduce":
        roles = ["grad_sum", "grad_dot", *([] if arrays.pre_bias is None else ["deviation_sum"])]
        results |= dict.fromkeys(roles, (sums_shape(options, arrays), small))
    return Arrays(**{role: jax.ShapeDtypeStruct(*result) for role, result in results.items()})
