"""`save_memory` keeps a norm's input and not its output, and changes no result."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from formulas import assert_close
from jax import lax
from jax.nn import relu, silu
from jax.sharding import AxisType, Mesh, NamedSharding

import jaxnorm
from jaxnorm import explain, fuse

saving = functools.partial(fuse, save_memory=True)
RNG = np.random.default_rng(0)
X, W = np.float32(RNG.standard_normal((4, 6, 6, 8))), np.float32(RNG.normal(0, 0.2, (3, 3, 8, 8)))


def conv(x, w):
    return lax.conv_general_dilated(
        x, w, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )


def gn(x, w, **options):
    return jaxnorm.group_norm(x, w[0, 0, 0], num_groups=2, **options)


def dropped(y):
    return jnp.where(jax.random.bernoulli(jax.random.key(0), 0.5, y.shape), y / 0.5, 0)


RECOMPUTED = {
    "group norm": lambda x, w: conv(silu(gn(x + w[1, 1, 1], w)), w),
    "batch norm": lambda x, w: conv(relu(jaxnorm.batch_norm(x, w[0, 0, 0])[0]), w),
    "given statistics": lambda x, w: conv(
        relu(jaxnorm.normalize(x, w[0, 0, 0], w[0, 0, 1] ** 2)), w
    ),
    "a mask": lambda x, w: conv(gn(x, w, mask=np.arange(6)[:, None] > 1), w),
    "dropout": lambda x, w: conv(dropped(silu(gn(x, w))), w),
    "three products": lambda x, w: [
        (y := jaxnorm.layer_norm(x + X)) @ w[0, 0],
        y @ w[0, 1],
        y @ w[1, 0],
    ],
    "post-norm": lambda x, w: (
        (y := jaxnorm.rms_norm(x)) + y.reshape(-1, 8).dot(w[0, 0]).reshape(y.shape)
    ),
    "pooling": lambda x, w: lax.reduce_window(
        gn(x, w), -np.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "SAME"
    ),
}


def both_ways(function, *args):
    results, pull_back = jax.vjp(function, *args)
    return results, pull_back(jax.tree.map(jnp.cos, results))


def kept(function, *args):
    """How many float arrays of x's size the backward holds."""
    saved = jax.tree.leaves(jax.vjp(function, *args)[1])
    return len({id(a) for a in saved if np.size(a) == X.size and a.dtype != bool})


def products(function, *args):
    text = jax.jit(functools.partial(both_ways, function)).lower(*args).as_text()
    return text.count("stablehlo.convolution") + text.count("stablehlo.dot_general")


@pytest.mark.parametrize("name", RECOMPUTED)
def test_the_output_is_computed_again(name):
    function, args = RECOMPUTED[name], (jnp.asarray(X), jnp.asarray(W))
    assert explain(saving(function), *args)[0].recomputed
    assert kept(saving(function), *args) == 1 < kept(fuse(function), *args)
    assert products(saving(function), *args) == products(function, *args)
    assert_close(
        *(jax.jit(functools.partial(both_ways, f))(*args) for f in (saving(function), function))
    )


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: conv(relu(gn(x, w) + x), w),
        lambda x, w: conv(y := gn(x, w), w) * jnp.sin(y),
        lambda x, w: (y := gn(x, w)) @ jnp.tanh(y @ w[0, 0]).mean((0, 1, 2))[:, None],
    ],
    ids=["a residual", "another consumer that keeps it", "products that depend on each other"],
)
def test_where_nothing_would_be_saved(function):
    assert not explain(saving(function), X, W)[0].recomputed
    assert_close(
        *(jax.jit(functools.partial(both_ways, f))(X, W) for f in (saving(function), function))
    )


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: jax.grad(lambda x, w: jnp.sin(jax.grad(f, 1)(x, w)).sum(), (0, 1)),
        lambda f: lambda x, w: jax.jvp(f, (x, w), (jnp.cos(x), w)),
        lambda f: jax.grad(lambda x, w: jax.vmap(f, (0, None))(jnp.stack([x, x * x]), w).sum(), 1),
        lambda f: jax.grad(jax.checkpoint(f), (0, 1)),
    ],
    ids=["second derivative", "jvp", "vmap", "remat"],
)
def test_under_a_transform(transform):
    def loss(x, w):
        return jnp.sin(RECOMPUTED["group norm"](x, w)).mean()

    assert_close(*(jax.jit(transform(f))(X, W) for f in (saving(loss), loss)), 1e-4)


@pytest.mark.parametrize("how", ["Auto", "Explicit", "shard_map"])
def test_on_a_mesh(how):
    def function(x, w, axis_name=None):
        return relu(jaxnorm.batch_norm(x, w[0, 0, 0], axis_name=axis_name)[0]) @ w[0, 0]

    axis_type = AxisType.Auto if how == "Auto" else AxisType.Explicit
    mesh, sharded = Mesh(jax.devices("cpu")[:2], ("d",), axis_types=(axis_type,)), function
    if how == "shard_map":
        sharded = jax.shard_map(functools.partial(function, axis_name="d"), out_specs=jax.P("d"))
    with jax.set_mesh(mesh):
        args = jax.device_put(X, NamedSharding(mesh, jax.P("d"))), jax.device_put(W, jax.P())
        assert explain(saving(sharded), *args)[0].recomputed
        found = jax.jit(functools.partial(both_ways, saving(sharded)))(*args)
    assert_close(found, both_ways(function, X, W))


def test_a_folded_layer_computes_its_input_again_too(small_gpu):
    def function(x, w):
        y = relu(jaxnorm.batch_norm(x)[0])
        return relu(jaxnorm.batch_norm(y @ w.reshape(8, -1).astype(y.dtype))[0])

    args = jnp.asarray(X, jnp.bfloat16), jnp.asarray(W)
    assert explain(saving(function), *args)[1].folded
    assert kept(saving(function), *args) == 1 < kept(fuse(function), *args)
    results = (jax.jit(functools.partial(both_ways, f(function)))(*args) for f in (saving, fuse))
    assert_close(*jax.tree.map(np.float32, tuple(results)), 2**-7)


def test_it_must_be_a_bool():
    with pytest.raises(TypeError, match="save_memory must be True or False, got 'yes'"):
        fuse(gn, save_memory="yes")
