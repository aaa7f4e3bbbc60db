"""`fuse` on layer and RMS norm: the add before them, and their arithmetic written out."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from backends import targets
from formulas import assert_close
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding
from spellings import EPS, NEAR_MISSES, WRITTEN_OUT, llama, mean
from test_fuse import both_ways, check

import jaxnorm
from jaxnorm import explain, fuse, layer_norm, rms_norm

RNG = np.random.default_rng(0)
# Equal sizes, so that mistaken axes give a wrong number and not an error.
X, OTHER = jnp.float32(RNG.normal(0.5, 1, (2, 8, 8, 8)))
ROWS = RNG.normal(1, 0.3, (8, 8)).astype(np.float32)
ARGS = X, OTHER, ROWS


def block(x, rows):
    return x + jnp.sin(layer_norm(x, rows[0], rows[1]))


def early_consumer(x, other, rows):
    total = x + other
    side = jnp.sin(total)
    return rms_norm(total, jnp.cos(rows[0])), side


PROGRAMS = {
    "pre-norm": (lambda x, o, r: block(block(x, r), r), ["", "add"]),
    "post-norm": (lambda x, o, r: (y := layer_norm(x + o), layer_norm(y + y @ r)), ["add", "add"]),
    "two norms of one sum": (lambda x, o, r: (layer_norm(t := x + o), rms_norm(t)), ["add", ""]),
    "early consumer": (early_consumer, ["add"]),
    "through a view": (lambda x, o, r: (rms_norm((t := x + o).reshape(64, 8)), t), ["add"]),
    "adaLN": (
        lambda x, o, r: layer_norm(x + o) * (1 + r[:, None]) + r[:, None] ** 2,
        ["add, modulation"],
    ),
    "already added": (
        lambda x, o, r: jaxnorm.add_rms_norm(x + o, o)[0] * r[0],
        ["add, modulation"],
    ),
    "one row": (lambda x, o, r: rms_norm(x[:1, :1] + o[:1, :1]) * r[0], ["add, modulation"]),
    "the sum again": (lambda x, o, r: layer_norm(t := x + o) + t, ["residual"]),
    "a scale from the sum": (lambda x, o, r: layer_norm(t := x + o, t.mean(1)), [""]),
    "a position's embedding": (lambda x, o, r: layer_norm(x + r), [""]),
    "a broadcast term": (lambda x, o, r: layer_norm(x + jnp.broadcast_to(r, x.shape)), [""]),
    "a factor for each row": (lambda x, o, r: layer_norm(x) * r[..., None], [""]),
    "a factor for each position": (lambda x, o, r: layer_norm(x) * r, [""]),
    "a difference": (lambda x, o, r: layer_norm(x - o), [""]),
    "scan of remat": (
        lambda x, o, r: lax.scan(jax.checkpoint(lambda x, _: (block(x + o, r), None)), x, r[:2])[0],
        ["add"],
    ),
    "channels first": (lambda x, o, r: jax.nn.relu(layer_norm(x + o, r[0], axis=1)), ["add, relu"]),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_neighbours(name):
    check(PROGRAMS[name][0], *PROGRAMS[name][1], args=ARGS)


def test_a_fused_block_leaves_xla_no_add():
    def step(x, other):
        return both_ways(fuse(lambda x, o: (layer_norm(total := x + o), total)), x, other)

    text = jax.jit(step).lower(X, OTHER).as_text()
    assert targets(text) == ["jaxnorm_forward", "jaxnorm_backward"]
    assert "stablehlo.add" not in text


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", WRITTEN_OUT)
def test_a_norm_that_is_written_out(name, dtype):
    def function(x, other, w):
        return WRITTEN_OUT[name](total := x + other, w), total

    args = X.astype(dtype), OTHER.astype(dtype), ROWS[0]
    (row,) = explain(fuse(function), *args)
    assert row.kernels
    assert "add" in row.fused
    step = jax.jit(lambda *args: both_ways(fuse(function), *args))
    text = step.lower(*args).as_text()
    assert targets(text) == ["jaxnorm_forward", "jaxnorm_backward"]
    assert not re.search("sqrt|power", text)
    expected = jax.jit(lambda *args: both_ways(function, *args))(*args)
    assert jax.tree.map(jax.typeof, step(*args)) == jax.tree.map(jax.typeof, expected)
    assert_close(
        *jax.tree.map(np.float32, (step(*args), expected)), 2e-5 if dtype == "float32" else 0.1
    )


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_is_left(name):
    report = explain(fuse(NEAR_MISSES[name]), X, jnp.asarray(ROWS[0]))
    assert not report and len(report.missed) == (name != "no root")


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x * (root := lax.rsqrt(mean(x * x) + EPS)), root),
        lambda x: x[0] * lax.rsqrt((x[0] * x[0]).mean(-1) + EPS),  # along the wrong axis
        lambda x: (x := x[0]) * lax.rsqrt((x * x).mean(-1) + EPS),
        lambda x: (x := jnp.float32(x)) * lax.rsqrt(mean(jnp.float64(x) ** 2) + EPS),
    ],
    ids=["a root that is used again", "two slices", "no keepdims", "wider moments"],
)
def test_what_a_kernel_would_not_replace_is_left(function):
    with jax.enable_x64(True):
        report = explain(fuse(function), X)
    assert not report and len(report.missed) == 1


def test_plain_jax_stays_plain():
    assert not targets(
        jax.jit(fuse(lambda x: rms_norm(x, implementation="xla"))).lower(X).as_text()
    )
    with jaxnorm.default_implementation("xla"):
        assert not targets(jax.jit(fuse(llama)).lower(X, ROWS[0]).as_text())


def test_explain_says_where_it_is_and_what_fuse_would_gain():
    (row,) = explain(lambda x, w: llama(x + x, w), X, ROWS[0])
    assert re.fullmatch(r"spellings\.py:\d+", row.where)
    assert (row.kernels, row.reason) == (False, "written out by hand")
    assert row.gain == ("kernels", "add")


@pytest.mark.parametrize("kind", ["explicit", "shard_map"])
@pytest.mark.parametrize("name", ["llama", "weight first"])
def test_written_out_on_a_mesh(kind, name):
    mesh = Mesh(jax.devices("cpu")[:2], ("d",), axis_types=(AxisType.Explicit,))
    x, function = jax.device_put(X, NamedSharding(mesh, jax.P("d"))), WRITTEN_OUT[name]
    if kind == "shard_map":
        function = jax.shard_map(function, mesh=mesh, out_specs=jax.P("d"))
    with jax.set_mesh(mesh):
        assert len(explain(fuse(function), x, jnp.asarray(ROWS[0]))) == 1
        results = jax.jit(lambda *args: both_ways(fuse(function), *args))(x, ROWS[0])
    assert_close(results, both_ways(WRITTEN_OUT[name], X, ROWS[0]))
