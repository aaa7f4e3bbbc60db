"""Outputs, gradients and state beside Flax's own classes."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flavours import (
    RANDOM_PARAMETERS,
    Layer,
    assert_same,
    each_flavour,
    each_implementation,
    each_kind,
    needs_nnx,
    normal,
    pair,
    with_gradients,
)

X = normal((4, 3, 5, 8))
MASK = normal((4, 3, 5, 1), seed=1) > -0.5


def stepper(layer, **call):
    """A jitted (params, state, x) -> ((y, state), (dparams, dx))."""
    return jax.jit(
        lambda params, state, x: with_gradients(
            lambda params, x: layer.apply(params, state, x, **call), params, x
        )
    )


def step(layer, x, **call):
    """The same without jit, so that both flavours reuse what was compiled for the first."""
    return with_gradients(lambda p, x: layer.apply(p, layer.state, x, **call), layer.params, x)


@functools.cache
def history(flavour, kind, package, **options):
    options |= RANDOM_PARAMETERS | ({"momentum": 0.7} if kind == "BatchNorm" else {})
    layer = Layer(flavour, kind, X, package, **options)
    train, params, state, seen = stepper(layer), layer.params, layer.state, []
    for seed in range(3):
        (y, state), gradients = train(params, state, 2 * normal(X.shape, seed) + 1)
        params = jax.tree.map(lambda p, g: p - 0.01 * g, params, gradients[0])
        seen.append((y, state, gradients))
    if kind == "BatchNorm":
        seen.append(stepper(layer, use_running_average=True)(params, state, X))
    return seen


@each_flavour
@each_kind
@each_implementation
def test_training_then_evaluation(flavour, kind, implementation):
    ours = history(flavour, kind, "jaxnorm", implementation=implementation)
    assert_same(ours, history(flavour, kind, "flax"))


CHANNEL_MASK = normal(X.shape, seed=2) > -1
# name: kind, x, options, call
UNUSUAL = {
    "rank 1 batch": ("BatchNorm", X[0, 0, 0], {"epsilon": 1.0}, {}),
    "channels first": ("BatchNorm", X, {"axis": 1}, {}),
    "channels lead": ("BatchNorm", X, {"axis": 0}, {}),
    "float mask": ("BatchNorm", X, {}, {"mask": MASK.astype(np.float32)}),
    "channel mask": ("BatchNorm", X, {}, {"mask": CHANNEL_MASK}),
    "unnamed groups": ("BatchNorm", X, {"axis_index_groups": [[0, 1]]}, {}),
    "momentum array": ("BatchNorm", X, {"momentum": np.linspace(0, 1, 8, dtype="float32")}, {}),
    "no parameters": ("BatchNorm", X, {"use_scale": False, "use_bias": False}, {}),
    "unsorted axes": ("BatchNorm", X, {"axis": (-1, 1)}, {}),
    "no axes": ("BatchNorm", X, {"axis": ()}, {}),
    "rank 1 group": ("GroupNorm", X[0, 0, 0], {}, {}),
    "rank 2 group": ("GroupNorm", X[0, 0], {}, {}),
    "group size": ("GroupNorm", X, {"num_groups": None, "group_size": 2}, {}),
    "group channel mask": ("GroupNorm", X, {}, {"mask": CHANNEL_MASK}),
    "group over batch": ("GroupNorm", X, {"reduction_axes": (0, 1, 2, 3)}, {}),
    "group per frame": ("GroupNorm", X, {"reduction_axes": [-1, 2]}, {}),
    "group per column": ("GroupNorm", X, {"reduction_axes": (1, -1)}, {}),
    "instance first": ("InstanceNorm", X, {"feature_axes": 1}, {}),
    "instance two axes": ("InstanceNorm", X, {"feature_axes": (3, -3)}, {}),
    "instance mask": ("InstanceNorm", X, {"use_fast_variance": False}, {"mask": MASK}),
    "rank 1 layer": ("LayerNorm", X[0, 0, 0], {}, {}),
    "layer mask": ("LayerNorm", X, {}, {"mask": CHANNEL_MASK}),
    "layer of a sample": ("LayerNorm", X, {"reduction_axes": (1, 2, 3)}, {}),
    "layer per head": ("LayerNorm", X, {"feature_axes": (-2, -1)}, {}),
    "layer first": ("LayerNorm", X, {"reduction_axes": 2, "feature_axes": 2}, {}),
    "layer apart": ("LayerNorm", X, {"feature_axes": 1}, {}),
    "layer of no features": ("LayerNorm", X, {"feature_axes": ()}, {}),
    "rms two axes": ("RMSNorm", X, {"reduction_axes": (2, 3), "feature_axes": (2, 3)}, {}),
    "rms apart": ("RMSNorm", X, {"reduction_axes": (1, 2)}, {"mask": MASK}),
    "rms over batch": ("RMSNorm", X, {"reduction_axes": (0, 1, 2)}, {}),
    "rank 2 instance": ("InstanceNorm", X[0, 0], {"epsilon": 1.0}, {}),
}


@each_flavour
@pytest.mark.parametrize("name", UNUSUAL)
def test_unusual_options_agree_with_linen(flavour, name):
    """Flax's NNX fails on several of these, so linen is the reference for both flavours."""
    kind, x, options, call = UNUSUAL[name]
    ours = Layer(flavour, kind, x, **options)
    theirs = Layer("linen", kind, x, "flax", **options)
    theirs.params = {k: normal(v.shape, len(k)) for k, v in theirs.params.items()}
    ours.params = {k: v.reshape(ours.params[k].shape) for k, v in theirs.params.items()}
    results, expected = step(ours, x, **call), step(theirs, x, **call)
    if flavour == "nnx":  # whose variables are flat
        results, expected = jax.tree.map(np.ravel, (results, expected))
    assert_same(results, expected)


