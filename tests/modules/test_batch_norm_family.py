"""Ghost batch norm, batch renormalization, and instance norm with running statistics."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from backends import targets
from flavours import (
    RANDOM_PARAMETERS,
    Layer,
    assert_same,
    cpu_mesh,
    each_flavour,
    each_implementation,
    needs_nnx,
    nnx,
    normal,
    with_gradients,
)
from jax import lax
from jax.sharding import AxisType, Mesh

import jaxnorm

X = 2 * normal((8, 3, 8)) + np.arange(8, dtype=np.float32)[:, None, None] / 2
MASK = (normal((8, 3, 1), seed=1) > -0.5) & (np.arange(8) >= 2)[:, None, None]  # an empty run
STATE = {"mean": normal(8, seed=2), "var": np.exp(normal(8, seed=3))}
EPS = 1e-5


def reference(params, state, x, size, mask=True, renorm=None, unbiased=False):
    """y and the next state, by the papers' formulas, one run after the other."""
    ys, means, variances = [], [], []
    for start in range(0, len(x), size):
        run, where = x[start : start + size], np.broadcast_to(mask, X.shape)[start : start + size]
        if not (count := where[..., 0].sum()):
            ys.append(0 * run + params["bias"])
            continue
        mean, var = run.mean((0, 1), where=where), run.var((0, 1), where=where)
        y = (run - mean) / jnp.sqrt(var + EPS)
        if renorm:
            std = jnp.sqrt(state["var"] + EPS)
            r = jnp.clip(jnp.sqrt(var + EPS) / std, 1 / renorm[0], renorm[0])
            d = jnp.clip((mean - state["mean"]) / std, -renorm[1], renorm[1])
            y = y * lax.stop_gradient(r) + lax.stop_gradient(d)
        ys.append(y * params["scale"] + params["bias"])
        means.append(mean)
        variances += [var * count / (count - unbiased)] if count > unbiased else []
    batch = {"mean": sum(means) / len(means), "var": sum(variances) / len(variances)}
    return jnp.concatenate(ys), jax.tree.map(lambda a, b: 0.75 * a + 0.25 * b, state, batch)


def layer_of(flavour, kind="BatchNorm", **options):
    return Layer(flavour, kind, X, epsilon=EPS, momentum=0.75, **RANDOM_PARAMETERS, **options)


def both_ways(forward, params):
    return jax.jit(lambda *args: with_gradients(lambda p, x: forward(p, STATE, x), *args))(
        params, X
    )


@each_flavour
@each_implementation
@pytest.mark.parametrize(
    ("size", "renorm", "mask", "unbiased"),
    [
        (2, None, None, False),
        (2, None, MASK, True),
        (8, None, None, True),
        (None, (1.5, 2.0), None, False),
        (None, (1.5, 2.0), MASK, False),
        (4, (1.5, 2.0), MASK, True),
    ],
    ids=["ghost", "masked ghost", "one run", "renorm", "masked renorm", "both"],
)
def test_batch_norm(flavour, implementation, size, renorm, mask, unbiased):
    options = {"virtual_batch_size": size, "renorm": renorm, "unbiased_running_var": unbiased}
    layer = layer_of(flavour, implementation=implementation, **options)
    assert layer.state.keys() == STATE.keys()
    right = functools.partial(reference, size=size or 8, renorm=renorm, unbiased=unbiased)
    assert_same(
        both_ways(functools.partial(layer.apply, mask=mask), layer.params),
        both_ways(functools.partial(right, mask=True if mask is None else mask), layer.params),
    )


@each_flavour
@pytest.mark.parametrize(("mask", "unbiased"), [(None, False), (MASK, True)], ids=["all", "masked"])
def test_instance_norm_with_running_statistics(flavour, mask, unbiased):
    options = {"track_running_stats": True, "use_running_average": False}
    layer = layer_of(flavour, "InstanceNorm", unbiased_running_var=unbiased, **options)
    right = functools.partial(reference, size=1, unbiased=unbiased)
    assert_same(
        both_ways(functools.partial(layer.apply, mask=mask), layer.params),
        both_ways(functools.partial(right, mask=True if mask is None else mask), layer.params),
        2e-4,  # a sample may have one position
    )
    assert not Layer(flavour, "InstanceNorm", X).state


@each_flavour
def test_instance_norm_is_pytorch_s(flavour):
    torch = pytest.importorskip("torch")
    theirs = torch.nn.InstanceNorm1d(8, EPS, momentum=0.25, track_running_stats=True)
    options = {"epsilon": EPS, "momentum": 0.75, "track_running_stats": True}
    options |= {"unbiased_running_var": True}
    train, evaluate = (
        Layer(flavour, "InstanceNorm", X, use_running_average=mode, **options)
        for mode in (False, True)
    )
    for ours, x in ((train, X), (train, 1 - X), (evaluate, X)):
        evaluate.state = train.state
        y = theirs.train(ours is train)(torch.from_numpy(x).mT).mT.numpy()
        assert_same(ours(x), y)
        assert_same(
            ours.state, {"mean": theirs.running_mean.numpy(), "var": theirs.running_var.numpy()}
        )


@needs_nnx
def test_nnx_modes_reach_instance_norm():
    import jaxnorm.nnx

    layer = jaxnorm.nnx.InstanceNorm(8, track_running_stats=True, rngs=nnx.Rngs(0))
    assert_same(nnx.view(layer, use_running_average=True)(X), X)
    layer.eval()
    assert_same(layer(X), X)


