"""Outputs and gradients against the oracle, on every back end."""

import dataclasses
import itertools

import jax
import numpy as np
import oracle
import pytest
from backends import only
from trial import Trial

pytestmark = [pytest.mark.jax_independent, pytest.mark.numerics]

TYPES = ["float32", "bfloat16", "float16", "float64"]
ACTIVATIONS = [None, "relu", "silu", "leaky_relu"]


def both_layouts(*trials):
    for trial in trials:
        yield trial
        if len(trial.shape) > 2:
            batch, *spatial, channels = trial.shape
            yield dataclasses.replace(trial, shape=(batch, channels, *spatial), axis=1)


def types_and_activations():
    norms = itertools.cycle([("batch", None), ("group", 3), ("instance", None)])
    for dtype, activation in itertools.product(TYPES, ACTIVATIONS):
        norm, groups = next(norms)
        yield Trial(norm, (3, 5, 8, 24), groups=groups, dtype=dtype, activation=activation)


SHAPES = both_layouts(
    *(Trial("batch", (7, 191, c), activation="relu") for c in (1, 2, 3, 10, 17, 65)),
    Trial("batch", (1, 1)),
    Trial("batch", (37, 1030), dtype="bfloat16"),
    Trial("batch", (12, 7, 7, 72), dtype="float16", activation="relu"),
    Trial("batch", (40, 2, 600)),
    Trial("batch", (2, 3, 4, 5, 6, 8)),
    Trial("batch", (4, 40, 40, 40), activation="silu"),
    Trial("group", (1, 32, 32, 48), groups=16),
    Trial("group", (2, 9, 9, 320), groups=32, dtype="bfloat16", activation="silu"),
    Trial("group", (3, 5, 2100), groups=1),
    Trial("group", (2, 5, 2100), groups=7),
    Trial("group", (700, 64), groups=4),
    Trial("group", (1, 150, 150, 6), groups=2),
    Trial("group", (300, 3, 10), groups=5),
    Trial("instance", (5, 7)),
    Trial("instance", (2, 11, 13, 17, 3), activation="leaky_relu"),
    Trial("instance", (1, 70001, 2), dtype="float64"),
)
OTHER_AXES = [
    Trial("batch", (6, 9, 5), axis=0),
    Trial("batch", (3, 4, 10, 5), axis=2, scale="sample"),
    Trial("batch", (2, 2, 2, 10, 24), axis=1, mask="lengths", mean=0.0),
    Trial("batch", (13, 2, 13), axis=1, dtype="bfloat16", mean=1e3, seed=2),  # three values in all
    Trial("batch", (3, 1, 3, 4, 32), axis=1, dtype="bfloat16", mean=0.0, data="ramp"),
    Trial("batch", (4, 24, 31, 3, 2), axis=3, dtype="bfloat16", mean=0.0, data="ramp"),
    Trial("group", (1, 8, 3, 64), groups=1, dtype="bfloat16", mean=1e3, data="outliers", seed=134),
    Trial("group", (3, 9, 12, 5), axis=-2, groups=4),
    Trial("group", (3, 9, 12, 1), axis=2, groups=4, residual="float32", activation="relu"),
]
OPTIONS = both_layouts(
    Trial("batch", (4, 24, 16), scale=None, bias=None, activation="relu"),
    Trial("batch", (4, 24, 16), scale="sample", bias="sample", activation="silu"),
    Trial("batch", (5, 24, 6), scale="row", bias="sample", parameter_dtype="bfloat16"),
    Trial("batch", (9, 16), scale="sample", bias=None),
    Trial("batch", (4, 24, 16), epsilon=0.0, parameter_dtype="float64"),
    Trial("batch", (4, 24, 16), residual="float32"),
    Trial("batch", (9, 40, 24), residual="float32", activation="relu"),
    Trial("batch", (9, 40, 20), residual="float32", activation="relu"),  # no room for signs
    Trial("batch", (5, 21, 13), residual="float32", activation="leaky_relu"),
    Trial("batch", (4, 24, 40), dtype="bfloat16", residual="bfloat16", activation="relu"),
    Trial("batch", (4, 24, 8), dtype="float64", residual="float64", activation="leaky_relu"),
    Trial("batch", (4, 24, 16), dtype="bfloat16", out="float32", activation="relu"),
    Trial("batch", (4, 24, 16), dtype="float16", residual="float32", activation="silu"),
    Trial("batch", (4, 24, 16), dtype="float64", residual="float32", out="float32"),
    Trial("batch", (4, 24, 16), dtype="float16", residual="bfloat16", out="bfloat16"),
    Trial("batch", (4, 24, 16), out="float16", residual="float16", activation="relu"),
    Trial("group", (3, 24, 24), groups=8, residual="float32", activation="relu"),
    Trial("group", (3, 24, 30), groups=3, pre_bias="sample", activation="silu"),
    Trial("group", (3, 24, 30), groups=10, pre_bias="channel", dtype="bfloat16"),
    Trial("group", (3, 24, 16), groups=4, scale="sample", bias="sample", pre_bias="row"),
    Trial("instance", (3, 24, 16), scale="sample", residual="float32", activation="silu"),
    Trial("given", (3, 24, 10), activation="relu", residual="float32"),
    Trial("given", (3, 24, 16), statistics="sample", dtype="bfloat16", activation="silu"),
    Trial("given", (3, 24, 16), scale="sample", dtype="float64", mask="random"),
)
ACTIVATED = both_layouts(
    *(
        trial
        for name in ("gelu", "gelu_exact", "elu", "relu6", "hard_swish", "mish")
        for trial in (
            Trial("batch", (4, 24, 13), activation=name, residual="float32"),
            Trial("group", (3, 24, 16), groups=4, activation=name, dtype="bfloat16"),
        )
    )
)
MASKS = both_layouts(
    Trial("batch", (6, 50, 19), mask="random", activation="relu"),
    Trial("batch", (6, 300, 3), mask="lengths", dtype="bfloat16", activation="silu"),
    Trial("batch", (6, 16, 16), mask="samples", residual="float32", activation="relu"),
    Trial("batch", (2, 9000, 8), mask="sparse", mean=1000.0),
    Trial("batch", (4, 10, 6), mask="lengths", scale="sample", dtype="float64"),
    Trial("group", (6, 50, 24), groups=4, mask="lengths", pre_bias="sample"),
    Trial("group", (6, 9, 24), groups=2, mask="samples", dtype="float16", out="float32"),
    Trial("instance", (5, 70, 9), mask="sparse", activation="leaky_relu"),
)
DATA = both_layouts(
    Trial("batch", (4, 900, 8), mean=1e4),
    # The exact answer, up to a million deviations from zero.
    Trial("batch", (4, 900, 8), mean=1e6, activation="silu"),
    Trial("batch", (2, 9000, 3), mean=-1e6, mask="random"),
    Trial("group", (2, 500, 12), groups=3, mean=1e6, pre_bias="sample"),
    Trial("instance", (3, 70, 17), mean=1e3, std=1e-3, epsilon=0.0),
    Trial("batch", (4, 900, 8), mean=1e9, dtype="float64"),
    Trial("batch", (4, 900, 8), data="ramp"),
    Trial("batch", (4, 900, 8), data="outliers", activation="silu"),
    Trial("instance", (1, 30000, 3), data="outliers", dtype="float64"),
    Trial("batch", (4, 32, 65), mean=0.0, std=1e-3, epsilon=1e-11, data="outliers", seed=3),
    # The mean's rounding error must not be multiplied by an outlier's distance from it.
    Trial("batch", (6, 48, 65, 1), mean=1e3, data="outliers"),
    Trial("batch", (4, 30000, 4), mean=1e3, data="outliers"),
    Trial("group", (1, 30000, 8), groups=4, mean=1e3, data="outliers"),
    # Nor the error of SiLU's slope, where a gradient has one term.
    Trial("batch", (256, 24), activation="silu", scale="sample", mean=0.0, data="outliers"),
    Trial("batch", (4, 90, 8), mean=0.0, std=1e14),
    Trial("batch", (4, 90, 8), mean=0.0, std=1e-12, epsilon=0.0),
    Trial("batch", (4, 90, 8), mean=3e4, std=5e3, dtype="float16"),
    Trial("group", (2, 500, 12), groups=3, mean=-1e3, activation="relu"),
    Trial("group", (2, 500, 12), groups=3, mean=1e3, pre_bias="sample", data="cancelled"),
)
ROWS = [
    *(Trial(norm, (3, 7, 96), dtype=t, add=True) for norm in ("layer", "rms") for t in TYPES),
    *(Trial("layer", (37, width)) for width in (1, 2, 3, 8, 13, 70)),
    Trial("layer", (40,)),
    Trial("layer", (9, 1152), dtype="bfloat16"),
    Trial("layer", (3, 4100), add=True),
    Trial("layer", (2, 140001), data="outliers", mean=1e3),
    Trial("layer", (700, 64), dtype="float16"),
    Trial("rms", (9000, 5), bias=None),
    Trial("rms", (5, 4096), dtype="bfloat16", bias=None, parameter_dtype="bfloat16"),
    Trial("rms", (2, 3, 4, 24), scale=None, bias=None, mean=30.0),
    Trial("layer", (3, 50, 48), scale="sample", bias="sample", dtype="bfloat16", add=True),
    Trial("layer", (19, 6), scale="sample", bias="row"),
    Trial("rms", (2, 600, 60), scale="channel", bias="sample"),
    Trial("layer", (11, 40), out="bfloat16", add=True),
    Trial("rms", (11, 21), out="float16", residual="float32", activation="relu"),
    Trial("layer", (11, 40), dtype="bfloat16", out="float32", residual="float32"),
    Trial("layer", (11, 40), dtype="float16", residual="float16", activation="gelu", add=True),
    Trial("layer", (11, 6), dtype="float64", out="float32", activation="silu"),
    Trial("layer", (4, 9, 32), mask="lengths", dtype="bfloat16"),
    Trial("layer", (30, 3), mask="elements", activation="leaky_relu"),
    Trial("layer", (5, 700), mask="elements", mean=1e3, add=True),
    Trial("rms", (12, 40), mask="elements", dtype="bfloat16"),
    Trial("layer", (12, 300), mean=1e4),
    Trial("layer", (3, 9000), mean=1e6, add=True),
    Trial("layer", (40, 5), mean=-1e6),
    Trial("group", (9, 96), groups=4, mean=1e6),
    Trial("layer", (12, 300), mean=1e9, dtype="float64"),
    Trial("layer", (12, 90), mean=0.0, std=1e14),
    Trial("rms", (12, 90), mean=0.0, std=1e-12, epsilon=0.0),
    Trial("rms", (12, 90), mean=3e4, std=5e3, dtype="float16"),
    Trial("group", (50, 96), groups=12, dtype="bfloat16", activation="relu", residual="bfloat16"),
    Trial("group", (9, 21), groups=7, scale="sample", mask="samples"),
    *both_layouts(
        Trial("group", (9, 2, 2, 320), groups=8, activation="silu", bias="sample"),
        Trial("instance", (40, 2, 2, 58), mask="random"),
    ),
]
TRIALS = [
    *ROWS,
    *both_layouts(*types_and_activations()),
    *SHAPES,
    *OTHER_AXES,
    *OPTIONS,
    *ACTIVATED,
    *MASKS,
    *DATA,
]


