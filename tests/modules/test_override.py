"""`override` and `recalibrate`, on stock models."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from backends import targets
from flavours import Layer, assert_same, cpu_mesh, each_flavour, needs_nnx, nnx, normal
from flax import core, linen

import jaxnorm
import jaxnorm.linen
from jaxnorm import explain, fuse, override

X = 3 * normal((8, 4, 8)) + 1


class Subclass(linen.BatchNorm):
    def __call__(self, x, use_running_average):
        return 2 * super().__call__(x, use_running_average)


class Network(linen.Module):
    norm: type = linen.BatchNorm
    axis_name: str | None = None

    @linen.compact
    def __call__(self, x, train=True):
        for name in ("first", "second"):
            x = linen.relu(self.norm(name=name, axis_name=self.axis_name)(x, not train))
        return x


def trained(model):
    variables = model.init(jax.random.key(0), X)
    return jax.tree.map(lambda a: a + abs(normal(a.shape)), variables)


def nnx_network():
    layers = [nnx.BatchNorm(8, rngs=nnx.Rngs(0)) for _ in range(2)]
    return nnx.Sequential(layers[0], nnx.relu, nnx.Dropout(0.0), layers[1])


@each_flavour
@pytest.mark.parametrize("package", ["flax", "jaxnorm"])
@pytest.mark.parametrize(
    "options",
    [{"momentum": 0.5, "virtual_batch_size": 2}, {"renorm": (2, 1)}],
    ids=["ghost", "renorm"],
)
def test_a_layer_runs_as_if_it_had_the_options(flavour, package, options):
    layer, right = (
        Layer(flavour, "BatchNorm", X, package),
        Layer(flavour, "BatchNorm", X, **options),
    )
    args = layer.params, layer.state, X
    apply = jax.jit(layer.apply)
    before = apply(*args)
    assert_same(override(apply, **options)(*args), right.apply(*args))
    assert_same(apply(*args), before)


@pytest.mark.parametrize("norm", [linen.BatchNorm, jaxnorm.linen.BatchNorm, Subclass])
@pytest.mark.parametrize("order", ["alone", "inside", "outside"])
def test_freezing(norm, order):
    model = Network(norm)
    variables, apply = trained(model), functools.partial(model.apply, mutable="batch_stats")
    freeze = functools.partial(override, use_running_average=True)
    frozen = {"alone": freeze(apply), "inside": fuse(freeze(apply)), "outside": freeze(fuse(apply))}
    assert_same(frozen[order](variables, X), apply(variables, X, False))
    gradient = jax.jit(jax.grad(lambda x: frozen[order](variables, x)[0].sum()))
    assert "jaxnorm_backward_apply" in targets(gradient.lower(X).as_text())
    if norm is not Subclass:
        fused = () if order == "alone" else ("relu",)
        assert [row.fused for row in explain(frozen[order], variables, X)] == [fused] * 2


def test_where_picks_layers_by_path_and_overrides_nest():
    variables = trained(Network())
    apply = functools.partial(Network().apply, mutable="batch_stats")
    still = override(apply, where=lambda path: path == ("first",), update_stats=False)
    state = override(still, momentum=0.0)(variables, X)[1]["batch_stats"]
    assert_same(state["first"], variables["batch_stats"]["first"])
    hidden = Network().apply(variables, X, mutable=True, capture_intermediates=True)[1]
    hidden = linen.relu(hidden["intermediates"]["first"]["__call__"][0])
    assert_same(state["second"]["mean"], hidden.mean((0, 1)))


@needs_nnx
@pytest.mark.parametrize("way", ["function", "module", "jit", "fuse inside", "fuse outside"])
def test_nnx(way):
    import jaxnorm.nnx

    model, call = nnx_network(), lambda model, x: model(x)
    freeze = functools.partial(override, where=lambda p: p == ("layers", "3"), update_stats=False)
    {
        "function": lambda: freeze(call)(model, X),
        "module": lambda: freeze(model)(X),
        "jit": lambda: freeze(nnx.jit(call))(model, X),
        "fuse inside": lambda: freeze(jaxnorm.nnx.fuse(model))(X),
        "fuse outside": lambda: jaxnorm.nnx.fuse(freeze(model))(X),
    }[way]()
    assert_same(model.layers[0].mean[...], X.mean((0, 1)) / 100)
    assert not model.layers[3].mean[...].any()


@pytest.mark.parametrize("kind", ["shard_map", "pmap"])
def test_synchronizing(kind):
    variables, mesh = trained(Network()), cpu_mesh(4)
    apply = functools.partial(Network().apply, variables, mutable="batch_stats")
    synchronized = fuse(override(apply, axis_name="d"))
    if kind == "pmap":
        mapped = jax.pmap(synchronized, "d", out_axes=(0, None), devices=list(mesh.devices))
        y, state = mapped(X.reshape(4, 2, 4, 8))
    else:
        specs = {"in_specs": jax.P("d"), "out_specs": (jax.P("d"), jax.P())}
        y, state = jax.jit(jax.shard_map(synchronized, mesh=mesh, **specs))(X)
    assert_same((np.reshape(y, X.shape), state), apply(X))


def test_a_layer_that_cannot_be_changed_is_an_error():
    def apply(variables):
        with linen.intercept_methods(lambda call, args, kwargs, _: call(*args, **kwargs)):
            return Network().apply(variables, X, False)

    with pytest.raises(ValueError, match="cannot change BatchNorm, because it has another"):
        override(apply, use_running_average=True)(trained(Network()))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({}, TypeError, "at least one of the options"),
        ({"epsilon": 1}, TypeError, "no option epsilon"),
        ({"where": "first", "momentum": 0}, TypeError, "where must be a function of a path"),
        ({"where": lambda _: False, "momentum": 0}, ValueError, r"refused all: \('first',\)"),
        ({"use_running_average": None}, TypeError, "use_running_average must be True or False"),
        ({"momentum": 2}, ValueError, "momentum weights the old value"),
        ({"axis_name": "d"}, ValueError, "axis_name='d' is not bound"),
    ],
)
def test_errors(options, error, message):
    with pytest.raises(error, match=message):
        override(Network().apply, **options)(trained(Network()), X, mutable=True)


def test_a_model_with_no_batch_norm_is_an_error():
    with pytest.raises(ValueError, match="called none"):
        override(jnp.sin, momentum=0.5)(X)


BATCHES = [X + 100, 2 * X[:3] + 100]
SEEN = np.concatenate(BATCHES)


@pytest.mark.parametrize(
    "norm", [linen.BatchNorm, functools.partial(jaxnorm.linen.BatchNorm, momentum=None)]
)
@pytest.mark.parametrize("container", [dict, core.freeze])
def test_recalibrating_linen_twice(norm, container):
    model = Network(norm, axis_name="unbound")
    variables = trained(model)
    variables["batch_stats"] = jax.tree.map(lambda a: a * np.nan, variables["batch_stats"])
    first = jaxnorm.linen.recalibrate(model, container(variables), [X])
    second = jaxnorm.linen.recalibrate(model, first, iter(BATCHES), train=False)
    assert jax.tree.structure(second) == jax.tree.structure(container(variables))
    assert_same(second["params"], container(variables["params"]))
    state = second["batch_stats"]["first"]
    assert_same((state["mean"], state["var"]), (SEEN.mean((0, 1)), SEEN.var((0, 1))))


def test_recalibrating_leaves_other_state_and_serves_scanned_layers():
    class Step(linen.Module):
        @linen.compact
        def __call__(self, x, _):
            linen.SpectralNorm(linen.Dense(8))(x, update_stats=True)
            return x + 1, linen.BatchNorm(False)(x)

    axes = {"variable_axes": {"params": 0, "batch_stats": 0}, "split_rngs": {"params": True}}
    model = linen.scan(Step, length=2, **axes)()
    variables = model.init(jax.random.key(0), X, None)
    state = jaxnorm.linen.recalibrate(model, variables, BATCHES, None)["batch_stats"]
    assert_same(state["BatchNorm_0"]["mean"], SEEN.mean((0, 1)) + np.float32([[0], [1]]))
    assert_same(state["SpectralNorm_0"], variables["batch_stats"]["SpectralNorm_0"])


@needs_nnx
def test_recalibrating_nnx_twice():
    import jaxnorm.nnx

    model = nnx_network()
    model.eval()
    structure = jax.tree.structure(model)
    for batches in ([X], iter(BATCHES)):
        jaxnorm.nnx.recalibrate(model, batches)
    assert jax.tree.structure(model) == structure
    norm = model.layers[0]
    assert_same((norm.mean[...], norm.var[...]), (SEEN.mean((0, 1)), SEEN.var((0, 1))))


@pytest.mark.parametrize(
    ("batches", "error", "message"),
    [([], ValueError, "at least one batch"), (X, TypeError, r"pass \[batch\]")],
)
def test_recalibration_s_errors(batches, error, message):
    with pytest.raises(error, match=message):
        jaxnorm.linen.recalibrate(Network(), trained(Network()), batches)


def test_recalibrating_spares_another_layer_s_mean_and_count():
    class Model(linen.Module):
        @linen.compact
        def __call__(self, x):
            for name in ("count", "mean", "var"):
                self.variable("batch_stats", name, jnp.full, (), 1000.0)
            return linen.BatchNorm(True)(x)

    variables = Model().init(jax.random.key(0), X)
    state = jaxnorm.linen.recalibrate(Model(), variables, BATCHES)["batch_stats"]
    assert [state[name] for name in ("count", "mean", "var")] == [1000] * 3
    assert_same(state["BatchNorm_0"]["mean"], SEEN.mean((0, 1)))


@pytest.mark.parametrize("is_taken", [True, False])
def test_recalibrating_a_layer_in_a_branch(is_taken):
    class Model(linen.Module):
        def setup(self):
            self.norm = linen.BatchNorm(True)

        def __call__(self, x):
            if self.is_initializing():
                return self.norm(x)
            return linen.cond(is_taken, lambda own, x: own.norm(x), lambda _, x: x, self, x)

    variables = Model().init(jax.random.key(0), X)
    state = jaxnorm.linen.recalibrate(Model(), variables, BATCHES)["batch_stats"]["norm"]
    assert_same(state["var"], SEEN.var((0, 1)) if is_taken else np.ones(8, "float32"))