def test_ghost_batch_norm_makes_the_calls_of_batch_norm_and_renormalization_one_more():
    def calls(**options):
        layer = layer_of("linen", **options)
        step = functools.partial(with_gradients, lambda p, x: layer.apply(p, STATE, x))
        return targets(jax.jit(step).lower(layer.params, X).as_text())

    assert calls(virtual_batch_size=2) == calls() == ["jaxnorm_forward", "jaxnorm_backward"]
    assert sorted(calls(renorm=(3, 5))) == sorted([*calls(), "jaxnorm_moments"])


@pytest.mark.parametrize("size", [1, 2, 4, 8, None])
@pytest.mark.parametrize("kind", ["shard_map", "vmap", "auto", "explicit"])
def test_several_devices_give_what_one_does(kind, size):
    options = {"virtual_batch_size": size, "renorm": None if size else (1.5, 2.0)}
    options |= {"unbiased_running_var": True}
    whole, mesh = layer_of("linen", **options), cpu_mesh(4)
    named = layer_of("linen", axis_name="d", **options)

    def forward(params, state, x):
        if kind == "vmap":
            mapped = jax.vmap(named.apply, (None, None, 0), axis_name="d")
            y, state = mapped(params, state, x.reshape(4, 2, 3, 8))
            return y.reshape(x.shape), jax.tree.map(lambda a: a[0], state)
        if kind == "auto":
            return whole.apply(params, state, lax.with_sharding_constraint(x, jax.P("d")))
        if kind == "explicit":
            return whole.apply(params, state, jax.sharding.reshard(x, jax.P("d")))

        def on_device(x):
            y, new = named.apply(params, state, x)
            return y, lax.pmean(new, "d")

        return jax.shard_map(on_device, in_specs=jax.P("d"), out_specs=(jax.P("d"), jax.P()))(x)

    expected = both_ways(whole.apply, whole.params)
    types = (AxisType.Explicit if kind == "explicit" else AxisType.Auto,)
    with jax.set_mesh(Mesh(mesh.devices, ("d",), axis_types=types)):
        assert_same(both_ways(forward, jax.device_get(whole.params)), expected, 1e-4)


def test_the_function_under_transforms_with_parameters_for_each_sample():
    def ours(x, scale):
        y, moments = jaxnorm.batch_norm(x, scale, axis=1, virtual_batch_size=4, residual=x)
        return jax.nn.relu(y).sum(-1) + moments.mean * moments.var / moments.count

    def right(x, scale):
        runs = x.reshape(2, 4, 3, 8)
        y = jax.nn.standardize(runs, (1, 3), epsilon=EPS).reshape(x.shape) * scale[..., None] + x
        return jax.nn.relu(y).sum(-1) + x.mean((0, 2)) * runs.var((1, 3)).mean(0) / 64

    def transformed(f):
        def loss(x, scale):
            return jnp.sin(jax.checkpoint(f)(x, scale)).sum()

        second = jax.jvp(jax.grad(loss, (0, 1)), (X, X[..., 0]), (1 - X, X[..., 1]))
        return second, jax.vmap(f, (0, None))(np.stack([X, -X]), X[..., 0])

    expected = jax.jit(lambda: transformed(right))()
    assert_same(jax.jit(lambda: transformed(jaxnorm.fuse(ours)))(), expected, 2e-4)
    assert jaxnorm.explain(jaxnorm.fuse(ours), X, X[..., 0])[0].fused == ("residual", "relu")


@each_flavour
def test_the_limits_of_renormalization_may_be_traced(flavour):
    def y(r_max, d_max):
        layer = Layer(flavour, "BatchNorm", X, renorm=(r_max, d_max))
        return layer.apply({"scale": X[0, 0], "bias": X[0, 1]}, STATE, X)[0]

    assert_same(jax.jit(y)(1.5, 2.0), y(1.5, 2.0))


@each_flavour
def test_pooled_moments_include_the_spread_between_runs(flavour):
    layer = Layer(flavour, "BatchNorm", X, momentum=None, virtual_batch_size=2)
    layer(X)
    assert_same(layer.state["var"], X.var((0, 1)))


@each_flavour
@pytest.mark.parametrize(
    ("kind", "options", "error", "message"),
    [
        ("BatchNorm", {"virtual_batch_size": 3}, ValueError, "divide the batch of 8, got 3"),
        ("BatchNorm", {"virtual_batch_size": 0}, ValueError, "virtual_batch_size must be positive"),
        ("BatchNorm", {"virtual_batch_size": 2.0}, TypeError, "virtual_batch_size must be an int"),
        ("BatchNorm", {"virtual_batch_size": 2, "axis": 0}, ValueError, "must be the batch"),
        ("BatchNorm", {"renorm": True}, TypeError, r"renorm must be a pair \(r_max, d_max\)"),
        ("BatchNorm", {"renorm": (0.5, 1)}, ValueError, "r_max must be at least 1"),
        ("BatchNorm", {"renorm": (2, None)}, TypeError, "d_max must be a scalar"),
        ("BatchNorm", {"renorm": (2, 1), "track_running_stats": False}, ValueError, "must be True"),
        ("InstanceNorm", {"track_running_stats": True, "momentum": None}, ValueError, "momentum"),
    ],
)
def test_errors(flavour, kind, options, error, message):
    with pytest.raises(error, match=message):
        Layer(flavour, kind, X, **options)(X)
