"""Layer and RMS norm: their arguments, hard inputs, saved arrays and transforms."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from backends import targets
from formulas import assert_close, loss_of, scanned
from jax import lax
from jax.experimental.jet import jet
from numpy.testing import assert_array_equal

import jaxnorm

RNG = np.random.default_rng(0)
X, OTHER = RNG.normal(0.5, 1, (2, 3, 4, 8)).astype(np.float32)
SCALE = RNG.normal(1, 0.3, 8).astype(np.float32)
each_norm = pytest.mark.parametrize("norm", ["layer", "rms"])


def formula(norm, x, scale=1, axis=-1):
    x = x - x.mean(axis, keepdims=True) if norm == "layer" else x
    return x * lax.rsqrt((x * x).mean(axis, keepdims=True) + 1e-5) * scale


def function(norm, add=False):
    return getattr(jaxnorm, f"{'add_' * add}{norm}_norm")


@each_norm
@pytest.mark.parametrize(
    ("axis", "shape"),
    [
        ((-1, 1), (1, 4, 8)),
        ([1, 2], (3, 4, 8)),
        ((0, 1, 2), (3, 4, 8)),
        (1, (3, 4, 1)),
        ((0, 2), (3, 1, 8)),
    ],
)
def test_other_axes(norm, axis, shape):
    scale = RNG.standard_normal(shape, np.float32)
    axes = tuple(np.atleast_1d(axis) % 3)
    given = [size for i, size in enumerate(shape) if i in axes or (i == 0 and size > 1)]

    def ours(x, scale):
        return function(norm)(x, scale.reshape(given), axis=axis)

    step = jax.jit(jax.value_and_grad(loss_of(ours), (0, 1)))
    plain = loss_of(lambda x, scale: formula(norm, x, scale, axes))
    assert_close(step(X, scale), jax.jit(jax.value_and_grad(plain, (0, 1)))(X, scale))
    assert targets(step.lower(X, scale).as_text()) == ["jaxnorm_forward", "jaxnorm_backward"]


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": 1.0, "addend": 1.0}, ValueError, "axis must name axes of x"),
        ({"axis": 3}, ValueError, r"axis must name axes of x, whose shape is \(3, 4, 8\)"),
        ({"axis": (2, -1)}, ValueError, "none twice"),
        ({"axis": ()}, ValueError, "at least one axis"),
        ({"axis": None}, TypeError, "axis must be an int"),
        ({"scale": SCALE[:4]}, ValueError, r"scale must have shape \(8,\), or \(3, 8\)"),
        ({"bias": SCALE, "axis": (1, 2)}, ValueError, r"bias must have shape \(4, 8\)"),
        ({"addend": SCALE}, ValueError, "addend must have x's shape"),
        ({"addend": None}, TypeError, "addend must be a numeric array"),
        ({"mask": np.ones((3, 4), bool)}, ValueError, "mask must broadcast"),
    ],
)
def test_errors_name_their_cause(changes, error, message):
    with pytest.raises(error, match=message):
        jaxnorm.add_layer_norm(**{"x": X, "addend": OTHER} | changes)


@each_norm
@pytest.mark.parametrize(
    "types",
    [("float32", "bfloat16"), ("bfloat16", "float32"), ("int32", "int8"), ("bfloat16",) * 2],
)
def test_the_total_is_what_jax_would_give_and_y_is_its_norm(norm, types):
    x, addend = (jnp.asarray(9 * a).astype(t) for a, t in zip((X, OTHER), types, strict=True))
    y, total = function(norm, add=True)(x, addend, dtype=np.float32)
    assert_array_equal(total, x + addend, strict=True)
    assert_close(y, formula(norm, np.float32(x + addend)))


@each_norm
def test_complex_and_empty_input(norm):
    z = X + 1j * OTHER
    y, total = function(norm, add=True)(z, X)
    centered = total - total.mean(-1, keepdims=True) * (norm == "layer")
    assert_close(y, centered / np.sqrt((abs(centered) ** 2).mean(-1, keepdims=True) + 1e-5))
    for shape in [(0, 8), (3, 0)]:
        x, scale = jnp.ones(shape), jnp.ones(shape[1])
        dx, dscale = jax.grad(lambda x, s: function(norm, True)(x, x, s)[0].sum(), (0, 1))(x, scale)
        assert dx.shape == shape
        assert_array_equal(dscale, 0 * scale)


@pytest.mark.parametrize("width", [1, 7, 768, 30001])
def test_a_constant_row_gives_zero(backend, width):
    x = np.float32([0.1, -12345.678, 1e20])[:, None] * np.ones(width, np.float32)
    assert_array_equal(backend.run(jaxnorm.layer_norm, x), 0 * x)


@each_norm
@pytest.mark.parametrize("width", [3, 40])
def test_a_bad_value_stays_in_its_row(backend, norm, width):
    x = RNG.standard_normal((21, width), np.float32)
    spoiled = x.copy()
    spoiled[5, -1], spoiled[9, 0] = np.nan, np.inf

    def both_ways(values):
        y, pull_back = jax.vjp(function(norm), values)
        return y, *pull_back(x)

    clean = ~np.isin(np.arange(21), [5, 9])
    for found, right in zip(*(backend.run(both_ways, a) for a in (spoiled, x)), strict=True):
        assert_array_equal(np.asarray(found)[clean], np.asarray(right)[clean])
        assert np.isnan(np.asarray(found)[~clean]).any(-1).all()


@each_norm
def test_unused_padding_adds_to_no_gradient(backend, norm):
    mask = np.ones(X.shape, bool)
    mask[:, -1] = mask[..., -2:] = False

    def gradients(x):
        def loss(x, scale):
            y = function(norm)(x, scale, mask=mask, activation="silu")
            return jnp.where(mask, y * OTHER, 0).sum()

        return jax.grad(loss, (0, 1))(x, SCALE)

    def unpadded(x, scale):
        return (jax.nn.silu(formula(norm, x[:, :-1, :-2], scale[:-2])) * OTHER[:, :-1, :-2]).sum()

    expected = jax.jit(jax.grad(unpadded, (0, 1)))(X, SCALE)
    assert_close(backend.run(gradients, np.where(mask, X, np.nan)), expected)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: jaxnorm.layer_norm(x, SCALE, SCALE, activation="gelu"),
        lambda x: jaxnorm.add_rms_norm(x, x, SCALE),
        lambda x: jaxnorm.group_norm(x, SCALE, num_groups=4),
    ],
    ids=["layer", "add and rms", "group"],
)
def test_the_backward_keeps_one_array_like_x(call):
    x = jnp.ones((512, 8), jnp.bfloat16)
    saved = jax.tree.leaves(jax.eval_shape(lambda x: jax.vjp(call, x)[1], x))
    assert [each.shape for each in saved if each.size > 8] == [x.shape]


def gradient(f):
    return jax.grad(loss_of(f), (0, 1))


def per_sample(f, axes):
    return lambda x, s: jax.vmap(f, axes)(x, s if axes[1] is None else jnp.stack([s, -s, s * s]))


# Each takes a function of x and scale. Those marked run the backward kernel.
TRANSFORMS = {
    "grad*": gradient,
    "grad of scale*": lambda f: jax.grad(loss_of(f), 1),
    "grad of vmap*": lambda f: gradient(per_sample(f, (0, None))),
    "vmap of grad*": lambda f: per_sample(gradient(f), (0, 0)),
    "ensemble*": lambda f: gradient(per_sample(f, (None, 0))),
    "vmap to rank 1*": lambda f: gradient(jax.vmap(per_sample(f, (0, 0)), (1, None), 1)),
    "scan of remat*": lambda f: gradient(scanned(jax.checkpoint(f))),
    "jvp": lambda f: lambda x, s: jax.jvp(f, (x, s), (OTHER, SCALE)),
    "jacfwd of scale": lambda f: jax.jacfwd(f, 1),
    "hessian": lambda f: jax.hessian(loss_of(f), 1),
    "penalty*": lambda f: gradient(lambda x, s: gradient(f)(x, s)[0]),
    "transposed pullback": lambda f: (
        lambda x, s: jax.linear_transpose(jax.vjp(f, x, s)[1], x)((OTHER, SCALE))
    ),
}


@each_norm
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_agree_with_the_formula(implementation, norm, name):
    def ours(x, scale):
        y, total = function(norm, add=True)(x, jnp.cos(x), scale)
        return y + total / 2

    def plain(x, scale):
        return formula(norm, x + jnp.cos(x), scale) + (x + jnp.cos(x)) / 2

    transformed = jax.jit(TRANSFORMS[name](ours))
    assert_close(transformed(X, SCALE), jax.jit(TRANSFORMS[name](plain))(X, SCALE), 5e-5)
    if name.endswith("*") and implementation == "native":
        assert "jaxnorm_backward" in targets(transformed.lower(X, SCALE).as_text())


@each_norm
def test_members_that_share_their_terms_share_their_total(norm):
    call = functools.partial(function(norm, add=True), X, OTHER)
    y, total = jax.vmap(call, out_axes=(0, None))(np.stack([SCALE, -SCALE]))
    assert_close((y[0], -y[1], total), (*[formula(norm, X + OTHER, SCALE)] * 2, X + OTHER))


@each_norm
def test_the_total_alone_has_a_gradient(norm):
    dx, daddend = jax.grad(lambda *a: (function(norm, True)(*a)[1] * X).sum(), (0, 1))(X, OTHER)
    assert_array_equal(dx, X)
    assert_array_equal(daddend, X)


@each_norm
def test_taylor_series_and_no_jit(norm):
    def series(f):
        return jet(f, (X,), ((OTHER, X),))

    expected = series(lambda x: formula(norm, x + x * x))
    assert_close(series(lambda x: function(norm, add=True)(x, x * x)[0]), expected, 1e-4)
    with jax.disable_jit():
        dx = jax.grad(loss_of(function(norm)))(X)
    assert_close(dx, jax.grad(loss_of(functools.partial(formula, norm)))(X))
