"""The report of `explain`."""

import inspect

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.nn import relu

import jaxnorm
from jaxnorm import explain, fuse

X = jax.ShapeDtypeStruct((4, 6, 8), jnp.bfloat16)


def block(x):
    return relu(jaxnorm.batch_norm(x)[0] + x)


def test_a_row_says_what_was_fused_or_what_would_be():
    (fused,), (plain,) = explain(fuse(block), X), explain(block, X)
    assert fused.where == f"test_explain.py:{inspect.getsourcelines(block)[1] + 1}"
    assert (fused.shape, fused.dtype, fused.kernels, fused.reason) == (
        X.shape,
        "bfloat16",
        True,
        None,
    )
    assert (fused.fused, fused.gain) == (("residual", "relu"), ())
    assert (plain.fused, plain.gain) == ((), ("residual", "relu"))


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: jaxnorm.batch_norm(x, implementation="xla"), "'xla' was asked for"),
        (lambda x: jaxnorm.batch_norm(x, mask=x > 0), "mask must have size 1"),
        (lambda x: jaxnorm.moments(x.astype(int)), "got int32"),
        (lambda x: jaxnorm.normalize(x, x[0, 0], x[0, 0]), "statistics are given"),
    ],
)
def test_plain_jax_has_a_reason(function, reason):
    (row,) = explain(fuse(function), X)
    assert not row.kernels
    assert reason in row.reason


def test_a_platform_without_kernels(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    assert explain(block, X)[0].reason == "there are no kernels for this TPU"


def twice(x):
    jitted = jax.jit(block)
    return jitted(jitted(x))


def scanned(x):  # the weak carry makes JAX trace the body twice
    return lax.scan(lambda c, _: ((block(c[0]), c[1] + x.sum()), None), (x, 0.0), length=3)[0][0]


@pytest.mark.parametrize("differentiated", [False, True])
@pytest.mark.parametrize(("function", "norms"), [(twice, 2), (scanned, 1), (jax.remat(twice), 2)])
def test_each_norm_has_one_row(function, norms, differentiated):
    fused = fuse(lambda x: function(x).sum())
    for _ in range(2):  # the second time, JAX has it all cached
        report = explain(jax.jit(jax.value_and_grad(fused) if differentiated else fused), X)
        assert [row.fused for row in report] == [("residual", "relu")] * norms


def test_a_gradient_without_fuse_inside():
    (row,) = explain(jax.grad(lambda x: block(x).sum()), X)
    assert row.kernels
    assert "gradient is taken" in row.left


def test_it_prints_as_a_table():
    report = explain(lambda x, fn: (block(x), fn(x)), X, fn=jaxnorm.moments)
    heading, first, _, summary = str(report).splitlines()
    assert heading.split("  ")[0] == "norm"
    assert first.index("residual, relu") == heading.index("fuse would add")
    assert summary.startswith("Norms: 2. On the kernels: 2.")
    assert report._repr_html_().count("<tr>") == 3
    assert str(explain(jnp.sin, X)).startswith("Norms: 0.")


def test_a_norm_that_is_another_s_residual_has_left_nothing():
    def block(x):
        return jax.nn.relu(jaxnorm.batch_norm(x)[0] + jaxnorm.batch_norm(2 * x)[0])

    report = jaxnorm.explain(jaxnorm.fuse(block), X)
    assert [(row.fused, row.left) for row in report] == [((), None), (("residual", "relu"), None)]