@each_flavour
@each_kind
def test_complex_input(flavour, kind):
    x = X + 1j * normal(X.shape, seed=1)
    assert_same(step(Layer(flavour, kind, x), x), step(Layer("linen", kind, x, "flax"), x))


@each_flavour
def test_complex_parameters_leave_the_state_real(flavour):
    ours = Layer(flavour, "BatchNorm", X, param_dtype=jnp.complex64)
    theirs = Layer("linen", "BatchNorm", X, "flax", param_dtype=jnp.complex64)
    assert_same((ours(X), ours.state), (theirs(X), theirs.state))


@each_flavour
@each_kind
def test_integer_input(flavour, kind):
    x = (X * 20).astype(np.int32)
    ours, theirs = pair(flavour, kind, x)
    assert_same((ours(x), ours.state), (jax.jit(theirs.apply)(theirs.params, theirs.state, x)))


@each_flavour
@pytest.mark.filterwarnings("ignore:scatter inputs have incompatible types")  # Flax's NNX
@pytest.mark.parametrize(("x_dtype", "dtype"), [("float64", None), ("float32", "float64")])
def test_float64(flavour, x_dtype, dtype):
    with jax.enable_x64():
        x = X.astype(x_dtype)
        ours, theirs = (
            jax.jit(layer.apply)(layer.params, layer.state, x)
            for layer in pair(flavour, "BatchNorm", x, dtype=dtype)
        )
        assert_same(ours[0], theirs[0], tolerance=1e-12)
        assert_same(ours[1], theirs[1], tolerance=1e-6)


@each_flavour
@each_kind
def test_bfloat16_parameters_are_rounded_once(flavour, kind):
    options = RANDOM_PARAMETERS | {"param_dtype": jnp.bfloat16, "dtype": jnp.bfloat16}
    x = X.astype(jnp.bfloat16)
    ours, theirs = Layer(flavour, kind, x, **options), Layer("linen", kind, x, "flax", **options)
    theirs.params = ours.params
    assert_same(step(ours, x)[0], step(theirs, x)[0], tolerance=2**-7)


@each_flavour
def test_only_linens_updated_statistics_are_differentiable(flavour):
    def gradient(layer):
        def total(x):
            state = layer.apply(layer.params, layer.state, x)[1]
            return (state["mean"] + state["var"]).sum()

        return jax.jit(jax.grad(total))(X)

    ours, theirs = map(gradient, pair(flavour, "BatchNorm", X, momentum=0.5))
    assert_same(ours, theirs, tolerance=1e-6)
    assert np.any(ours) == (flavour == "linen")


@needs_nnx
@each_kind
def test_nnx_honours_a_promote_dtype(kind):
    def coarse(arrays, dtype):
        return [None if a is None else jnp.round(a).astype(jnp.float16) for a in arrays]

    ours, theirs = pair("nnx", kind, X, promote_dtype=coarse, **RANDOM_PARAMETERS)
    assert_same((ours(3 * X), ours.state), (theirs(3 * X), theirs.state), tolerance=2**-10)


def targets(layer, **call):
    text = stepper(layer, **call).lower(layer.params, layer.state, X).as_text()
    return set(re.findall(r"custom_call @(jaxnorm_\w+)", text))


@each_flavour
@each_kind
def test_training_runs_on_the_kernels(flavour, kind, monkeypatch):
    monkeypatch.delenv("JAXNORM_IMPLEMENTATION", raising=False)
    layer = Layer(flavour, kind, X, activation=jax.nn.relu)
    assert targets(layer, mask=MASK, residual=X) == {"jaxnorm_forward", "jaxnorm_backward"}
    assert not targets(Layer(flavour, kind, X, implementation="xla"))


@each_flavour
def test_running_statistics_take_the_kernels_only_under_a_gradient(flavour, monkeypatch):
    monkeypatch.delenv("JAXNORM_IMPLEMENTATION", raising=False)

    def forward(**options):
        layer = Layer(flavour, "BatchNorm", X, **options)
        apply = jax.jit(
            lambda x: layer.apply(layer.params, layer.state, x, use_running_average=True)
        )
        return apply.lower(X).as_text()

    assert "@jaxnorm" not in forward() and "@jaxnorm_apply" in forward(implementation="native")
    assert "jaxnorm_apply" in targets(Layer(flavour, "BatchNorm", X), use_running_average=True)


@each_flavour
@each_kind
def test_with_jit_disabled(flavour, kind):
    x = normal((3, 5, 4))
    ours, theirs = pair(flavour, kind, x, **RANDOM_PARAMETERS)
    with jax.disable_jit():
        results = [
            with_gradients(layer.apply, layer.params, layer.state, x) for layer in (ours, theirs)
        ]
    assert_same(*results)
