"""A handler that is called directly with something wrong returns an error."""

import jax
import numpy as np
import pytest
from backends import BACKENDS, parameters

from jaxnorm._core.roles import KINDS
from jaxnorm._kernels.ffi import role_mask

F32 = np.float32
X, ROW = ((4, 3, 8, 1), F32), ((1, 8), F32)
STATISTICS = dict.fromkeys(("count", "mean", "var"), ROW)
PULLBACK = {"x": X, "dy": X, "scale": ROW, "mask": ((4, 3, 1), bool), **STATISTICS}
CALLS = {
    "forward": (
        {"x": X, "residual": X, "scale": ROW, "bias": ROW, "mask": ((4, 3, 1), bool)},
        {"y": X, "signs": ((12,), np.uint8), **STATISTICS, "mean_error": ROW},
    ),
    "backward": (
        PULLBACK | {"mean_error": ROW},
        {"dx": X, "dresidual": X, "dscale": ((4, 8), F32)},
    ),
    "moments": ({"x": X}, STATISTICS),
    "apply": ({"x": X, **STATISTICS}, {"y": X}),
    "backward_reduce": (PULLBACK, {"grad_sum": ((4, 8), F32), "grad_dot": ((4, 8), F32)}),
    "backward_apply": (PULLBACK | {"dmean": ROW, "dvar": ROW}, {"dx": X}),
}
LINES, EACH = ((4, 3, 8), F32), ((12, 1), F32)
HALF_LINES = (LINES[0], np.float16)
OF_LINES = dict.fromkeys(("count", "mean", "var", "mean_error"), EACH)
ROW_PULLBACK = {"x": LINES, "dy": LINES, "scale": ROW, "mask": (LINES[0], bool)}
CALLS |= {
    "forward on rows": (
        {"x": LINES, "addend": LINES, "residual": LINES, "scale": ROW, "bias": ((4, 8), F32)},
        {"y": LINES, "total": LINES, **OF_LINES},
    ),
    "backward on rows": (
        ROW_PULLBACK | {"dtotal": LINES},
        {"dx": LINES, "dscale": ROW, "dbias": ROW},
    ),
    "moments on rows": ({"x": LINES}, OF_LINES),
    "apply on rows": ({"x": LINES, **OF_LINES}, {"y": LINES}),
    "backward_reduce on rows": (ROW_PULLBACK | OF_LINES, {"dmean": EACH, "dvar": EACH}),
    "backward_apply on rows": (
        ROW_PULLBACK | OF_LINES | {"dmean": EACH, "dvar": EACH},
        {"dx": LINES},
    ),
}
ADDEND = {"dy_addend": X, "signs": ((12,), np.uint8)}
HALF = (X[0], np.float16)
HALVES = dict.fromkeys(("x", "dx", "dy", "dy_addend", "dresidual"), HALF)


# The checks do not depend on the variant.
@pytest.fixture(params=parameters(lambda b: b.kind != "xla" and len(b.marks) == 1))
def call(request):
    kernels = request.param.kernels()

    def run(op, changes=(), **attributes):
        changes = dict(changes)
        inputs, outputs = CALLS[op]
        if kernels.workspace_bytes:
            outputs = outputs | {"workspace": ((1 << 16,), np.uint8)}
        if changes.get("dresidual"):
            outputs = outputs | {"dresidual": X}
        inputs = inputs | {k: v for k, v in changes.items() if k not in outputs}
        outputs = outputs | {k: v for k, v in changes.items() if k in outputs}
        inputs, outputs = ({k: s[k] for k in KINDS if s.get(k)} for s in (inputs, outputs))
        defaults = {"inputs": role_mask(inputs), "outputs": role_mask(outputs)}
        defaults |= {"sample_axes": 1, "channel_axis": 2, "activation": 1}
        defaults |= {"epsilon": 1e-5}
        if op.endswith("on rows"):
            defaults |= {"sample_axes": 2, "rows": 1, "groups": 1}
        types = [jax.ShapeDtypeStruct(*output) for output in outputs.values()]
        attributes = {
            k: np.array(v)[()] for k, v in (defaults | attributes).items() if v is not None
        }
        with request.param.active():
            results = jax.ffi.ffi_call(kernels.prefix + op.split()[0], types)(
                *(np.ones(*array) for array in inputs.values()), **attributes
            )
        return jax.block_until_ready(results)

    return run


def refused(message):
    # JAX raises one or the other, depending on whether the call was dispatched asynchronously.
    return pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message)


@pytest.mark.parametrize("op", CALLS)
def test_every_array_s_shape_and_type_is_checked(call, op):
    assert np.isfinite(call(op)[0]).all()
    for name, (shape, dtype) in (CALLS[op][0] | CALLS[op][1]).items():
        short = (*shape[:-2], shape[-2] - 1, shape[-1]) if len(shape) > 2 else (*shape[:-1], 3)
        wrongs = [(shape, np.int32), ((*shape, 1), dtype), (short, dtype)]
        for wrong in wrongs[: 1 if "moments" in op and name == "x" else 3]:  # any shape will do
            with refused(f"jaxnorm_{op.split()[0]}: "):
                call(op, {name: wrong})


