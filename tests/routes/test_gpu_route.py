"""The numbers on each route that a GPU takes, with the CPU's kernels standing in for its own."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from backends import as_on_a_gpu, targets
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding
from trial import Trial

SHAPE = (4, 4, 6, 16)
TRIALS = [
    Trial("batch", SHAPE),
    Trial("batch", SHAPE, dtype="bfloat16", mask="random", residual="bfloat16"),
    Trial("batch", SHAPE, activation="relu", residual="float32"),
    Trial("batch", SHAPE, dtype="bfloat16", activation="leaky_relu", residual="float32"),
    Trial("batch", (4, 16, 4, 8), axis=1, dtype="float16", activation="relu", residual="float16"),
    Trial("group", SHAPE, groups=4, dtype="bfloat16", pre_bias="sample", mask="lengths"),
    Trial("group", SHAPE, groups=2, activation="silu", pre_bias="sample", scale="sample"),
    Trial("group", SHAPE, groups=4, dtype="float16", out="float32", mean=2e3, mask="lengths"),
    Trial("instance", (2, 4, 2, 8, 8), dtype="bfloat16", activation="leaky_relu"),
    Trial("batch", (4, 3, 5, 16), activation="relu", residual="float32"),  # no whole bytes of signs
]


def convolved(x, axis):
    """x, exactly, out of a convolution."""
    spatial = "DHW"[5 - x.ndim :]
    layout = f"NC{spatial}" if axis == 1 else f"N{spatial}C"
    kernel = jnp.eye(x.shape[axis], dtype=x.dtype).reshape(*[1] * len(spatial), x.shape[axis], -1)
    numbers = layout, f"{spatial}IO", layout
    return lax.conv_general_dilated(
        x, kernel, [1] * len(spatial), "VALID", None, None, numbers, precision="highest"
    )


# What makes dy: each leaves its value as it is.
MAKERS = {
    "convolution": convolved,
    "sum": lambda dy, axis: convolved(dy, axis) + jnp.zeros_like(dy),
    "fusion": lambda dy, axis: jnp.maximum(dy, dy),
}


def step(trial, maker, operands, dy, **options):
    operands = operands | {"x": convolved(operands["x"], trial.axis)}
    return trial.both_ways(operands, MAKERS[maker](dy, trial.axis), **options)


def run(architecture, function, *args):
    """The results, and the kernels that gave them."""
    with jax.default_device(jax.devices("cpu")[0]), as_on_a_gpu(architecture):
        compiled = jax.jit(function).lower(*args).compile()
    return compiled(*args), [name.removeprefix("jaxnorm_") for name in targets(compiled.as_text())]


# One for each route and each way to carry it out. test_choice.py has the choice among them.
ROUTES = [
    (0, 90, "convolution"),
    (0, 75, "fusion"),
    (1, 90, "sum"),
    (2, 90, "sum"),
    (2, 75, "convolution"),
    (3, 75, "fusion"),
    (4, 90, "convolution"),
    (5, 90, "fusion"),
    (6, 75, "sum"),
    (7, 90, "fusion"),
    (8, 90, "convolution"),
    (9, 75, "convolution"),
]
each_route = pytest.mark.parametrize(
    ("trial", "architecture", "maker"), [(TRIALS[i], *rest) for i, *rest in ROUTES], ids=str
)


@each_route
def test_every_route_matches_the_oracle(trial, architecture, maker):
    operands, dy, norm = trial.problem()
    results, kernels = run(architecture, functools.partial(step, trial, maker), operands, dy)
    trial.verify(results, operands, dy, norm)
    # Without an activation XLA does better with the passes that it can fuse.
    first = "forward" if trial.activation else "moments"
    assert kernels == [first, *["backward"] * (first == "forward" or maker == "convolution")]


@pytest.mark.parametrize(
    ("trial", "maker", "kernels"),
    [
        (Trial("layer", SHAPE), "fusion", ["forward", "backward"]),
        (Trial("layer", SHAPE, scale=None, bias=None), "fusion", ["moments"]),
        (Trial("rms", SHAPE, scale=None, bias=None), "convolution", ["moments", "backward"]),
    ],
    ids=str,
)
def test_a_row_norm_with_no_parameters_leaves_xla_what_it_can_fuse(trial, maker, kernels):
    operands, dy, norm = trial.problem()
    results, found = run(90, functools.partial(step, trial, maker), operands, dy)
    trial.verify(results, operands, dy, norm)
    assert sorted(found) == sorted(kernels)


@pytest.mark.parametrize(
    ("term", "architecture", "adds"),
    [
        (lambda a: a, 90, 0),
        (lambda a: a * 1, 90, 1),
        (lambda a: a + jnp.zeros(16, a.dtype), 90, 2),  # the bias is one
        (lambda a: a @ jnp.eye(16, dtype=a.dtype), 90, 0),
        (lambda a: a + jnp.zeros(16, a.dtype), 75, 1),
    ],
    ids=["stored", "gated", "biased", "product", "biased on a T4"],
)
def test_xla_adds_a_term_that_it_computes_anyway(term, architecture, adds):
    trial = Trial("layer", SHAPE, add=True, dtype="bfloat16")
    operands, dy, norm = trial.problem()

    def function(operands, dy):
        return trial.both_ways(operands | {"addend": term(operands["addend"])}, dy)

    trial.verify(run(architecture, function, operands, dy)[0], operands, dy, norm)
    with as_on_a_gpu(architecture):
        text = (
            jax.jit(function)
            .lower(*jax.device_put((operands, dy), jax.devices("cpu")[0]))
            .as_text()
        )
    assert len(targets(text)) == 2
    assert len(re.findall(r"stablehlo.add .*tensor<4x4x6x16xbf16>", text)) == adds


@pytest.mark.parametrize("shape", [SHAPE, (24, 16)])
def test_given_statistics(shape):
    trial = Trial("given", shape, dtype="bfloat16", activation="silu")
    operands, dy, norm = trial.problem()
    results, kernels = run(90, trial.both_ways, operands, dy)
    trial.verify(results, operands, dy, norm)
    assert (
        sorted(kernels)
        == ["apply", "backward_apply", "backward_reduce"][: 1 + 2 * (len(shape) == 2)]
    )


def test_native_means_the_kernels_whatever_the_neighbours():
    trial = TRIALS[0]
    operands, dy, norm = trial.problem()
    function = functools.partial(step, trial, "fusion", implementation="native")
    results, kernels = run(80, function, operands, dy)
    trial.verify(results, operands, dy, norm)
    assert kernels == ["forward", "backward"]


@each_route
def test_with_the_batch_split(trial, architecture, maker):
    axis_type = AxisType.Explicit if architecture == 90 else AxisType.Auto
    operands, dy, norm = trial.problem()
    mesh = Mesh(jax.devices("cpu")[:2], ("d",), axis_types=(axis_type,))

    def split(array):
        spec = jax.P("d") if np.ndim(array) > 1 else jax.P()
        return jax.device_put(array, NamedSharding(mesh, spec))

    with jax.set_mesh(mesh):
        arguments = jax.tree.map(split, (operands, dy))
        results, kernels = run(architecture, functools.partial(step, trial, maker), *arguments)
    trial.verify(results, operands, dy, norm)
    assert "moments" in kernels or "forward" in kernels
