"""The calls that the kernels cannot serve, and those that the row kernels do."""

import math

from jaxnorm._core.options import Options
from jaxnorm._core.roles import PARAMETERS, Arrays
from jaxnorm._core.shapes import FLOAT_TYPES, expanded_shapes
from jaxnorm._core.sharding import has_auto_axes, mesh_of
from jaxnorm._kernels import loader

# Up to this many positions, group norm's work on each channel outweighs that on x. With narrower
# vectors than AVX-512's, a CPU's row kernels are faster only on a single position.
_FEW_POSITIONS = 4


def for_y_only(options: Options, arrays: Arrays) -> Options:
    """Those of a forward whose statistics nobody asks for, so that the row kernels may serve."""
    positions = math.prod(arrays.x.shape[axis] for axis in options.reduced)
    is_wide = loader.is_for_gpu([arrays.x]) or loader.has_widest_vectors()
    few = isinstance(positions, int) and positions <= (_FEW_POSITIONS if is_wide else 1)
    few = few and not options.is_row_norm and arrays.pre_bias is None and not options.peers
    return options.replace(few_positions=few, statistics=not (few or options.is_row_norm))


def obstacle(options: Options, arrays: Arrays) -> str | None:
    """Why the kernels cannot serve this call on any platform, if they cannot."""
    x, shapes = arrays.x, expanded_shapes(options, arrays)
    if x.dtype not in FLOAT_TYPES:
        return f"x must be float32, bfloat16, float16 or float64, got {x.dtype}"
    if arrays.epsilon is not None:
        return "epsilon must be a constant, got a traced value"
    if mesh_of(x).manual_axes and has_auto_axes(mesh_of(x)):
        return "a shard_map must leave no mesh axis Auto; make the others Manual or Explicit"
    if options.is_row_norm or not options.centered:
        trailing = options.reduced == tuple(range(-len(options.reduced), 0))
        served = trailing and options.is_row_norm
        return None if served else "the normalized axes must include the features"
    if len(options.features) != 1:
        return f"there must be one channel axis, got {len(options.features)}"
    if shapes.mask is not None and shapes.mask[options.axis] not in (0, 1):
        return f"the mask must have size 1 on the channel axis, got shape {shapes.mask}"
    kept = [i for i in range(-x.ndim, 0) if i != options.axis and i not in options.reduced]
    if kept != list(range(-x.ndim, options.axis))[: len(kept)]:
        return "the axes that are not reduced must lead"
    parameters = shapes.only(*PARAMETERS).values()
    if shapes.pre_bias and any(shape[i] != 1 for shape in parameters for i in options.reduced):
        return "with a pre_bias, a parameter for each sample needs statistics for each sample"
    return None


def refusal(cause: str) -> ValueError:
    return ValueError(
        f"implementation='native' cannot serve this call: {cause}. "
        "Leave implementation unset, so that jaxnorm takes the 'xla' path where it is needed."
    )