@pytest.mark.parametrize(
    ("op", "changes", "attributes", "message"),
    [
        ("forward", {"x": None}, {}, "input x is missing"),
        ("forward", {"var": None}, {}, "output var is missing"),
        ("forward", {"dy": X}, {}, "dy is not an input"),
        ("forward", {"pre_bias": ROW}, {}, "pre_bias needs statistics for each sample"),
        ("forward", {"scale": ((3, 8), F32)}, {}, "axis 0 of scale must divide 4, got 3"),
        ("forward", {"scale": ((0, 8), F32)}, {}, "must divide 4, got 0"),
        ("forward", {}, {"activation": 2}, "signs serve only"),
        ("forward", {}, {"activation": 7}, "signs serve only"),
        ("moments", {"x": ((4, 0, 8, 1), F32)}, {}, "x must not be empty"),
        ("backward", {"dscale": ROW}, {}, "a gradient row each"),
        ("backward", {"signs": ((12,), np.uint8), "residual": X}, {}, "signs replace"),
        ("backward", {"dy_addend": X}, {}, "dy_addend needs ReLU, signs and dresidual"),
        ("backward", ADDEND, {"activation": 3}, "dy_addend needs ReLU"),
        ("backward", ADDEND | {"dresidual": None}, {}, "dy_addend needs ReLU"),
        ("backward", ADDEND | {"dy_addend": HALF}, {}, "dy_addend has the wrong element type"),
        ("backward", ADDEND | {"dy_addend": ROW}, {}, "dy_addend must have shape"),
        ("backward", ADDEND | HALVES | {"dresidual": X}, {}, "in the type of x"),
        ("backward", ADDEND | HALVES | {"dy": X, "dy_addend": X}, {}, "in the type of x"),
        ("backward_reduce", ADDEND, {}, "dy_addend needs ReLU"),
        ("backward_reduce", {"dresidual": X}, {}, "dresidual only with dy_addend"),
        ("backward_apply", ADDEND, {}, "dy_addend is not an input"),
        ("backward_apply", {"dvar": None}, {}, "come together"),
        ("backward_apply", {"count": None}, {}, "need count"),
        ("moments", {"x": ((4, 8), F32)}, {}, "channel_axis must be an axis of x"),
        ("apply", {}, {"sample_axes": 3}, "behind the sample axes"),
        ("apply", {}, {"sample_axes": -1}, "behind the sample axes"),
        ("apply", {}, {"activation": 10}, "activation is unknown"),
        ("apply", {}, {"epsilon": -1.0}, "epsilon must not be negative"),
        ("apply", {}, {"epsilon": np.nan}, "epsilon must not be negative"),
        ("apply", {}, {"epsilon": 1}, "epsilon is missing or has the wrong type"),
        ("apply", {}, {"epsilon": None}, "epsilon is missing or has the wrong type"),
        ("apply", {}, {"slope": 1}, "slope is missing or has the wrong type"),
        ("apply", {}, {"slope": np.inf}, "slope must be finite"),
        ("apply", {}, {"slop": 0.2}, "an attribute is unknown"),
        ("apply", {}, {"inputs": 1}, "does not name 4 arrays"),
        ("apply", {}, {"outputs": -1}, "unknown bits"),
        ("forward", {"addend": X}, {}, "addend is not an input"),
        ("forward on rows", {"total": None}, {}, "addend and total come together"),
        ("forward on rows", {"pre_bias": ROW}, {}, "pre_bias is not an input"),
        ("forward on rows", {"scale": ((3, 8), F32)}, {}, "rows must nest"),
        ("forward on rows", {}, {"rows": 3}, "the kind of rows is unknown"),
        ("forward on rows", {}, {"groups": 3}, "groups must divide the channels"),
        ("forward on rows", {}, {"groups": 0}, "groups must divide the channels"),
        ("forward on rows", {}, {"groups": None}, "groups is missing"),
        ("backward on rows", {"dy": HALF_LINES, "dy_addend": LINES}, {}, "dy in the type of x"),
        ("backward_reduce on rows", {"dy_addend": LINES}, {}, "dy_addend is not an input"),
        ("backward on rows", {"mean": EACH}, {}, "mean is not an input"),
        ("backward on rows", {"scale": ((4, 8), F32)}, {}, "needs a row of the gradients"),
    ],
)
def test_inconsistent_call(call, op, changes, attributes, message):
    with refused(message):
        call(op, changes, **attributes)


@pytest.mark.parametrize("variant", [0, 3, 99])
def test_the_instruction_set_or_tier_that_an_older_export_holds_is_ignored(call, variant):
    np.testing.assert_equal(*(np.asarray(call("apply", variant=v)[0]) for v in (variant, None)))


@pytest.mark.parametrize("call", BACKENDS[:1], indirect=True)
def test_the_cpu_kernels_refuse_an_addend(call):
    with refused("only the CUDA kernels take dy_addend"):
        call("backward", ADDEND)
