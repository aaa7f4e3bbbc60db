"""Activations as people write them, and functions that only resemble one."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax, nn


def with_rule(value, slope):
    function = jax.custom_jvp(value)
    function.defjvps(lambda tangent, _, z: slope(z, tangent))
    return function


@jax.custom_vjp
def guided_relu(z):
    return nn.relu(z)


guided_relu.defvjp(lambda z: (nn.relu(z), z), lambda z, dy: (jnp.where(z > 0, nn.relu(dy), 0),))

KNOWN = [
    ("relu", lambda z: nn.relu(z)),
    ("silu", nn.swish),
    ("silu", lambda z: nn.sigmoid(z) * z),
    ("leaky_relu(0.25)", lambda z: nn.leaky_relu(z, 0.25)),
    ("leaky_relu(0.5)", lambda z: jnp.where(z < 0, z / 2, z)),
    ("gelu", lambda z: nn.gelu(z)),
    ("gelu", lambda z: 0.5 * z * (1 + jnp.tanh(math.sqrt(2 / math.pi) * (z + 0.044715 * z**3)))),
    ("gelu_exact", functools.partial(nn.gelu, approximate=False)),
    ("gelu_exact", lambda z: z * 0.5 * (1 + lax.erf(z / math.sqrt(2)))),
    ("elu", lambda z: nn.elu(z)),
    ("relu6", lambda z: nn.relu6(z)),
    ("hard_swish", nn.hard_silu),
    ("hard_swish", lambda z: z * nn.relu6(z + 3) / 6),
    ("mish", lambda z: z * jnp.tanh(nn.softplus(z))),
]
LOOKALIKES = {
    "straight-through by a rule": with_rule(lambda z: jnp.maximum(z, 0), lambda z, t: t),
    "straight-through by stop_gradient": lambda z: z + lax.stop_gradient(nn.relu(z) - z),
    "another value under ReLU's rule": with_rule(jnp.abs, lambda z, t: jnp.where(z > 0, t, 0)),
    "guided ReLU": guided_relu,
    "maximum": lambda z: jnp.maximum(z, 0),  # slope 1/2 at zero
    "where": lambda z: jnp.where(z > 0, z, 0),  # turns NaN into zero
    "clip": lambda z: jnp.clip(z, 0, 6),
    "leaky at zero": lambda z: jnp.where(z > 0, z, 0.2 * z),
    "quick GELU": lambda z: z * nn.sigmoid(1.702 * z),
    "GELU with another constant": lambda z: 0.5 * z * (1 + jnp.tanh(0.8 * (z + 0.044715 * z**3))),
    "a gate with no gradient": lambda z: z * lax.stop_gradient(nn.sigmoid(z)),
    "ELU with an alpha": lambda z: nn.elu(z, 0.5),
    "SELU": nn.selu,
    "hard swish, shifted": lambda z: z * nn.relu6(z + 2) / 6,
    "SiLU through float8": lambda z: z * nn.sigmoid(z.astype(jnp.float8_e4m3fn).astype(z.dtype)),
    "softmax": nn.softmax,
}
