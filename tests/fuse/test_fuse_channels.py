"""`fuse` on batch, group and instance norm written out, and on marks between neighbours."""

import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from backends import targets
from channel_spellings import NEAR_MISSES, WRITTEN_OUT, grouped, normalized, two_passes
from formulas import assert_close
from jax import lax
from jax.ad_checkpoint import checkpoint_name, print_saved_residuals
from jax.nn import relu
from jax.sharding import AxisType, Mesh, NamedSharding
from spellings import EPS, llama, mean
from test_fuse import both_ways, check

from jaxnorm import explain, fuse, layer_norm
from jaxnorm._fuse import arithmetic

RNG = np.random.default_rng(0)
# Equal sizes, so that mistaken axes give a wrong number and not an error.
X = jnp.float32(RNG.normal(0.5, 1, (8, 8, 8, 8)))
W = jnp.float32(RNG.normal(1, 0.3, 8))
needs_old_names = pytest.mark.skipif(jax.config.jax_remat3, reason="its names are not moved")


def block(norm, name=None):
    def function(x, w):
        y, state = norm(x, w, name)
        return relu(y + x), state

    return function


def kernels(function, *args):
    return targets(jax.jit(lambda *args: both_ways(fuse(function), *args)).lower(*args).as_text())


def agree(function, *args, tolerance=2e-5):
    results = (jax.jit(lambda *a, f=f: both_ways(f, *a))(*args) for f in (fuse(function), function))
    assert_close(*jax.tree.map(np.float32, tuple(results)), tolerance)


@pytest.mark.parametrize("name", WRITTEN_OUT)
def test_a_norm_that_is_written_out(name):
    function = block(WRITTEN_OUT[name])
    report = explain(fuse(function), X, W)
    assert (len(report), report.missed) == (1, [])
    assert report[0].fused[-2:] == ("residual", "relu") or report[0].left
    assert {"jaxnorm_backward", "jaxnorm_backward_apply"} & {*kernels(function, X, W)}
    agree(function, X, W)


@pytest.mark.parametrize(
    "name", ["two_passes", "stacked", "gain_and_offset", "grouped", "repeated"]
)
def test_no_pass_is_left_to_xla(name):
    function, x = block(WRITTEN_OUT[name]), X.astype("bfloat16")

    def rounded(x, w):
        return function(x, w.astype(x.dtype))

    assert explain(fuse(rounded), x, W)[0].fused == ("residual", "relu")
    text = jax.jit(fuse(rounded)).lower(x, W).as_text()
    assert targets(text) == ["jaxnorm_forward"]
    assert not re.search("reduce|sqrt", text)


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_is_left_and_reported(name):
    function = block(NEAR_MISSES[name])
    report = explain(fuse(function), X, W)
    assert (len(report), len(report.missed)) == (0, 1)
    assert f"missed: {report.missed[0].reason}" in str(report)
    assert not kernels(function, X, W)


@pytest.mark.parametrize("name", ["two_passes", "stacked", "merged_by_chan", "moving average"])
@pytest.mark.parametrize("kind", ["vmap", "shard_map", "unchecked", "pmap"])
def test_moments_that_devices_share(kind, name):
    function, mesh = block(WRITTEN_OUT[name], "d"), Mesh(jax.devices("cpu")[:2], ("d",))
    specs = {"in_specs": (jax.P("d"), jax.P()), "out_specs": (jax.P("d"), jax.P())}
    mapped = {
        "vmap": jax.vmap(function, (0, None), (0, None), axis_name="d"),
        "pmap": jax.pmap(function, "d", in_axes=(0, None), devices=list(mesh.devices)),
        "shard_map": jax.shard_map(function, mesh=mesh, **specs),
        "unchecked": jax.shard_map(function, mesh=mesh, check_vma=False, **specs),
    }[kind]
    x = X.reshape(2, 4, 8, 8, 8) if kind in ("vmap", "pmap") else X
    (row,) = explain(fuse(mapped), x, W)
    assert row.kernels and row.fused == ("residual", "relu")
    agree(mapped, x, W)


@pytest.mark.parametrize("name", ["two_passes", "grouped", "frozen"])
def test_on_an_explicit_mesh(name):
    mesh = Mesh(jax.devices("cpu")[:2], ("d",), axis_types=(AxisType.Explicit,))
    with jax.set_mesh(mesh):
        args = jax.device_put(X, jax.P("d")), jnp.asarray(np.asarray(W))
        assert len(explain(fuse(block(WRITTEN_OUT[name])), *args)) == 1
        agree(block(WRITTEN_OUT[name]), *args)


