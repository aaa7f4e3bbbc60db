"""Batch norms that become part of the product before them, with a GPU's choices run on the CPU."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from backends import targets
from flax import linen as nn
from folded import (
    PRODUCTS,
    Layer,
    assert_as_exact_as_flax,
    results,
    row,
    stock,
    variables_for,
)
from formulas import assert_close
from hlo import collectives
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding

import jaxnorm
from jaxnorm import explain, fuse

SHAPE = (8, 12, 12, 8)


def problem(layer, seed=0):
    rng = np.random.default_rng(seed)
    u = np.float32(rng.standard_normal(SHAPE))
    variables = variables_for(layer, u)
    variables["batch_stats"]["norm"]["var"] = abs(variables["batch_stats"]["norm"]["var"]) + 0.5
    y, _ = jax.eval_shape(
        functools.partial(layer.clone(axis_name=None).apply, mutable=True), variables, u
    )
    return variables, u, np.float32(rng.standard_normal(y.shape))


def hardened(name, variables, u, dy):
    params, rng = variables["params"], np.random.default_rng(1)
    if name.startswith("mean"):
        u = u + float(name.split()[-1])
    if name == "ReLU's output":
        u = np.maximum(u, 0)
    if name == "a constant input channel":
        u[..., 0] = 7
    if name == "a constant output channel":
        u[..., 0] = 7
        params["product"]["kernel"][..., 1:, :8] = 0
    if name == "a huge channel":
        u[..., 0] *= 1000
        # No weight near 0, whose one large gain would decide each error by chance.
        params["product"]["kernel"][..., 0, :] += 2
    if name == "rank 2":
        u = u[..., :2] @ rng.standard_normal((2, u.shape[-1]))
    if name == "a scale of 0":
        params["norm"]["scale"][::2] = 0
    if name.startswith("mean") or name == "ReLU's output":
        dy = dy + 0.3
    if name == "dy's mean is 30":
        dy = dy + 30
    return variables, u, dy


HARD = ["usual", "mean 10", "mean 100", "ReLU's output", "a constant input channel"]
HARD += ["a constant output channel", "a huge channel", "rank 2", "a scale of 0", "dy's mean is 30"]


@pytest.mark.parametrize("name", HARD)
@pytest.mark.parametrize(
    ("layer", "trained"),
    [
        (Layer(), ("kernel", "scale", "bias")),
        (Layer(frozen=True), ("kernel", "scale", "bias")),
        (Layer("3x3", frozen=True), ("kernel", "bias")),
        (Layer("3x3", frozen=True), ("kernel", "scale", "bias")),
        (Layer(frozen=True, dtype="float32"), ("kernel", "bias")),
    ],
    ids=["training", "frozen", "3x3 frozen", "3x3 with a trained scale", "float32 frozen"],
)
def test_hard_inputs(small_gpu, layer, trained, name):
    variables, u, dy = hardened(name, *problem(layer))
    assert row(layer, variables, u).folded
    assert_as_exact_as_flax(layer, variables, u, dy, trained=trained)


@pytest.mark.parametrize(
    "layer",
    [
        *(Layer(product, frozen=True, activation="relu") for product in PRODUCTS),
        *(Layer(product, activation="relu") for product in ("strided 1x1", "dense")),
        *(
            Layer(activation=name, residual=True)
            for name in ("relu", "relu6", "leaky_relu", "silu")
        ),
        Layer("3x3", frozen=True, activation="hard_swish", residual=True),
    ],
    ids=lambda layer: f"{layer.product},{layer.frozen},{layer.activation},{layer.residual}",
)
def test_products_and_neighbours(small_gpu, layer):
    variables, u, dy = problem(layer)
    assert row(layer, variables, u).folded
    trained = ("kernel", "scale") if "1x1" in layer.product else ("kernel",)
    assert_as_exact_as_flax(layer, variables, u, dy, trained=trained)
    step = functools.partial(results, layer, fuse, trained=trained)
    assert not targets(jax.jit(step).lower(variables, u, dy).as_text())


def test_sums_of_the_input_s_gradient_vanish_as_they_do_unfolded(small_gpu):
    """A rounding that drops the small share of the means would show in the layer before."""
    layer, rng = Layer(), np.random.default_rng(0)
    u, dy = (np.float32(rng.standard_normal((16, 32, 32, size))) for size in (8, 64))
    du = np.float64(results(layer, fuse, problem(layer)[0], u, dy)["du"]).reshape(-1, 8)
    assert (abs(du.sum(0)) < 2**-7 * np.linalg.norm(du, axis=0)).all()


def given(x, **options):
    ones = jnp.ones(x.shape[-1])
    return jaxnorm.normalize(x, ones, ones, ones, **options)


def dense(u, w):
    return u @ w.astype(u.dtype)


def trained(x, **options):
    return jaxnorm.batch_norm(x, **options)[0]


BF16, U, W = jnp.bfloat16, (512, 8), (8, 64)
LEFT = {
    "something else uses": (lambda u, w: (given(x := dense(u, w)), x), BF16),
    "does not come straight from": (
        lambda u, w: given(jnp.concatenate([dense(u, w), u], 1)),
        BF16,
    ),
    "mask": (lambda u, w: trained(dense(u, w), mask=u[:, :1] > 0), BF16),
    "for each sample": (lambda u, w: trained(dense(u, w), scale=dense(u + 1, w)), BF16),
    "range of float16": (lambda u, w: given(dense(u, w)), jnp.float16),
    "range of float32": (lambda u, w: given(dense(u, w), epsilon=0), jnp.float32),
    "differ in type": (lambda u, w: given(dense(u, w), dtype="float32"), BF16),
    "rounded twice": (lambda u, w: given(u @ jnp.sin(w.astype(BF16))), BF16),
    "less exact": (lambda u, w: trained(dense(u, w)), jnp.float32),
    "native": (lambda u, w: given(dense(u, w), implementation="native"), BF16),
    "would cost more": (lambda u, w: given(dense(u[:2], w)), BF16),
    "widens too little": (lambda u, w: trained(dense(u, w[:, :16])), BF16),
}


@pytest.mark.parametrize("cause", LEFT)
def test_the_report_says_why_a_norm_is_not_folded(small_gpu, cause):
    function, dtype = LEFT[cause]
    report = explain(fuse(function), jnp.ones(U, dtype), jnp.ones(W))
    assert not report[0].folded and cause in report[0].not_folded and cause in str(report)


def test_float16_keeps_a_constant_channel_whose_folded_weights_would_overflow(small_gpu):
    def function(u, w):
        return jaxnorm.normalize(dense(u, w), jnp.full(64, 2400.0), jnp.zeros(64))

    assert not fuse(function)(jnp.ones(U, jnp.float16), jnp.full(W, 300.0)).any()


def test_the_report_says_what_was_folded():
    def function(u, w):
        return nn.relu(given(dense(u, w)))

    report = explain(fuse(function), jnp.ones(U, BF16), jnp.ones(W))
    assert (report[0].folded, report[0].kernels, report[0].fused) == (True, False, ("relu",))
    assert "folded into the dense layer before it" in str(report) and "Folded: 1" in str(report)
    assert "folding" in explain(function, jnp.ones(U, BF16), jnp.ones(W))[0].gain


def test_the_platform_is_that_of_the_lowering():
    @jax.jit
    @jax.grad
    @fuse
    def gradient(w, u):
        return nn.relu(trained(dense(u, w))).astype("float32").sum()

    with jax.default_device(jax.devices("cpu")[0]):
        traced = gradient.trace(jnp.ones((64, 512)), jax.ShapeDtypeStruct((2**17, 64), BF16))
    assert not targets(traced.lower(lowering_platforms=("cuda",)).as_text())
    on_cpu = traced.lower(lowering_platforms=("cpu",)).as_text()
    assert targets(on_cpu) == ["jaxnorm_forward", "jaxnorm_backward"]


def test_a_folded_model_exports_with_no_waiver():
    layer = Layer("3x3", frozen=True, activation="relu", dtype="float32")
    variables, u, _ = problem(layer)
    function = jax.jit(fuse(functools.partial(layer.apply, variables)))
    any_batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 12, 12, 8"), u.dtype)
    assert explain(function, any_batch)[0].folded
    program = jax.export.export(function, platforms=["cpu", "cuda"])(any_batch)
    assert_close(program.call(u[:3]), layer.apply(variables, u[:3]))


def test_an_unfolded_norm_takes_the_kernels_only_under_a_gradient():
    def loss(x):
        return nn.relu(given(x)).sum()

    x = jnp.ones(U)
    assert not targets(jax.jit(fuse(loss)).lower(x).as_text())
    for function in (loss, fuse(loss)):
        gradient = jax.value_and_grad(function)
        assert targets(jax.jit(gradient).lower(x).as_text())
        assert explain(gradient, x)[0].kernels and not explain(function, x)[0].kernels


def norm_of(arrays):
    return np.linalg.norm(np.concatenate([np.float64(a).ravel() for a in jax.tree.leaves(arrays)]))


def assert_near(found, right, tolerance=0.02):
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(right), strict=True):
        assert a.shape == b.shape and a.dtype == b.dtype
        assert norm_of(np.float64(a) - np.float64(b)) <= tolerance * norm_of(b)


def loss_of(layer, variables, wrap):
    def loss(params, u):
        y, _ = layer.apply(variables | {"params": params}, u.astype(layer.dtype), mutable=True)
        return jnp.sin(y.astype("float32")).sum()

    return wrap(loss)


def both(array):
    return jax.tree.map(lambda a: jnp.stack([a, a * 0.9]), array)


TRANSFORMS = {
    "jvp": lambda f, p, u: jax.jvp(jax.grad(f), (p, u), (jax.tree.map(jnp.cos, p), u))[1],
    "grad of vmap": lambda f, p, u: jax.grad(lambda p: jax.vmap(f, (None, 0))(p, both(u)).sum())(p),
    "vmap of grad": lambda f, p, u: jax.vmap(jax.grad(f), (0, None))(both(p), u),
    "remat": lambda f, p, u: jax.grad(jax.checkpoint(f))(p, u),
    "scan": lambda f, p, u: jax.grad(lambda p: lax.map(lambda u: f(p, u), both(u)).sum())(p),
}


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_under_a_transform(small_gpu, name, frozen):
    layer = Layer(frozen=frozen, activation="silu")
    variables, u, _ = problem(layer)
    ours, right = (
        jax.jit(functools.partial(TRANSFORMS[name], loss_of(each, variables, wrap)))(
            variables["params"], u
        )
        for each, wrap in ((layer, fuse), (layer.clone(dtype="float32"), stock))
    )
    assert_near(ours, right, 0.05)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("how", ["Auto", "Explicit", "shard_map", "unchecked", "pmap"])
def test_on_several_devices(small_gpu, how, frozen):
    layer = Layer(frozen=frozen, activation="silu", residual=True)
    variables, u, dy = problem(layer)
    u[4:] += 2
    right = results(layer.clone(dtype="float32"), stock, variables, u.astype(BF16), dy.astype(BF16))
    axis_type = AxisType.Auto if how == "Auto" else AxisType.Explicit
    mesh = Mesh(jax.devices("cpu")[:2], ("d",), axis_types=(axis_type,))
    layer = layer if how in ("Auto", "Explicit") else layer.clone(axis_name="d")
    forward = fuse(lambda p, u: layer.apply(variables | {"params": p}, u, mutable="batch_stats"))
    if how == "pmap":
        each = jax.pmap(
            forward, "d", in_axes=(None, 0), out_axes=(0, None), devices=list(mesh.devices)
        )

        def forward(p, u):
            y, state = each(p, u.reshape(2, -1, *u.shape[1:]))
            return y.reshape(dy.shape), state

    elif layer.axis_name:
        specs = {"in_specs": (jax.P(), jax.P("d")), "out_specs": (jax.P("d"), jax.P())}
        forward = jax.shard_map(forward, mesh=mesh, check_vma=how == "shard_map", **specs)

    def step(params, u, dy):
        y, pull_back, state = jax.vjp(forward, params, u, has_aux=True)
        (gradients, du), statistics = pull_back(dy), state["batch_stats"]["norm"]
        named = {f"d{k}": v for k, v in (gradients["product"] | gradients["norm"]).items()}
        return {"y": y.astype("float32"), "du": du.astype("float32"), **named, **statistics}

    large = u.astype(BF16), dy.astype(BF16)
    if how == "pmap":
        assert_near(step(variables["params"], *large), right)
        return
    with jax.set_mesh(mesh):
        args = variables["params"], *jax.device_put(large, NamedSharding(mesh, jax.P("d")))
        compiled = jax.jit(step).lower(*args).compile()
        assert_near(compiled(*args), right)
    assert not targets(compiled.as_text())
    assert {kind for kind, _ in collectives(compiled)} == {"all-reduce"}
