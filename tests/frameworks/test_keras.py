"""`jaxnorm.keras` against Keras's own layers."""

import inspect
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest
from backends import targets
from formulas import assert_close

import jaxnorm
import jaxnorm.keras

PACKAGES = (jaxnorm.keras, keras.layers)
X = np.random.default_rng(0).normal(1, 2, (4, 6, 3, 8)).astype(np.float32)
MASK = (np.random.default_rng(1).random(X.shape[:-1]) < 0.7).astype(np.int32)
BATCH, GROUP, LAYER, RMS = jaxnorm.keras.__all__
# The class, its options, the call's, and whether a gradient runs the kernels.
LAYERS = {
    "batch": (BATCH, {"momentum": 0.7}, {}, True),
    "channels first": (BATCH, {"axis": 1, "center": False, "scale": False}, {}, True),
    "masked": (BATCH, {}, {"mask": MASK}, True),
    "masked first": (BATCH, {"axis": 1}, {"mask": MASK}, False),
    "frozen": (BATCH, {"trainable": False}, {}, True),
    "renorm": (BATCH, {"renorm": True}, {}, False),
    "group": (GROUP, {"groups": 2}, {}, True),
    "instance": (GROUP, {"groups": -1, "axis": 1, "center": False}, {}, True),
    "layer": (LAYER, {}, {}, True),
    "two axes": (LAYER, {"axis": [3, 2], "scale": False}, {}, True),
    "inner axis": (LAYER, {"axis": 1}, {}, True),
    "rms": (RMS, {}, {}, True),
    "rms of two axes": (RMS, {"axis": [-2, -1]}, {}, True),
}


def built(name, package, **more):
    kind, options, _, _ = LAYERS[name]
    layer = getattr(package, kind)(**options, **more)
    layer.build(X.shape)
    rng = np.random.default_rng(2)
    layer.set_weights([rng.uniform(0.5, 1.5, weight.shape) for weight in layer.weights])
    return layer


def step(layer, training, **call):
    """A function of x: y, the next state, and the gradients."""
    variables = layer.trainable_variables, layer.non_trainable_variables
    params, state = ([variable.value for variable in each] for each in variables)

    def loss(params, x):
        y, next_state = layer.stateless_call(params, state, x, training=training, **call)
        return jnp.sin(jnp.float32(y)).sum(), (y, next_state)

    return jax.jit(lambda x: jax.grad(loss, (0, 1), has_aux=True)(params, x)[::-1])


def assert_same(ours, theirs, tolerance=1e-4):
    ours, theirs = jax.tree.leaves(ours), jax.tree.leaves(theirs)
    assert [(a.shape, a.dtype) for a in ours] == [(a.shape, a.dtype) for a in theirs]
    assert_close(*jax.tree.map(np.float32, (ours, theirs)), tolerance)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("name", LAYERS)
def test_values_state_and_gradients(name, training):
    kind, _, call, kernels = LAYERS[name]
    ours, theirs = (step(built(name, package), training, **call) for package in PACKAGES)
    assert_same(ours(X), theirs(X))
    layer, ops = built(name, jaxnorm.keras), ["forward", "backward"]
    if kind == BATCH and not (training and layer.trainable):
        ops = ["apply", *["backward_reduce"] * bool(layer.trainable_variables), "backward_apply"]
    assert targets(ours.lower(X).as_text()) == [f"jaxnorm_{op}" for op in ops] * kernels


@pytest.mark.parametrize("policy", ["mixed_bfloat16", "float16"])
@pytest.mark.parametrize("name", ["batch", "group", "layer", "rms"])
def test_dtype_policies(name, policy):
    results = (step(built(name, package, dtype=policy), True)(X)[0] for package in PACKAGES)
    assert_same(*results, 0.02)


def test_an_eager_call_moves_the_state_and_passes_a_mask_on():
    def run(package):
        norm = package.BatchNormalization(momentum=0.5)
        y = norm(keras.layers.Masking()(X[:, :, 0] * MASK[:, :, :1]), training=True)
        return y, y._keras_mask, norm.get_weights()

    assert_same(*map(run, PACKAGES))


def network(package):
    keras.utils.set_random_seed(0)
    x = keras.Input(X.shape[1:])
    y = keras.layers.ReLU()(package.BatchNormalization(name="bn")(keras.layers.Dense(8)(x)) + x)
    y = keras.layers.Activation("silu")(package.GroupNormalization(2, name="gn")(y))
    y = package.RMSNormalization(name="rms")(package.LayerNormalization(name="ln")(y + x))
    return keras.Model(x, y)


