"""`fuse` on Flax's own layers."""

import functools
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from backends import targets
from flavours import (
    RANDOM_PARAMETERS,
    Layer,
    assert_same,
    each_flavour,
    each_kind,
    needs_nnx,
    nnx,
    normal,
    with_gradients,
)
from flax import errors
from flax import linen as nn

import jaxnorm
import jaxnorm.linen
from jaxnorm import explain, fuse
from jaxnorm._layers import flax_options

if nnx:
    import jaxnorm.nnx

X = jnp.asarray(normal((4, 3, 5, 8)))
KEY = jax.random.key(0)


def kernels(function, *args):
    return targets(jax.jit(function).lower(*args).as_text())


@each_flavour
@each_kind
@pytest.mark.parametrize(
    "options", [{}, {"use_bias": False, "epsilon": 0.1}, {"dtype": jnp.bfloat16}], ids=str
)
def test_a_stock_layer_is_swapped(flavour, kind, options):
    masked = "epsilon" in options and kind != "GroupNorm"  # Flax's needs a mask for each channel
    mask = np.arange(8) > 0 if kind in ("LayerNorm", "RMSNorm") else np.arange(5)[:, None] > 0
    call = {"mask": mask} if masked else {}
    layer = Layer(flavour, kind, X, "flax", **RANDOM_PARAMETERS, **options)

    def block(params, state, x):
        y, state = layer.apply(params, state, x, **call)
        return nn.silu(y + x.astype(y.dtype)), state

    args = layer.params, layer.state, X
    (row,) = explain(fuse(block), *args)
    assert (row.kernels, row.fused) == (True, ("residual", "silu"))
    ours, theirs = (
        jax.jit(functools.partial(with_gradients, f))(*args) for f in (fuse(block), block)
    )
    assert_same(ours, theirs, 0.1 if "dtype" in options else 2e-5)


class Network(nn.Module):
    norm: type = nn.BatchNorm

    @nn.compact
    def __call__(self, x, train=True):
        y = self.norm(not train, name="norm", **RANDOM_PARAMETERS)(nn.Dense(8)(x))
        self.sow("intermediates", "input", x.sum())
        y = nn.Dropout(0.5, deterministic=not train)(nn.relu(y + x))
        return nn.GroupNorm(2)(y)


def applied(network, **options):
    variables = network.init(KEY, X)
    return lambda x: network.apply(variables, x, rngs={"dropout": KEY}, mutable=True, **options)


@pytest.mark.parametrize("train", [True, False])
def test_variables_state_and_random_draws_are_the_same(train):
    assert_same(fuse(Network().init)(KEY, X), Network().init(KEY, X))
    function = applied(Network(), train=train)
    assert_same(fuse(function)(X), function(X))
    assert [row.kernels for row in explain(fuse(function), X)] == [train, True]


def test_captured_intermediates_are_still_the_layer_s_own():
    function = applied(Network(), capture_intermediates=True)
    assert_same(fuse(function)(X), function(X))
    assert explain(fuse(function), X)[0].fused == ()


def test_the_report_names_modules_and_the_gain():
    function = applied(Network())
    first, second = explain(function, X)
    assert (first.where, second.where) == ("norm", "GroupNorm_0")
    assert (first.kernels, first.reason, first.fused) == (False, "Flax's own layer", ())
    assert first.gain == ("kernels", "pre-bias", "residual", "relu")
    assert explain(fuse(function), X)[0].fused == first.gain[1:]
    assert explain(applied(Network(jaxnorm.linen.BatchNorm)), X)[0].gain == first.gain[1:]


def test_a_jitted_function_is_traced_apart_inside_and_outside():
    for inside_first in (False, True):
        jitted = jax.jit(applied(Network()))
        for inside in (inside_first, not inside_first):
            assert bool(kernels(fuse(jitted) if inside else lambda x, f=jitted: f(x), X)) == inside