def test_a_symbolic_batch():
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 8, 8, 8"), np.float32)
    assert len(explain(fuse(block(grouped)), x, W)) == 1
    assert len(explain(fuse(block(two_passes)), x, W).missed) == 1  # its count is not known


def test_given_statistics_are_folded():
    def function(x, w):
        return relu(normalized(x @ jnp.outer(w, jnp.cos(w)), jnp.cos(w), w**2, w))

    assert check(function, "relu", args=(X, W))[0].folded


def test_a_large_mean_is_mended():
    y, _ = fuse(WRITTEN_OUT["stacked"])(X + 1e4, W, None)
    assert_close(y, WRITTEN_OUT["stacked"](X + 1e4 - 1e4, W, None)[0])


def test_what_is_no_norm_is_not_reported():
    def function(x, w):
        return jax.nn.softmax(x / jnp.sqrt(x.shape[-1])) * jnp.sqrt(w), x.std(), x**2.0

    report = explain(fuse(function), X, W)
    assert not report.missed and "fuse looks for" in str(report)


@pytest.mark.parametrize(
    ("function", "left"),
    [
        (lambda x, w: relu(jax.jit(layer_norm)(x)), "relu: it is outside the jit"),
        (lambda x, w: jax.jit(layer_norm)(x + x), "add before it: it is outside the jit"),
        (lambda x, w: relu(layer_norm(x)) + x, "add: it follows the activation"),
        (lambda x, w: (two_passes(y := x + w, w, None), y), "pre-bias: its sum has a second"),
        (lambda x, w: two_passes(x + x, w, None), "add before it: only layer and RMS norm"),
    ],
)
def test_a_neighbour_that_stays_outside_is_named(function, left):
    assert left in explain(fuse(function), X, W)[0].left


@pytest.mark.parametrize("norm", [llama, layer_norm])
@pytest.mark.parametrize("subscripts", ["...d,d->...d", "d,abcd->dabc"])
def test_a_scale_by_einsum(norm, subscripts):
    def function(x, w):
        pair = norm(x, w), jnp.cos(w)
        return relu(jnp.einsum(subscripts, *pair[:: 1 if subscripts[0] == "." else -1]))

    check(function, "modulation, relu", args=(X, W))


def test_sharding_constraints_are_kept():
    sharding = NamedSharding(Mesh(jax.devices("cpu")[:2], ("d",)), jax.P("d"))

    def function(x, w):
        total = lax.with_sharding_constraint(x + jnp.sin(x), sharding)
        return relu(lax.with_sharding_constraint(llama(total, w), sharding)), total

    check(function, "add, relu", args=(X, W))
    assert [y.sharding.spec[0] for y in jax.jit(fuse(function))(X, W)] == ["d", "d"]


def named(x, w):
    total = checkpoint_name(jnp.sin(x) + x, "total")
    square = checkpoint_name(mean(total**2), "moment")
    return jnp.sin(relu(checkpoint_name(total * lax.rsqrt(square + EPS) * w, "y"))) + total


@needs_old_names
@pytest.mark.parametrize("name", ["total", "moment", "y"])
@pytest.mark.parametrize("is_inside", [False, True])
def test_a_named_value_is_still_saved(capsys, name, is_inside):
    def saving(function):
        return jax.checkpoint(function, policy=jax.checkpoint_policies.save_only_these_names(name))

    function = saving(fuse(named)) if is_inside else fuse(saving(named))
    (row,) = explain(function, X, W)
    assert row.fused == ("add", "relu") if is_inside else "relu: its input is named" in row.left
    print_saved_residuals(function, X, W)
    saved = [line for line in capsys.readouterr().out.splitlines() if "argument" not in line]
    assert {line.split()[0] for line in saved} == {f"f32[8,8,8,{1 if name == 'moment' else 8}]"}
    assert len(saved) == 1 or name == "moment"
    assert_close(both_ways(function, X, W), both_ways(named, X, W))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint])
def test_a_stream_that_a_scan_carries(wrap):
    def function(x, w):
        step = wrap(lambda x, w: (x + jnp.sin(llama(x, w)), None))
        return lax.scan(step, x, jnp.stack([w, 1 - w]))[0]

    (row,) = check(function, "the gradient of the add", args=(X, W))
    assert "the scan's previous step" in row.left
    agree(jax.vmap(function, (None, 0)), X, X[0, 0])
    assert_close(*(jax.jvp(f, (X, W), (X, W)) for f in (fuse(function), function)))


