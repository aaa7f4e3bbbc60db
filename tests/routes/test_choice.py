"""The route that a GPU takes, for each card, neighbourhood and call."""

import jax
import numpy as np
import pytest

from jaxnorm._core.activations import ACTIVATIONS
from jaxnorm._core.options import Card, Options
from jaxnorm._core.roles import Arrays
from jaxnorm._kernels.gpu.neighbours import Neighbours
from jaxnorm._kernels.gpu.route import Route, choose

T4, A100, H100 = Card(75), Card(80), Card(90)
IMAGES, SEQUENCES, VOLUMES, ODD = (8, 4, 4, 16), (8, 16, 16), (8, 4, 4, 4, 16), (8, 3, 3, 16)


def call(
    op, *roles, shape=IMAGES, axis=-1, activation=None, rows=False, dtype="float32", **options
):
    reduced = (-1,) if rows else tuple(i for i in range(-len(shape), 0) if i != axis)
    options = Options(
        (axis,), reduced, np.dtype(dtype), activation=ACTIVATIONS.get(activation), **options
    )
    roles += ("x", *["dy"] * op.startswith("backward"))
    return op, options, Arrays(**dict.fromkeys(roles, jax.ShapeDtypeStruct(shape, dtype)))


def after_convolution(dtype="bf16", **facts):
    return Neighbours(follows_convolution=True, dtype=dtype, **facts)


PRODUCT = {"dy_is_stored": True, "dy_is_product": True}
SUM, STORED_SUM = {"dy_is_sum": True}, {"dy_is_sum": True, "dy_terms_are_stored": True}
RELU = {"activation": "relu"}
BLOCK = {"activation": "relu", "dresidual": np.dtype("float32")}
TWO = {"takes_two_gradients": True, "overwrites_dy": True}
TABLE = {
    "half images": (A100, after_convolution(), call("forward", **RELU), Route("all", -1)),
    "float32 on Hopper": (
        H100,
        after_convolution("f32"),
        call("forward", **RELU),
        Route("all", -1),
    ),
    "float32 before it": (
        A100,
        after_convolution("f32"),
        call("forward", **RELU),
        Route("all", -3),
    ),
    "bfloat16 on a T4": (T4, after_convolution(), call("forward", **RELU), Route("all", -3)),
    "1-D on Hopper": (
        H100,
        after_convolution(),
        call("forward", shape=SEQUENCES, **RELU),
        Route("all", -1),
    ),
    "1-D before it": (
        A100,
        after_convolution(),
        call("forward", shape=SEQUENCES, **RELU),
        Route("all", -2),
    ),
    "3-D": (H100, after_convolution(), call("forward", shape=VOLUMES, **RELU), Route("all", -4)),
    "channels first": (
        H100,
        after_convolution(),
        call("forward", axis=-3, **RELU),
        Route("all", -1),
    ),
    "after a product": (
        T4,
        Neighbours(is_row_major=True),
        call("forward", **RELU),
        Route("all", -1),
    ),
    "an unknown layout": (T4, Neighbours(), call("forward", **RELU), Route("none", -1)),
    "but native": (T4, Neighbours(), call("forward", implementation="native"), Route("all", -1)),
    "no activation": (H100, after_convolution(), call("forward"), Route("moments", -1)),
    "its backward": (H100, after_convolution(), call("backward"), Route("none", -1)),
    "of a stored dy": (H100, after_convolution(**PRODUCT), call("backward"), Route("all", -1)),
    "in dy's place": (
        H100,
        after_convolution(**PRODUCT),
        call("backward", **RELU),
        Route("all", -1, overwrites_dy=True),
    ),
    "not an argument's": (
        H100,
        after_convolution(dy_is_stored=True),
        call("backward", **RELU),
        Route("all", -1),
    ),
    "moved signs": (T4, after_convolution(), call("forward", signs=True, **RELU), Route("all", -3)),
    "of odd images": (
        T4,
        after_convolution(),
        call("forward", shape=ODD, signs=True, **RELU),
        Route("all", -3, xla_takes_signs=True),
    ),
    "two gradients": (
        H100,
        after_convolution(**STORED_SUM),
        call("backward", "signs", **BLOCK),
        Route("all", -1, **TWO),
    ),
    "moved": (
        T4,
        after_convolution(**STORED_SUM),
        call("backward", "signs", **BLOCK),
        Route("all", -3, **TWO),
    ),
    "that XLA makes": (
        H100,
        after_convolution(**SUM),
        call("backward", "signs", **BLOCK),
        Route("all", -1, xla_takes_signs=True),
    ),
    "given statistics": (
        H100,
        after_convolution(),
        call("apply", "mean", activation="silu"),
        Route("all", -1),
    ),
    "their backward": (
        H100,
        after_convolution(**PRODUCT),
        call("backward_apply", "mean", activation="silu"),
        Route("none", -1),
    ),
    "exchanged ones": (
        H100,
        after_convolution(),
        call("backward_apply", "mean", "count", **RELU),
        Route("all", -1),
    ),
    "layer norm": (T4, Neighbours(), call("forward", "scale", rows=True), Route("all", -1)),
    "adaLN": (H100, Neighbours(), call("forward", rows=True), Route("moments", -1)),
    "with a stored dy": (
        H100,
        Neighbours(**PRODUCT),
        call("backward", rows=True),
        Route("all", -1),
    ),
    "a gated add": (
        H100,
        Neighbours(term_is_gated=True),
        call("forward", "addend", rows=True),
        Route("all", -1, xla_adds=True),
    ),
    **{
        f"an add after a product, {card}": (
            card,
            Neighbours(term_is_product=True),
            call("forward", "addend", rows=True),
            Route("all", -1, xla_adds=by_xla),
        )
        for card, by_xla in [(Card(75, (0, 12)), False), (H100, False), (Card(90, (0, 12)), True)]
    },
    "post-norm": (
        A100,
        Neighbours(**STORED_SUM),
        call("backward", "scale", rows=True),
        Route("all", -1, takes_two_gradients=True),
    ),
    "post-norm on a T4": (
        T4,
        Neighbours(**STORED_SUM),
        call("backward", "scale", rows=True),
        Route("all", -1),
    ),
}


@pytest.mark.parametrize("name", TABLE)
def test_the_route(name):
    card, neighbours, operation, route = TABLE[name]
    assert choose(card, neighbours, *operation) == route
