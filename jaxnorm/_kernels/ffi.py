"""One operation on one device, as an XLA custom call. See xla_ffi/call.h for the other side."""

from collections.abc import Iterable

import jax
import numpy as np

from jaxnorm._core.options import Backend, Op, Options
from jaxnorm._core.roles import KINDS, STATISTICS, Arrays
from jaxnorm._core.shapes import result_types
from jaxnorm._kernels import flattening
from jaxnorm._plain.passes import sum_to


def role_mask(roles: Iterable[str]) -> np.int64:
    return np.int64(sum(1 << list(KINDS).index(role) for role in roles))


def call(
    backend: Backend, op: Op, options: Options, arrays: Arrays, overwrites_dy: bool = False
) -> Arrays:
    on_rows = options.uses_row_kernels(op)
    if on_rows and op == "backward":
        arrays = arrays.without(*STATISTICS)
    if op == "apply":  # the mask matters only to its derivative
        arrays = arrays.without("mask")
    view = (flattening.RowView if on_rows else flattening.View)(op, options, arrays)
    types = result_types(op, options, arrays)
    outputs = types.map(lambda role, t: jax.ShapeDtypeStruct(view.flat_shape(role), t.dtype))
    if backend.workspace_bytes and (size := view.workspace_bytes(backend)):
        outputs |= Arrays(workspace=jax.ShapeDtypeStruct((size,), np.uint8))
    slope = options.activation.slope if options.activation else None
    aliases = {arrays.roles().index("dy"): outputs.roles().index("dx")} if overwrites_dy else {}
    values = jax.ffi.ffi_call(backend.prefix + op, outputs.values(), input_output_aliases=aliases)(
        *(flattening.flatten(view, *each) for each in arrays.items()),
        inputs=role_mask(arrays.roles()),
        outputs=role_mask(outputs.roles()),
        activation=np.int64(options.activation.code if options.activation else 0),
        epsilon=np.float64(options.epsilon),
        **view.attributes(),
        **({} if slope is None else {"slope": np.float64(slope)}),
    )
    flat = Arrays.of(outputs.roles(), values)
    return types.map(
        lambda role, t: sum_to(getattr(flat, role).reshape(view.full_shape(role)), t.shape)
    )