@pytest.fixture
def equations_read(monkeypatch):
    """By the recogniser, for a stack of layers."""
    reads, results = [], arithmetic.Reader.results
    monkeypatch.setattr(arithmetic.Reader, "results", lambda *a: reads.append(0) or results(*a))

    def count(layer, layers):
        def function(x, w):
            for _ in range(layers):
                x = layer(x, w)
            return x

        reads.clear()
        jax.make_jaxpr(fuse(function))(X, W)
        return len(reads)

    return count


def test_the_work_is_linear_in_the_program_s_size(equations_read):
    def layer(x, w):
        return NEAR_MISSES["masked"](block(two_passes)(x, w)[0], w, None)[0]

    assert equations_read(layer, 32) < 2.2 * equations_read(layer, 16)


def test_a_residual_stream_s_past_is_not_searched(equations_read):
    def layer(x, w):
        y = x * lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + EPS)
        return x + y @ jnp.outer(w, w)

    assert 0 < equations_read(layer, 16) < 2.2 * equations_read(layer, 8) < 16 * 100


def test_fuse_outside_the_gradient_of_a_written_norm_warns():
    def loss(x):
        return jnp.sin((x - x.mean(0)) * jax.lax.rsqrt(x.var(0) + 1e-5)).sum()

    x = jax.random.normal(jax.random.key(0), (16, 8))
    with pytest.warns(UserWarning, match="gradient is already taken"):
        outside = fuse(jax.grad(loss))(x)
    with warnings.catch_warnings(action="error"):
        inside = fuse(jax.grad(fuse(loss)))(x)
    assert jnp.allclose(outside, inside, atol=1e-5)


def small_terms(x):
    x = 65535 * jax.nn.sigmoid(x)
    var = jnp.square(x / 65535 - 0.5).mean(0) + x.var(0) / 65535.0**2
    return (x - x.mean(0)) * lax.rsqrt(var + EPS)


def epsilon_from_the_mean(x):
    x = 1000 + x / 8
    mean = x.mean(0)
    return (x - mean) * lax.rsqrt(x.var(0) + 1e-7 * mean * mean + EPS)


def rounded_scalar_mean(x):
    x = 100.2 + x / 8
    centered = x - x.mean().astype("bfloat16").astype("float32")
    return centered * lax.rsqrt(jnp.square(centered).mean() + EPS)


def stacked_count(x):
    total, squares, count = jnp.stack([x.sum(0), (x * x).sum(0), jnp.full(6, 4.0)])
    share = 1 / count[None]
    mean = share * total[None]
    return (x - mean) * lax.rsqrt(share * squares[None] - mean * mean + EPS)


def plus_itself_shuffled(x):
    y = (x - x.mean(1, keepdims=True)) * lax.rsqrt(x.var(1, keepdims=True) + EPS)
    return y + y.T.reshape(y.shape)


def shuffled_given_variance(x):
    mean, var = x[0].reshape(2, 3), jnp.exp(x[1]).reshape(2, 3)
    return (x.reshape(4, 2, 3) - mean) * lax.rsqrt(var.T.reshape(2, 3) + EPS)


@pytest.mark.parametrize(
    ("function", "tolerance"),
    [
        (small_terms, 2e-5),
        (epsilon_from_the_mean, 1e-3),  # float32 holds its mean to 6e-5, of a deviation of 0.3
        (rounded_scalar_mean, 2e-5),
        (stacked_count, 2e-5),
        (plus_itself_shuffled, 2e-5),
        (shuffled_given_variance, 2e-5),
    ],
)
def test_deceptive_arithmetic_keeps_its_value(function, tolerance):
    x = X[0, 0, :4, :6]
    assert_close(jax.jit(fuse(function))(x), jax.jit(function)(x), tolerance)


@pytest.mark.parametrize("rows", [3, 49, 2**24 + 1])
def test_a_rounded_count_is_still_a_count(rows):
    def function(x):
        mean = x.sum(0) * (1 / rows)
        return (x - mean) * lax.rsqrt((x * x).sum(0) / rows - mean * mean + EPS)

    report = explain(fuse(function), jax.ShapeDtypeStruct((rows, 8), "float32"))
    assert (len(report), report.missed) == (1, [])
