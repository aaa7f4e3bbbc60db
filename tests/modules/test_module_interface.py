"""The classes look like Flax's from outside: signatures, variables, types and errors."""

import inspect
import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flavours import (
    RANDOM_PARAMETERS,
    Layer,
    assert_same,
    each_flavour,
    each_kind,
    layer_class,
    needs_nnx,
    nnx,
    normal,
    pair,
)
from flax import linen

X = normal((4, 3, 8))
CONSTRUCTOR_ADDITIONS = {
    "BatchNorm": {
        "track_running_stats": True,
        "unbiased_running_var": False,
        "skip_nonfinite": False,
        "virtual_batch_size": None,
        "renorm": None,
    },
    "InstanceNorm": {"track_running_stats": False, "momentum": 0.99, "unbiased_running_var": False},
    "GroupNorm": {"axis": -1},
}
CALL_ADDITIONS = {
    "BatchNorm": {"update_stats": True},
    "InstanceNorm": {"use_running_average": None},
    "GroupNorm": {"pre_bias": None, "modulation": None},
    "LayerNorm": {"modulation": None},
    "RMSNorm": {"modulation": None},
}


def assert_extends(ours, theirs, additions):
    ours, theirs = (
        [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]
        for function in (ours, theirs)
    )
    assert ours[: len(theirs)] == theirs
    keyword = inspect.Parameter.KEYWORD_ONLY
    assert set(ours[len(theirs) :]) == {(name, keyword, value) for name, value in additions.items()}


@each_flavour
@each_kind
def test_signatures_are_flaxs_then_keywords(flavour, kind):
    ours, theirs = (layer_class(package, flavour, kind) for package in ("jaxnorm", "flax"))
    assert issubclass(ours, theirs) and ours.__name__ == theirs.__name__
    common = {"activation": None, "implementation": None}
    # The constructors take Flax's arguments by inheritance, so only the additions can be wrong.
    layer = Layer(flavour, kind, X).module
    for name, default in (common | CONSTRUCTOR_ADDITIONS.get(kind, {})).items():
        assert getattr(layer, name) == default
        assert inspect.signature(ours.__init__).parameters[name].kind.name == "KEYWORD_ONLY"
    assert_extends(
        ours.__call__, theirs.__call__, {"residual": None} | CALL_ADDITIONS.get(kind, {})
    )


