"""Counts the global memory that forward plus backward move. With `-s`, prints the counts."""

import dataclasses
import math

import emulator
import jax.numpy as jnp
import pytest
from emulator import Settings, pretending
from kernel_cases import Case, draw, run

pytestmark = [emulator.required, pytest.mark.jax_independent]

# Real layers with fewer samples, on a device with fewer SMs: the planner cuts the same tiles.
LAYERS = {
    "block": Case((2, 16 * 16, 1280, 1), group=40, span=2),
    "cluster": Case((1, 64 * 64, 320, 1), group=10),
    "streaming": Case((1, 32 * 56 * 56, 32, 1)),
}
# In units of x's size: the compulsory reads and writes, and the limit.
ACTIVATION = {"block": (5, 5.2), "cluster": (5, 5.2), "streaming": (8, 8.2)}
ADD_AND_RELU = {"block": (7, 7.3), "cluster": (7, 7.3), "streaming": (10, 10.3)}
TWO_GRADIENTS = {"block": (8, 8.3), "cluster": (8, 8.3), "streaming": (11, 11.3)}


@pytest.mark.parametrize("fused", ["silu", "add and relu", "two gradients"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("tier", LAYERS)
def test_bytes_moved(tier, dtype, fused):
    if fused == "silu":
        options, (compulsory, limit) = {"activation": "silu"}, ACTIVATION[tier]
    else:
        options = {"activation": "relu", "residual": dtype, "signs": True}
        options["dy_addend"] = fused == "two gradients"
        compulsory, limit = (TWO_GRADIENTS if options["dy_addend"] else ADD_AND_RELU)[tier]
    case = dataclasses.replace(LAYERS[tier], dtype=dtype, **options)
    emulator.launches()
    with pretending(Settings(sms=8)):
        run(emulator.backend(emulator.TIERS[tier]), case, draw(case))
    assert [emulator.last_tier(0), emulator.last_tier(1)] == [tier, tier]
    moved = sum(launch.global_bytes for launch in emulator.launches())
    tensors = moved / (math.prod(case.dims) * jnp.dtype(dtype).itemsize)
    print(f"{tier}, {dtype}, {fused}: {tensors:.3f}T")
    assert compulsory <= tensors <= limit