class Cell(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return nn.relu(
            nn.BatchNorm(False, use_fast_variance=False, **RANDOM_PARAMETERS)(x) + x
        ), None


STACKED = {"variable_axes": {"params": 0, "batch_stats": 0}, "split_rngs": {"params": True}}


@pytest.mark.parametrize(
    "lift",
    [
        nn.jit,
        nn.remat,
        functools.partial(nn.scan, length=3, **STACKED),
        functools.partial(nn.vmap, **STACKED),
    ],
    ids=["jit", "remat", "scan", "vmap"],
)
def test_through_a_lifted_transform(lift):
    network = lift(Cell)()
    variables = network.init(KEY, X, None)

    def forward(variables, x):
        (y, _), state = network.apply(variables, x, None, mutable="batch_stats")
        return y, state

    assert [row.fused for row in explain(fuse(forward), variables, X)] == [("residual", "relu")]
    assert_same(*(with_gradients(f, variables, X) for f in (fuse(forward), forward)), 1e-4)


class Doubled(nn.BatchNorm):
    def __call__(self, x):
        return super().__call__(x * x) * 2


class WithDefaults(nn.BatchNorm):
    momentum: float = 0.5
    activation: str = "its own field"


@pytest.mark.parametrize(("norm", "swapped"), [(Doubled, False), (WithDefaults, True)])
def test_a_subclass_is_swapped_unless_it_overrides_the_call(norm, swapped):
    function = applied(Network(norm))
    assert_same(fuse(function)(X), function(X))
    row = explain(fuse(function), X)[0]
    assert row.kernels == swapped
    assert swapped or "overrides __call__" in row.reason


def test_another_interceptor_still_sees_the_layer():
    def shifted(call, args, kwargs, context):
        return call(*args, **kwargs) + isinstance(context.module, nn.GroupNorm)

    function, expected = applied(Network()), applied(Network())(X)[0] + 1
    assert_same(fuse(nn.intercept_methods(shifted)(function))(X)[0], expected)
    assert_same(nn.intercept_methods(shifted)(fuse(function))(X)[0], expected)


def test_an_activation_with_parameters_is_called_once():
    class WithPReLU(nn.Module):
        @nn.compact
        def __call__(self, x):
            return jaxnorm.instance_norm(x, activation=lambda z: nn.PReLU()(z))

    assert list(WithPReLU().init(KEY, X)["params"]) == ["PReLU_0"]


def nnx_network():
    class Block(nnx.Module):
        def __init__(self, rngs):
            self.norms = nnx.List([nnx.BatchNorm(8, rngs=rngs), nnx.GroupNorm(8, 2, rngs=rngs)])
            self.tied = self.norms[0]
            self.dropout = nnx.Dropout(0.5, rngs=rngs)

        def __call__(self, x, shift=0.0):
            y = self.dropout(nnx.relu(self.norms[0](x) + x))
            self.sow(nnx.Intermediate, "total", y.sum())
            return self.tied(nnx.gelu(self.norms[1](y))) + shift

        def loss(self, x):
            return jnp.sin(self(x)).sum()

    return Block(nnx.Rngs(0))


def state_of(module):
    return nnx.to_pure_dict(nnx.state(module, nnx.Not(nnx.RngKey)))


@needs_nnx
@pytest.mark.parametrize(
    "use",
    [
        lambda fuse, model: fuse(lambda model, *, x: model(x))(model, x=X),
        lambda fuse, model: fuse(model)(X, shift=1.0),
        lambda fuse, model: fuse(model.loss)(X),
        lambda fuse, model: nnx.jit(nnx.grad(fuse(type(model).loss)))(model, X),
        lambda fuse, model: fuse(nnx.jit(type(model).loss))(model, X),
        lambda fuse, model: fuse(nnx.remat(type(model).loss))(model, X),
    ],
    ids=["function", "module", "method", "under jit and grad", "through jit", "through remat"],
)
def test_an_nnx_model_updates_as_it_does_without(use):
    ours, theirs = nnx_network(), nnx_network()
    for _ in range(2):
        assert_same(use(jaxnorm.nnx.fuse, ours), use(lambda f: f, theirs), 1e-4)
        assert_same(state_of(ours), state_of(theirs))
    assert ours.tied is ours.norms[0]
    assert type(ours.tied) is nnx.BatchNorm


@needs_nnx
def test_explain_leaves_an_nnx_model_as_it_is():
    model = nnx_network()
    before = state_of(model)
    report = explain(jaxnorm.nnx.fuse(model), X)
    assert [(row.where, row.fused) for row in report][:2] == [
        ("norms/0", ("residual", "relu")),
        ("norms/1", ("gelu",)),
    ]
    assert [row.gain[0] for row in explain(model, X)] == ["kernels"] * 3
    assert [row.gain[0] for row in explain(model.loss, X)] == ["kernels"] * 3
    assert_same(state_of(model), before, 0)


@needs_nnx
def test_nnx_classes_are_restored_even_after_an_error_which_names_the_way_out():
    original = nnx.BatchNorm.__call__
    with pytest.raises(errors.TraceContextError) as caught:
        fuse(lambda model: model(X))(nnx_network())
    assert "jaxnorm.nnx.fuse" in str(caught.value)
    assert nnx.BatchNorm.__call__ is original


@each_flavour
def test_another_thread_keeps_flax_s_layers(flavour):
    layer, found = Layer(flavour, "GroupNorm", X, "flax"), []

    def look():
        found.append(kernels(lambda x: layer.apply(layer.params, {}, x)[0], X))

    @fuse
    def function():
        thread = threading.Thread(target=look)
        thread.start()
        thread.join()
        return layer.apply(layer.params, {}, X)[0]

    assert kernels(function) == ["jaxnorm_forward"]
    assert found == [[]]


@needs_nnx
@pytest.mark.parametrize("outer", [lambda f: f, lambda f: nnx.jit(f)], ids=["eager", "jit"])
@pytest.mark.parametrize("library", ["flax", "jaxnorm"])
def test_state_in_refs_is_updated(library, outer):
    with nnx.var_defaults(ref=True):
        kind = (nnx if library == "flax" else jaxnorm.nnx).BatchNorm
        norm = kind(1, momentum=0.5, rngs=nnx.Rngs(0))
    ref, step = norm.mean.get_raw_value(), outer(jaxnorm.nnx.fuse(lambda norm, x: norm(x)))
    for expected in (1, 1.5):
        step(norm, jnp.array([[1.0], [3.0]]))
        assert norm.mean[...] == ref[...] == expected


@needs_nnx
def test_a_whole_model_in_refs():
    with nnx.var_defaults(ref=True):
        ours, theirs = (nnx_network().norms[0] for _ in "ab")
        ours, theirs = (
            nnx.Sequential(n, nnx.Dropout(0.5, rngs=nnx.Rngs(0)), n) for n in (ours, theirs)
        )
    for _ in range(2):
        assert_same(jaxnorm.nnx.fuse(ours)(X), theirs(X))
        explain(jaxnorm.nnx.fuse(ours), X)
    assert_same(ours.layers[0].var[...], theirs.layers[0].var[...])


@needs_nnx
@pytest.mark.parametrize("fuse_is_inside", [True, False])
def test_nnx_capture_sees_the_norm_s_output(fuse_is_inside):
    original = nnx.LayerNorm.__call__
    model = nnx.Sequential(nnx.LayerNorm(8, rngs=nnx.Rngs(0)), nnx.relu)

    def call(model, x):
        return model(x)

    def capturing(function):
        return nnx.capture(function, nnx.Intermediate, method_outputs=nnx.Intermediate)

    fused = jaxnorm.nnx.fuse
    ours = (capturing(fused(call)) if fuse_is_inside else fused(capturing(call)))(model, X)
    assert len(jax.tree.leaves(ours)) == 3
    assert_same(ours, capturing(call)(model, X))
    assert nnx.LayerNorm.__call__ is original


@each_flavour
def test_a_layer_with_an_option_that_is_new_to_us(flavour, monkeypatch):
    theirs, ours = (nn, jaxnorm.linen) if flavour == "linen" else (nnx, jaxnorm.nnx)
    stock, own = (Layer(flavour, "LayerNorm", X, library) for library in ("flax", "jaxnorm"))
    original = theirs.LayerNorm.__init__

    def with_option(self, *args, zero_centered=False, **kwargs):
        original(self, *args, **kwargs)

    monkeypatch.setattr(theirs.LayerNorm, "__init__", with_option)
    with pytest.warns(UserWarning, match="zero_centered"):
        (row,) = explain(fuse(lambda: stock.apply(stock.params, {}, X)))
    assert not row.kernels and "does not know its option zero_centered" in row.reason
    own.apply(own.params, {}, X)
    monkeypatch.setattr(ours.LayerNorm, "zero_centered", True, raising=False)
    with pytest.raises(ValueError, match="does not know Flax's option zero_centered"):
        own.apply(own.params, {}, X)


@each_flavour
@each_kind
def test_every_option_of_this_flax_is_known(flavour, kind):
    assert not flax_options.unknown(getattr(nn if flavour == "linen" else nnx, kind), kind)


def test_a_linen_module_is_refused_with_the_way_out():
    with pytest.raises(TypeError, match=r"jaxnorm.fuse\(model.apply\)"):
        fuse(Network())