def marked(trial):
    """The half types have most of the code that depends on the processor or on JAX."""
    return pytest.param(trial, marks=[pytest.mark.essential] * (trial.dtype == "float16"))


@pytest.mark.parametrize("trial", list(map(marked, TRIALS)), ids=str)
def test_matches_the_oracle(backend, trial):
    trial.check(backend)


def test_the_gradients_of_y_and_of_the_moments_add_up(backend):
    trial = Trial("batch", (4, 24, 16), activation="silu")
    operands, dy, norm = trial.problem()
    dmean, dvar = np.random.default_rng(2).uniform(-30, 30, (2, 16)).astype(np.float32)

    def loss(x):
        y, moments = trial.call(operands | {"x": x})
        return (y * dy).sum() + (moments["mean"] * dmean + moments["var"] * dvar).sum()

    deviation = norm.normalized * norm.std
    expected = norm.values["dx"] + (dmean + 2 * dvar * deviation) / norm.count
    dx = backend.run(jax.grad(loss), operands["x"])
    oracle.assert_within("dx", dx, expected, norm.bounds["dx"])


@only(lambda b: b.kind == "cpu")
@pytest.mark.parametrize(
    "trial",
    [
        Trial("batch", (4100, 512), residual="float32", activation="relu"),
        Trial("batch", (700003, 3), activation="silu"),
        Trial("group", (2, 87400, 24), groups=4, dtype="bfloat16", activation="relu"),
        Trial("batch", (3, 70, 20016), axis=1, dtype="float16", out="float32"),
        Trial("layer", (5500, 768), dtype="bfloat16", add=True),
        Trial("rms", (520, 4096), out="bfloat16", residual="float32", activation="relu"),
        Trial("instance", (5, 7, 30000), axis=1, dtype="float64", residual="float32"),
        # Runs that start anywhere in a cache line.
        Trial("batch", (1750, 1208), residual="float32", activation="relu"),
        Trial("batch", (4200, 1001), dtype="bfloat16", activation="silu"),
        # Too large for its gradients to be kept whole.
        Trial("group", (1, 44000, 96), groups=12, dtype="float16", activation="gelu"),
        Trial("batch", (4, 210, 2501), axis=1, activation="relu"),
        Trial("layer", (2100, 1001), add=True),
    ],
    ids=str,
)
def test_results_that_bypass_the_cache(backend, trial):
    """From 8 MiB on, the CPU kernels use stores that need alignment."""
    trial.check(backend)
