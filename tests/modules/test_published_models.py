"""`fuse` on models that others wrote."""

import functools
import importlib.util
import operator

import folded
import jax
import numpy as np
import pytest
from flavours import cpu_mesh, normal

import jaxnorm
from benchmarks import published

pytestmark = [
    pytest.mark.large,
    pytest.mark.skipif(
        not importlib.util.find_spec("transformers"), reason="their Flax models need JAX 0.10"
    ),
]


def distance(ours, theirs):
    """Relative, over whole trees."""
    a, b = (np.concatenate(list(map(np.ravel, jax.tree.leaves(tree)))) for tree in (ours, theirs))
    return np.linalg.norm(a - b) / np.linalg.norm(b)


def run(forward, *args):
    step = published.training_step(forward).lower(*args)
    return step.compile({"xla_backend_optimization_level": 0})(*args)


def test_resnet_50():
    # In float32 some of its million ReLUs fall on the other side, which moves the gradient by 1%.
    with jax.enable_x64(True):
        model = published.resnet("float64")
        args = jax.tree.map(np.float64, (model.params, model.state, normal((2, 3, 64, 64))))
        report = jaxnorm.explain(jaxnorm.fuse(model.forward), *args)
        results = [run(f, *args) for f in (jaxnorm.fuse(model.forward), model.forward)]
    assert len(report) == 53
    assert {(row.reason, row.left) for row in report} == {(None, None)}
    assert sum(row.fused == ("residual", "relu") for row in report) == 16
    assert sum(row.fused == ("relu",) for row in report) == 33  # the other four are shortcuts
    for ours, theirs in zip(*results, strict=True):
        assert distance(ours, theirs) < 1e-9


@pytest.mark.parametrize("kind", ["shard_map", "pmap"])
def test_synchronized_resnet_50_is_that_of_the_whole_batch(kind):
    with jax.enable_x64(True):
        model, mesh = published.resnet("float64"), cpu_mesh(2)
        args = jax.tree.map(np.float64, (model.params, model.state, normal((4, 3, 32, 32))))
        forward = jaxnorm.fuse(jaxnorm.override(model.forward, axis_name="d"))
        if kind == "pmap":
            options = {"in_axes": (None, None, 0), "out_axes": (0, None)}
            mapped = jax.pmap(forward, "d", devices=list(mesh.devices), **options)
            ours = mapped(*args[:2], args[2].reshape(2, 2, 3, 32, 32))
        else:
            specs = (jax.P(), jax.P(), jax.P("d")), (jax.P("d"), jax.P())
            ours = jax.jit(
                jax.shard_map(forward, mesh=mesh, in_specs=specs[0], out_specs=specs[1])
            )(*args)
        assert max(map(distance, ours, jax.jit(model.forward)(*args))) < 1e-9


def test_conditional_unet():
    model = published.unet(widths=(32, 64))
    args = model.params, model.state, normal((2, 4, 8, 8))
    report = jaxnorm.explain(jaxnorm.fuse(model.forward), *args)
    assert not report.missed and all(row.kernels for row in report)
    # The residual stream goes on past a norm, so its adds stay outside.
    assert {row.left for row in report} == {
        None,
        "pre-bias: its sum has a second consumer",
        "add before it: only layer and RMS norm take a sum of two whole arrays",
    }
    # Before attention a norm feeds a convolution, and has nothing to take in.
    in_blocks = [row for row in report if "attentions" not in row.where]
    assert len(in_blocks) == 17
    assert all("silu" in row.fused for row in in_blocks)
    assert all("pre-bias" in row.fused for row in in_blocks if row.where.endswith("norm2"))
    ours, theirs = (run(f, *args)[:2] for f in (jaxnorm.fuse(model.forward), model.forward))
    assert max(map(distance, ours, theirs)) < 2e-5


@pytest.mark.parametrize(
    ("make", "depth"), [(published.gpt2, "n_layer"), (published.llama, "num_hidden_layers")]
)
def test_language_models(make, depth):
    model = make(**{depth: 6})  # the later layers are the same code again
    args = model.params, model.state, normal((2, 16))
    report = jaxnorm.explain(jaxnorm.fuse(model.forward), *args)
    assert len(report) == 2 * 6 + 1
    assert {(row.reason, row.left) for row in report} == {(None, None)}
    assert all("add" in row.fused for row in report[1:])
    ours, theirs = (run(f, *args)[:2] for f in (jaxnorm.fuse(model.forward), model.forward))
    assert max(map(distance, ours, theirs)) < 2e-5


@pytest.mark.parametrize("frozen", [False, True])
def test_folding_on_pretrained_weights_and_their_own_activations(small_gpu, frozen):
    model = pytest.importorskip("transformers").FlaxResNetModel.from_pretrained(
        "microsoft/resnet-50"
    )
    image = np.float32(pytest.importorskip("skimage.data").astronaut()[::2, ::2] / 64 - 2)
    variables, x = model.params, np.stack([image, image[::-1, ::-1]])
    options = {"capture_intermediates": True, "mutable": "intermediates"}
    seen = jax.jit(functools.partial(model.module.apply, **options))(variables, x)[1]
    for stage in "012":
        block = functools.partial(descend, path=f"encoder/stages/{stage}/layers/1/layer")
        u = block(seen["intermediates"])["1"]["__call__"][0]
        last = block(variables["params"])["2"]
        product, norm = last["convolution"], last["normalization"]
        layer = folded.Layer(features=4 * u.shape[-1], frozen=frozen, activation="relu")
        own = folded.variables_for(layer, u) | {"params": {"product": product, "norm": norm}}
        assert folded.row(layer, own, u).folded
        folded.assert_as_exact_as_flax(layer, own, u, normal((*u.shape[:-1], layer.features)) + 0.3)


def descend(tree, path):
    return functools.reduce(operator.getitem, path.split("/"), tree)