def test_fuse_takes_in_the_neighbours_and_fit_matches():
    ours, theirs = map(network, PACKAGES)
    report = jaxnorm.explain(
        jaxnorm.fuse(
            lambda x: ours.stateless_call(
                ours.trainable_variables, ours.non_trainable_variables, x, training=True
            )
        ),
        X,
    )
    assert [(row.where, row.kernels, row.fused) for row in report] == [
        ("bn", True, ("pre-bias", "residual", "relu")),
        ("gn", True, ("silu",)),
        ("ln", True, ("add",)),
        ("rms", True, ()),
    ]
    ours.compute_loss_and_updates = jaxnorm.fuse(ours.compute_loss_and_updates)
    for model in (ours, theirs):
        model.compile(keras.optimizers.SGD(0.1), "mse")
        model.fit(X, X[::-1], epochs=2, verbose=0, shuffle=False)
    assert_same(ours.get_weights(), theirs.get_weights())
    assert_same(*(model.predict(X, verbose=0) for model in (ours, theirs)))


@pytest.mark.parametrize(("writer", "reader"), [PACKAGES, PACKAGES[::-1]], ids=["ours", "theirs"])
def test_saved_files(tmp_path, writer, reader):
    trained, fresh = network(writer), network(reader)
    trained(X, training=True)
    trained.save_weights(tmp_path / "model.weights.h5")
    trained.save(tmp_path / "model.keras")
    whole = keras.saving.load_model(tmp_path / "model.keras")
    assert list(map(type, whole.layers)) == list(map(type, trained.layers))
    assert_same(whole(X), trained(X), 0)
    for file in ("model.weights.h5", "model.keras"):
        fresh.set_weights([0 * weight for weight in fresh.get_weights()])
        fresh.load_weights(tmp_path / file)
        assert_same(fresh.get_weights(), trained.get_weights(), 0)


@pytest.mark.parametrize("kind", jaxnorm.keras.__all__)
def test_the_classes_are_kerass(kind):
    ours, theirs = (getattr(package, kind) for package in PACKAGES)
    assert issubclass(ours, theirs)
    assert ours(name="n").get_config() == theirs(name="n").get_config()
    assert list(inspect.signature(ours.call).parameters) == list(
        inspect.signature(theirs.call).parameters
    )


def test_imports():
    program = (
        "import sys, jaxnorm; assert not {'keras', 'equinox'} & set(sys.modules);"
        "import jaxnorm.keras"
    )
    environment = os.environ | {"KERAS_BACKEND": "numpy"}
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True)
    assert b"ImportError: jaxnorm.keras needs Keras on JAX" in done.stderr


def test_a_mask_reaches_the_metrics_under_fuse():
    embedding = keras.layers.Embedding(2, 2, mask_zero=True, weights=[np.eye(2)])
    model = keras.Sequential([embedding, jaxnorm.keras.LayerNormalization()])
    model.compute_loss_and_updates = jaxnorm.fuse(model.compute_loss_and_updates)
    model.compile("adam", "mse", metrics=["categorical_accuracy"])
    tokens, labels = np.array([[1, 0, 0, 0]]), np.float32([[[0, 1]] * 4])
    assert model.evaluate(tokens, labels, verbose=0)[1] == 1


def stateful_model():
    keras.utils.set_random_seed(0)
    dense = keras.layers.Dense(3, activity_regularizer="l2")
    layers = [jaxnorm.keras.BatchNormalization(), keras.layers.Dropout(0.5), dense]
    model = keras.Sequential([keras.Input((3,)), *layers])
    model.compile("adam", "mse")
    return model, np.float32([[1, 2, 3], [3, 6, 9]])


def test_a_model_that_is_called_under_fuse_updates_its_variables():
    (ours, x), (theirs, _) = stateful_model(), stateful_model()
    results = jaxnorm.fuse(lambda x: ours(x, training=True))(x), theirs(x, training=True)
    np.testing.assert_allclose(*results, rtol=1e-5)
    for found, right in zip(*([*m.variables, *m.losses] for m in (ours, theirs)), strict=True):
        np.testing.assert_allclose(np.asarray(found), np.asarray(right), rtol=1e-5)


def test_fuse_inside_a_stateless_call():
    model, x = stateful_model()
    variables = [
        [v.value for v in vs] for vs in (model.trainable_variables, model.non_trainable_variables)
    ]
    expected = model.stateless_call(*variables, x, training=True, return_losses=True)
    model.layers[0].call = jaxnorm.fuse(model.layers[0].call)
    found = model.stateless_call(*variables, x, training=True, return_losses=True)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5), found, expected)


def test_explain_leaves_a_model_usable():
    model, x = stateful_model()
    assert len(jaxnorm.explain(lambda x: model(x, training=True), x)) == 1
    np.testing.assert_array_equal(model.layers[0].moving_mean, 0)
    assert np.isfinite(model.fit(x, x, verbose=0).history["loss"])
