"""`fuse` on the stock layers of Keras, Haiku, Equinox and stax."""

import functools
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from backends import targets
from formulas import assert_close
from jax.example_libraries import stax

import jaxnorm
from benchmarks import frameworks, published

os.environ["KERAS_BACKEND"] = "jax"
keras, hk, eqx = (
    pytest.importorskip(name, exc_type=ImportError) for name in ("keras", "haiku", "equinox")
)
X = jnp.float32(np.random.default_rng(0).normal(0.5, 1, (4, 8, 8, 8)))
KEY = jax.random.key(0)


def of_keras(kind, training=True, **options):
    def make():
        model = keras.Sequential([keras.Input(X.shape[1:]), getattr(keras.layers, kind)(**options)])
        variables = model.trainable_variables, model.non_trainable_variables
        forward = functools.partial(model.stateless_call, training=training)
        return forward, *([v.value for v in each] for each in variables)

    return make


def of_haiku(layer):
    def make():
        pure = hk.transform_with_state(layer)
        return lambda params, state, x: pure.apply(params, state, KEY, x), *pure.init(KEY, X)

    return make


def of_equinox(kind, *args, **options):
    def make():
        layer, state = eqx.nn.make_with_state(getattr(eqx.nn, kind))(*args, **options)
        params, rest = eqx.partition(layer, eqx.is_inexact_array)

        def forward(params, state, x):
            return jax.vmap(eqx.combine(params, rest), (0, None), (0, None), "batch")(x, state)

        return forward, params, state

    return make


def of_stax():
    init, apply = stax.BatchNorm()
    return lambda params, state, x: (apply(params, x), state), init(KEY, X.shape)[1], ()


LAYERS = {
    "keras batch": of_keras("BatchNormalization"),
    "keras frozen": of_keras("BatchNormalization", training=False, axis=1),
    "keras group": of_keras("GroupNormalization", groups=2),
    "keras layer": of_keras("LayerNormalization", axis=1),
    "keras rms": of_keras("RMSNormalization"),
    "haiku batch": of_haiku(lambda x: hk.BatchNorm(True, True, 0.9)(x, True)),
    "haiku frozen": of_haiku(lambda x: hk.BatchNorm(True, False, 0.9)(x, hk.running_init())),
    "haiku group": of_haiku(lambda x: hk.GroupNorm(2, data_format="NCHW")(x)),
    "haiku instance": of_haiku(lambda x: hk.InstanceNorm(True, True)(x)),
    "haiku rms": of_haiku(lambda x: hk.RMSNorm(-1)(x)),
    "equinox batch": of_equinox("BatchNorm", 8, "batch", mode="batch"),
    "equinox ema": of_equinox("BatchNorm", 8, "batch", mode="ema"),
    "equinox frozen": of_equinox("BatchNorm", 8, "batch", mode="ema", inference=True),
    "equinox group": of_equinox("GroupNorm", 2, 8),
    "equinox layer": of_equinox("LayerNorm", (8, 8, 8)),
    "stax": of_stax,
}


def moved(params):
    return jax.tree.map(lambda a: a + jnp.cos(jnp.arange(a.size)).reshape(a.shape) / 4, params)


@pytest.mark.parametrize("name", LAYERS)
def test_values_gradients_and_state(name):
    layer, params, state = LAYERS[name]()

    def forward(params, state, x):
        y, state = layer(params[0], state, x * params[1])
        return jax.nn.relu(y + x), state

    args = (moved(params), 1 + X), state, X
    report = jaxnorm.explain(jaxnorm.fuse(forward), *args)
    assert [(row.fused, row.left) for row in report] == [(("residual", "relu"), None)]
    assert not report.missed
    ours, theirs = (published.training_step(f) for f in (jaxnorm.fuse(forward), forward))
    assert targets(ours.lower(*args).as_text())
    for _ in range(2):  # some states begin in a special way
        assert_close(ours(*args), expected := theirs(*args))
        args = args[0], expected[2], 1 - X


def test_one_line_serves_fit_evaluate_and_predict_with_a_mask():
    tokens = np.random.default_rng(0).integers(0, 4, (16, 6))
    labels = np.float32(np.random.default_rng(1).random((16, 6, 8)))

    def results(is_fused):
        keras.utils.set_random_seed(0)
        layers = keras.layers.Embedding(4, 8, mask_zero=True), keras.layers.BatchNormalization()
        model = keras.Sequential([keras.Input((6,), dtype="int32"), *layers, keras.layers.ReLU()])
        if is_fused:
            model.stateless_call = jaxnorm.fuse(model.stateless_call)
            (row,) = jaxnorm.explain(jaxnorm.fuse(model), tokens, training=True)
            assert row.kernels and row.fused == ("relu",)
        model.compile("sgd", "mse")
        model.fit(tokens, labels, batch_size=8, shuffle=False, verbose=0)
        loss = model.evaluate(tokens, labels, verbose=0)
        return loss, model.predict(tokens, verbose=0), model.get_weights()

    assert_close(results(True), results(False))


@pytest.mark.large
@pytest.mark.parametrize("name", ["keras_application", "haiku_net", "equinox_resnet"])
def test_resnet_50(name):
    model = getattr(frameworks, name)("bfloat16", side=32)
    report = jaxnorm.explain(jaxnorm.fuse(model.forward), *model[1:3], jnp.ones((2, *model.shape)))
    assert (len(report), report.missed) == (53, [])
    assert {(row.reason, row.left) for row in report} == {(None, None)}
    assert sum(row.fused[-2:] == ("residual", "relu") for row in report) == 16
    assert sum("relu" in row.fused for row in report) == 49  # the other four are shortcuts
