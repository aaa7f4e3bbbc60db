"""ResNet-50 on the stock layers of Keras, Haiku and Equinox, with random weights."""

import os
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


class Model(NamedTuple):
    forward: Callable[..., tuple[jax.Array, Any]]  # (params, state, x) -> y, the next state
    params: Any
    state: Any
    shape: tuple[int, ...]  # of one sample
    mode: str = "training"  # or "frozen" or "inference"


def keras_application(
    dtype: str = "float32", side: int = 224, training: bool = True, name: str = "ResNet50"
) -> Model:
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    keras.config.set_dtype_policy(dtype if dtype == "float32" else f"mixed_{dtype}")
    model = getattr(keras.applications, name)(weights=None, input_shape=(side, side, 3))
    keras.config.set_dtype_policy("float32")

    def forward(params, state, x):
        return model.stateless_call(params, state, x, training=training)

    variables = model.trainable_variables, model.non_trainable_variables
    return Model(forward, *([v.value for v in each] for each in variables), (side, side, 3))


def haiku_net(
    dtype: str = "float32", side: int = 224, training: bool = True, name: str = "ResNet50"
) -> Model:
    """With the mixed precision of Haiku's ImageNet example."""
    import haiku as hk
    import jmp

    network = getattr(hk.nets, name)

    @hk.transform_with_state
    def transformed(x, training):
        with (
            hk.mixed_precision.push_policy(network, jmp.get_policy(f"p=f32,c={dtype},o=f32")),
            hk.mixed_precision.push_policy(hk.BatchNorm, jmp.get_policy(f"p=f32,c=f32,o={dtype}")),
        ):
            return network(num_classes=1000)(x, training)

    def forward(params, state, x):
        return transformed.apply(params, state, None, x, training)

    x = jax.ShapeDtypeStruct((1, side, side, 3), np.float32)
    types = jax.eval_shape(lambda x: transformed.init(jax.random.key(0), x, True), x)
    random = np.random.default_rng(0)

    def drawn(leaf):
        is_weight = leaf.ndim > 1 and leaf.size > leaf.shape[-1]
        spread = (leaf.size / leaf.shape[-1]) ** -0.5 if is_weight else 0.1
        return random.normal(not is_weight, spread, leaf.shape).astype(leaf.dtype)

    return Model(forward, *jax.tree.map(drawn, types), x.shape[1:])


def equinox_resnet(
    dtype: str = "float32",
    side: int = 224,
    training: bool = True,
    mode: str = "batch",
    depths: tuple[int, ...] = (3, 4, 6, 3),
) -> Model:
    import equinox as eqx

    keys = iter(jax.random.split(jax.random.key(0), 64))

    class Layer(eqx.Module):
        convolution: eqx.nn.Conv2d
        norm: eqx.nn.BatchNorm

        def __init__(self, before, after, size, stride=1):
            self.convolution = eqx.nn.Conv2d(
                before, after, size, stride, size // 2, use_bias=False, key=next(keys)
            )
            self.norm = eqx.nn.BatchNorm(after, "batch", mode=mode, inference=not training)

        def __call__(self, x, state):
            rounded = jax.tree.map(lambda a: a.astype(dtype), self.convolution)
            y, state = self.norm(rounded(x).astype(jnp.float32), state)
            return y.astype(dtype), state

    def block(before, width, stride):
        path = Layer(before, width, 1), Layer(width, width, 3, stride), Layer(width, 4 * width, 1)
        return *path, Layer(before, 4 * width, 1, stride) if before != 4 * width else None

    class ResNet(eqx.Module):
        stem: Layer
        blocks: list
        head: eqx.nn.Linear

        def __init__(self):
            self.stem, self.blocks, before = Layer(3, 64, 7, 2), [], 64
            for stage, depth in enumerate(depths):
                for index in range(depth):
                    self.blocks.append(block(before, 64 << stage, 2 if stage and not index else 1))
                    before = 256 << stage
            self.head = eqx.nn.Linear(before, 1000, key=next(keys))

        def __call__(self, x, state):
            x, state = self.stem(x.astype(dtype), state)
            x = eqx.nn.MaxPool2d(3, 2, 1)(jax.nn.relu(x))
            for first, second, third, projection in self.blocks:
                shortcut, state = projection(x, state) if projection else (x, state)
                x, state = first(x, state)
                x, state = second(jax.nn.relu(x), state)
                x, state = third(jax.nn.relu(x), state)
                x = jax.nn.relu(x + shortcut)
            return self.head(x.mean((1, 2), jnp.float32)), state

    model, state = eqx.nn.make_with_state(ResNet)()
    params, rest = eqx.partition(model, eqx.is_inexact_array)

    def forward(params, state, x):
        return jax.vmap(eqx.combine(params, rest), (0, None), (0, None), "batch")(x, state)

    return Model(forward, params, state, (3, side, side))
