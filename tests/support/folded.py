"""A Flax product and batch norm, folded and not, against the same layers in float64."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn

import jaxnorm

PRODUCTS = {
    "1x1": functools.partial(nn.Conv, kernel_size=(1, 1), use_bias=False),
    "strided 1x1": functools.partial(nn.Conv, kernel_size=(1, 1), strides=2),
    "dense": nn.Dense,
    "3x3": functools.partial(nn.Conv, kernel_size=(3, 3)),
    "grouped": functools.partial(nn.Conv, kernel_size=(3, 3), strides=2, feature_group_count=4),
    "transposed": functools.partial(nn.ConvTranspose, kernel_size=(2, 2), strides=(2, 2)),
    "flipped": functools.partial(nn.ConvTranspose, kernel_size=(3, 3), transpose_kernel=True),
}


class Layer(nn.Module):
    product: str = "1x1"
    features: int = 64
    dtype: str = "bfloat16"
    frozen: bool = False
    activation: str | None = None
    residual: bool = False
    axis_name: str | None = None

    @nn.compact
    def __call__(self, u):
        x = PRODUCTS[self.product](self.features, dtype=self.dtype, name="product")(u)
        options = {"dtype": self.dtype, "axis_name": self.axis_name, "name": "norm"}
        is_reference = self.dtype == "float64"
        y = nn.BatchNorm(self.frozen, momentum=0, use_fast_variance=not is_reference, **options)(x)
        if self.residual:
            y += jnp.tile(u, self.features // u.shape[-1]) / 4
        return getattr(nn, self.activation)(y) if self.activation else y


def variables_for(layer, u, seed=0):
    """Random parameters, and the statistics of u."""
    rng, trained = np.random.default_rng(seed), layer.clone(frozen=False, axis_name=None)
    types = jax.eval_shape(trained.init, jax.random.key(0), u)
    variables = jax.tree.map(lambda t: np.float32(rng.normal(0, 0.3, t.shape)), types)
    variables["params"]["norm"]["scale"] += 1
    return variables


@functools.cache
def _step(layer, wrap, trained):
    def step(variables, u, dy):
        def forward(moving, u):
            params = {name: each | moving[name] for name, each in variables["params"].items()}
            return layer.apply(variables | {"params": params}, u, mutable="batch_stats")

        params = variables["params"].items()
        moving = {name: {k: v for k, v in each.items() if k in trained} for name, each in params}
        y, pull_back, state = jax.vjp(wrap(forward), moving, u.astype(layer.dtype), has_aux=True)
        gradients, du = pull_back(dy.astype(y.dtype))
        named = {f"d{k}": v for k, v in (gradients["product"] | gradients["norm"]).items()}
        return {"y": y, "du": du, **named, **state["batch_stats"]["norm"]}

    return jax.jit(step)


def stock(function):
    return function


def results(layer, wrap, variables, u, dy, trained=("kernel", "scale", "bias")):
    return _step(layer, wrap, trained)(variables, u, dy)


def exact(layer, variables, u, dy, **options):
    with jax.enable_x64(True):
        wide = jax.tree.map(lambda a: np.asarray(a, np.float64), (variables, u, dy))
        layer = dataclasses.replace(layer, dtype="float64")
        return jax.tree.map(np.asarray, results(layer, stock, *wide, **options))


def row(layer, variables, u):
    function = jaxnorm.fuse(functools.partial(layer.apply, mutable="batch_stats"))
    (found,) = jaxnorm.explain(function, jax.device_put(variables), jnp.asarray(u, layer.dtype))
    return found


def assert_as_exact_as_flax(layer, variables, u, dy, **options):
    """Each result's error is at most twice Flax's, or an eighth of its type's last digit."""
    u, dy = (np.asarray(array).astype(jnp.dtype(layer.dtype)) for array in (u, dy))
    if layer.frozen:
        own = exact(layer.clone(frozen=False), variables, u, dy)
        statistics = {name: np.float32(own[name]) for name in ("mean", "var")}
        variables = variables | {"batch_stats": {"norm": statistics}}
    right = exact(layer, variables, u, dy, **options)
    ours, theirs = (results(layer, f, variables, u, dy, **options) for f in (jaxnorm.fuse, stock))
    for name, value in right.items():
        own, flax = (np.linalg.norm(np.float64(each[name]) - value) for each in (ours, theirs))
        digit = jnp.finfo(layer.dtype).eps / 8 * np.linalg.norm(value)
        assert ours[name].dtype == theirs[name].dtype
        assert own <= max(2 * flax, digit), f"{name}: {own:.3g}, and Flax {flax:.3g}"
