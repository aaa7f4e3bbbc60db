"""XLA adds no pass over the activations around a call."""

import jax
import pytest
from trial import Trial

import jaxnorm


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize(
    "options",
    [
        {"norm": "batch", "shape": (8, 16, 16, 32), "activation": "relu"},
        {"norm": "batch", "shape": (8, 32, 256), "axis": 1, "mask": "lengths"},
        {"norm": "group", "shape": (1, 2048, 32), "groups": 4, "pre_bias": "sample"},
        {"norm": "group", "shape": (4, 32, 512), "axis": 1, "groups": 4, "out": "float32"},
        {"norm": "instance", "shape": (4, 1, 512, 32), "activation": "silu"},
    ],
    ids=lambda options: str(Trial(**options)),
)
def test_no_temporary_is_as_large_as_x(options, dtype):
    trial = Trial(**options, dtype=dtype)
    operands, dy, _ = trial.problem()
    with jax.default_device(jax.devices("cpu")[0]), jaxnorm.default_implementation("native"):
        compiled = jax.jit(trial.both_ways).lower(operands, dy).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < operands["x"].nbytes / 8
