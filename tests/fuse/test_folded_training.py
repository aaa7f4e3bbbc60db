"""A bottleneck network learns the digits as well folded as it does on Flax's own layers."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from sklearn.datasets import load_digits

import jaxnorm


class Network(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        def layer(x, features, size):
            x = nn.Conv(features, (size, size), use_bias=False, dtype=jnp.bfloat16)(x)
            return nn.BatchNorm(not train, momentum=0.9, dtype=jnp.bfloat16)(x)

        x = nn.relu(layer(x, 32, 3))
        for _ in range(2):
            x = nn.relu(x + layer(nn.relu(layer(nn.relu(layer(x, 8, 1)), 8, 3)), 32, 1))
        return nn.Dense(10)(x.reshape(len(x), -1))


def accuracy(wrap):
    images, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(labels))
    images, labels = jnp.float32(images[order]).reshape(-1, 8, 8, 1) / 16, labels[order]
    state = Network().init(jax.random.key(0), images[:1], False)
    params, optimizer = state.pop("params"), optax.adam(optax.cosine_decay_schedule(3e-3, 220))

    @wrap
    def loss(params, state, x, labels):
        logits, state = Network().apply({"params": params, **state}, x, True, mutable="batch_stats")
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), state

    @jax.jit
    def step(params, state, moments, *batch):
        gradients, state = jax.grad(loss, has_aux=True)(params, state, *batch)
        updates, moments = optimizer.update(gradients, moments)
        return optax.apply_updates(params, updates), state, moments

    folded = sum(
        row.folded for row in jaxnorm.explain(loss, params, state, images[:64], labels[:64])
    )
    carry = params, state, optimizer.init(params)
    for start in list(range(0, 1408, 64)) * 10:
        carry = step(*carry, images[start : start + 64], labels[start : start + 64])
    predict = jax.jit(wrap(functools.partial(Network().apply, train=False)))
    logits = predict({"params": carry[0], **carry[1]}, images[1408:])
    return float((logits.argmax(-1) == labels[1408:]).mean()), folded


@pytest.mark.large
def test_the_same_accuracy(small_gpu):
    (ours, folded), (theirs, _) = accuracy(jaxnorm.fuse), accuracy(lambda f: f)
    print(f"folded {ours:.3f}, Flax {theirs:.3f}")
    assert folded == 2 and ours > 0.97 and abs(ours - theirs) < 0.01
