"""`jaxnorm.equinox` against Equinox's own layers."""

import functools
import inspect

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from backends import targets
from formulas import assert_close

import jaxnorm
import jaxnorm.equinox

PACKAGES = (jaxnorm.equinox, eqx.nn)
X = np.random.default_rng(0).normal(1, 2, (4, 6, 3, 8)).astype(np.float32)
LAYERS = {
    "batch": lambda nn, **more: nn.BatchNorm(6, "b", momentum=0.7, mode="batch", **more),
    "ema": lambda nn, **more: nn.BatchNorm(6, ("b",), momentum=0.7, mode="ema", **more),
    "bare batch": lambda nn, **more: nn.BatchNorm(6, "b", 0.1, False, mode="batch", **more),
    "group": lambda nn, **more: nn.GroupNorm(3, 6, **more),
    "bare group": lambda nn, **more: nn.GroupNorm(2, channelwise_affine=False, **more),
    "layer": lambda nn, **more: nn.LayerNorm((6, 3, 8), **more),
    "rms": lambda nn, **more: nn.RMSNorm((6, 3, 8), use_bias=False, **more),
}
each_layer = pytest.mark.parametrize("name", LAYERS)


def built(name, nn, seed=1, **options):
    layer, state = eqx.nn.make_with_state(LAYERS[name])(nn, **options)
    rng = np.random.default_rng(seed)

    def drawn(leaf):
        is_parameter = eqx.is_inexact_array(leaf)
        return jnp.asarray(rng.normal(1, 0.3, leaf.shape), leaf.dtype) if is_parameter else leaf

    return jax.tree.map(drawn, layer), state


def batched(function):
    return jax.vmap(function, (0, None), (0, None), axis_name="b")


@eqx.filter_jit
def step(layer, state, x):
    def loss(moving):
        y, next_state = batched(moving[0])(moving[1], state)
        return jnp.sin(jnp.float32(y.real)).sum(), (y, next_state)

    gradients, (y, state) = eqx.filter_grad(loss, has_aux=True)((layer, x))
    return y, state, gradients


def assert_same(ours, theirs, tolerance=2e-5):
    ours, theirs = jax.tree.leaves(ours), jax.tree.leaves(theirs)
    assert [(a.shape, a.dtype) for a in ours] == [(a.shape, a.dtype) for a in theirs]
    assert_close(*jax.tree.map(np.complex64, (ours, theirs)), tolerance)


@each_layer
def test_training_then_evaluation(implementation, name):
    def history(nn):
        (layer, state), results = built(name, nn), []
        for x in (X, 2 * X + 1):
            results.append(step(layer, state, x))
            state = results[-1][1]
        return [*results, step(eqx.nn.inference_mode(layer), state, X)]

    assert_same(*map(history, PACKAGES), 1e-4)


@each_layer
def test_the_kernels_run_once_for_the_batch(name):
    text = step.lower(*built(name, jaxnorm.equinox), X).as_text()
    first = "jaxnorm_moments" if name == "ema" else "jaxnorm_forward"
    assert targets(text).count(first) == 1
    assert any("backward" in target for target in targets(text))


@pytest.mark.parametrize(
    ("name", "own_type"),
    # Equinox's "ema" refuses a state of another type than x.
    [(n, t) for n in LAYERS for t in ("float32", "bfloat16") if (n, t) != ("ema", "float32")],
)
def test_result_types(name, own_type):
    x = jnp.asarray(X, "bfloat16")
    results = (step(*built(name, nn, dtype=jnp.dtype(own_type)), x)[:2] for nn in PACKAGES)
    assert_same(*results, 0.1)


@pytest.mark.parametrize("name", ["batch", "layer"])
def test_complex_input_runs_equinoxs_code(name):
    x = X + 1j * X[::-1]
    layers = [built(name, nn, dtype=jnp.complex64) for nn in PACKAGES]
    assert_same(*(batched(layer)(x, state) for layer, state in layers), 0)


@pytest.mark.parametrize("mode", ["batch", "ema"])
def test_vectors_on_several_devices(mode):
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], ("d",))
    x, specs = X[:, :, 0, 0], (jax.P("d"), jax.P())
    ours, state = eqx.nn.make_with_state(jaxnorm.equinox.BatchNorm)(6, ["b", "d"], mode=mode)
    results = jax.jit(jax.shard_map(batched(ours), mesh=mesh, in_specs=specs, out_specs=specs))(
        x, state
    )
    theirs, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(6, "b", mode=mode)
    assert_same(results, batched(theirs)(x, state))


@each_layer
@pytest.mark.parametrize(("writer", "reader"), [PACKAGES, PACKAGES[::-1]], ids=["ours", "theirs"])
def test_saved_files(tmp_path, name, writer, reader):
    layer, state = built(name, writer)
    state = batched(layer)(X, state)[1]
    eqx.tree_serialise_leaves(tmp_path / "model.eqx", (layer, state))
    loaded = eqx.tree_deserialise_leaves(tmp_path / "model.eqx", built(name, reader, seed=2))
    assert_same(batched(loaded[0])(X, loaded[1]), batched(layer)(X, state))


@pytest.mark.parametrize("name", jaxnorm.equinox.__all__)
def test_the_classes_are_equinoxs(name):
    ours, theirs = (getattr(nn, name) for nn in PACKAGES)
    assert issubclass(ours, theirs)
    assert list(inspect.signature(ours.__call__).parameters) == list(
        inspect.signature(theirs.__call__).parameters
    )


@each_layer
def test_fuse_takes_in_the_neighbours(name):
    def block(layer, x, state):
        y, state = layer(x, state)
        return jax.nn.relu(y + x), state

    def network(layer, state, x):
        return batched(functools.partial(block, layer))(x, state)

    (row,) = jaxnorm.explain(jaxnorm.fuse(network), *built(name, jaxnorm.equinox), X)[-1:]
    assert row.fused == ("residual", "relu")
    assert row.kernels or (name == "ema" and "under a gradient" in row.reason)
    assert row.where.startswith("test_equinox.py")
    ours = jaxnorm.fuse(network)(*built(name, jaxnorm.equinox), X)
    assert_same(ours, network(*built(name, eqx.nn), X))


def test_errors():
    with pytest.raises(ValueError, match=r"shape == x\.shape"):
        jaxnorm.equinox.LayerNorm(8)(jnp.ones((2, 8)))
    with pytest.raises(ValueError, match="scale"):
        jaxnorm.equinox.GroupNorm(2, 4)(jnp.ones((6, 3)))
    layer, state = built("batch", jaxnorm.equinox)
    with pytest.raises(ValueError, match="axis_name"):
        layer(X[0], state)