def test_imports_stay_apart():
    program = (
        "import sys, jaxnorm; assert 'flax' not in sys.modules;"
        "import jaxnorm.linen; assert 'flax.nnx' not in sys.modules"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@each_flavour
@each_kind
@pytest.mark.parametrize(
    "options",
    [{}, RANDOM_PARAMETERS, RANDOM_PARAMETERS | {"use_scale": False, "param_dtype": jnp.bfloat16}],
    ids=["default", "random", "bfloat16 bias"],
)
def test_initial_variables_and_draws(flavour, kind, options):
    ours, theirs = pair(flavour, kind, X, **options)
    assert_same((ours.params, ours.state), (theirs.params, theirs.state), tolerance=0)


def test_linen_parents_get_the_same_names_and_draws():
    class Model(linen.Module):
        package: str

        @linen.compact
        def __call__(self, x):
            batch, group, instance = (
                layer_class(self.package, "linen", kind)
                for kind in ("BatchNorm", "GroupNorm", "InstanceNorm")
            )
            x = batch(False, **RANDOM_PARAMETERS)(x)
            x = group(4, **RANDOM_PARAMETERS)(x)
            return linen.Dense(2)(instance(name="last", **RANDOM_PARAMETERS)(x))

    ours, theirs = (Model(p).init(jax.random.key(1), X) for p in ("jaxnorm", "flax"))
    assert_same(ours, theirs, tolerance=0)


@needs_nnx
@each_kind
def test_nnx_leaves_the_random_stream_where_flax_does(kind):
    def next_key(package):
        rngs = nnx.Rngs(0)
        layer_class(package, "nnx", kind)(32, rngs=rngs)
        return jax.random.key_data(rngs.params())

    np.testing.assert_array_equal(next_key("jaxnorm"), next_key("flax"))


def types(layer, x, **call):
    results = jax.eval_shape(lambda: layer.apply(layer.params, layer.state, x, **call))
    return jax.tree.map(lambda result: (result.shape, result.dtype), results)


TYPES = [
    ("bfloat16", {}),
    ("bfloat16", {"param_dtype": jnp.bfloat16}),
    ("float16", {"param_dtype": jnp.bfloat16}),
    ("bfloat16", {"use_scale": False, "use_bias": False}),
    ("float32", {"dtype": jnp.float16}),
    ("int32", {"use_scale": False, "use_bias": False}),
    ("uint8", {"param_dtype": jnp.float16}),
]


@each_flavour
@each_kind
@pytest.mark.parametrize(("x_dtype", "options"), TYPES, ids=str)
def test_result_types(flavour, kind, x_dtype, options):
    x = X.astype(jnp.dtype(x_dtype))
    ours, theirs = pair(flavour, kind, x, **options)
    assert types(ours, x) == types(theirs, x)
    if kind == "BatchNorm":
        assert types(ours, x, use_running_average=True) == types(
            theirs, x, use_running_average=True
        )


@pytest.mark.parametrize("x_dtype", ["bfloat16", "float32"])
def test_linen_state_type_without_float32_reductions(x_dtype):
    x = X.astype(jnp.dtype(x_dtype))
    options = {"force_float32_reductions": False, "param_dtype": jnp.bfloat16}
    ours, theirs = pair("linen", "BatchNorm", x, **options)
    assert_same(ours.state, theirs.state, tolerance=0)
    assert types(ours, x) == types(theirs, x)


@each_flavour
@pytest.mark.parametrize(
    ("kind", "additions", "call"),
    [
        ("BatchNorm", {"track_running_stats": False}, {}),
        ("BatchNorm", {"momentum": None, "activation": jax.nn.gelu}, {"residual": X}),
        ("GroupNorm", {}, {"residual": X, "pre_bias": X[:, 0], "modulation": (X[:, 1], X[:, 2])}),
    ],
    ids=["no state", "residual", "modulation"],
)
def test_additions_leave_the_result_type_alone(flavour, kind, additions, call):
    x = X.astype(jnp.bfloat16)
    ours = Layer(flavour, kind, x, param_dtype=jnp.bfloat16, **additions)
    theirs = Layer(flavour, kind, x, "flax", param_dtype=jnp.bfloat16)
    assert types(ours, x, **call)[0] == types(theirs, x)[0]


@each_flavour
@each_kind
def test_pickling(flavour, kind):
    layer = Layer(flavour, kind, X, activation="silu", epsilon=0.5)
    before = layer.apply(layer.params, layer.state, X)
    layer.module = pickle.loads(pickle.dumps(layer.module))
    assert type(layer.module) is layer_class("jaxnorm", flavour, kind)
    assert_same(layer.apply(layer.params, layer.state, X), before, tolerance=0)


@each_flavour
@pytest.mark.parametrize(
    ("kind", "options", "call", "message"),
    [
        ("BatchNorm", {"activation": "tanh"}, {}, "activation must be one of"),
        ("BatchNorm", {"implementation": "cuda"}, {}, "'native', 'xla'"),
        ("BatchNorm", {"momentum": 1.5}, {}, "from 0 to 1"),
        ("BatchNorm", {"dtype": jnp.int32}, {}, "float type"),
        ("BatchNorm", {}, {"residual": X[0]}, "residual must have x's shape"),
        ("BatchNorm", {}, {"mask": X[..., 0] > 0}, "mask must broadcast"),
        ("BatchNorm", {"implementation": "native"}, {"mask": X > 0}, "cannot serve"),
        ("GroupNorm", {"num_groups": 3}, {}, "divide"),
        ("GroupNorm", {"group_size": 2}, {}, "num_groups=None"),
        ("GroupNorm", {"num_groups": None, "group_size": 3}, {}, "group.size"),
        ("GroupNorm", {"reduction_axes": 1}, {}, "must include the channel axis"),
        ("GroupNorm", {"reduction_axes": (5, -1)}, {}, "must name axes of x"),
        ("GroupNorm", {"axis": 0}, {}, "axis 0 is the batch"),
        ("GroupNorm", {}, {"modulation": X[:2, 0]}, "must be a pair"),
        ("GroupNorm", {}, {"modulation": (X, X)}, "modulation's scale must have shape"),
        ("InstanceNorm", {"feature_axes": 0}, {}, "axis 0 is the batch"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments_name_their_cause(flavour, kind, options, call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Layer(flavour, kind, X, **options)(X, **call)


@needs_nnx
@each_kind
def test_nnx_refuses_another_channel_count(kind):
    with pytest.raises(ValueError, match="the layer's 8 features, got 4"):
        Layer("nnx", kind, X)(X[..., :4])


@each_flavour
def test_batch_norm_needs_a_mode(flavour):
    layer = Layer(flavour, "BatchNorm", X, use_running_average=None)
    with pytest.raises(ValueError, match="use_running_average"):
        layer(X, use_running_average=None)
