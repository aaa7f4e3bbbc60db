"""What jaxnorm knows of JAX holds in this version, with its upgrade flags too."""

import contextlib
import pathlib
import re

import jax
import jax.numpy as jnp
import pytest
from formulas import X, assert_close
from jax import lax
from jax.extend import core
from jax.nn import relu
from lookalikes import LOOKALIKES
from spellings import llama

import jaxnorm
from jaxnorm import explain, fuse, layer_norm
from jaxnorm._core.internals import Kind


def test_every_name_is_that_of_a_primitive():
    modules = lax, core.primitives, jax.interpreters.ad
    names = {p.name for m in modules for p in vars(m).values() if isinstance(p, core.Primitive)}
    mesh = jax.make_mesh((1,), ("d",), (jax.sharding.AxisType.Explicit,))

    def on_mesh(x):
        vary = jax.shard_map(lambda x: lax.psum(x, "d"), out_specs=jax.P("d"))
        return vary(jax.sharding.reshard(x, jax.P()))

    with jax.set_mesh(mesh):
        names |= set(re.findall(r"= (\w+)", str(jax.make_jaxpr(on_mesh)(X))))
    assert set(Kind) - names == {Kind.NORM, Kind.KERNEL, Kind.OTHER}


def test_no_other_module_reads_a_primitive_s_name():
    files = pathlib.Path(jaxnorm.__file__).parent.glob("*/**/*.py")
    readers = [
        path.name for path in files if re.search(r"primitive\.name|\.ctx\b", path.read_text())
    ]
    assert readers in (["internals.py"], [])


@contextlib.contextmanager
def upgraded(flag):
    if flag not in jax.config.values:
        pytest.skip(f"this JAX has no {flag}")
    before = jax.config.values[flag]
    jax.config.update(flag, True)
    jax.clear_caches()
    try:
        yield
    finally:
        jax.config.update(flag, before)
        jax.clear_caches()


def block(x):
    return relu(llama(x, jnp.cos(x[0, 0]))) + jax.nn.mish(layer_norm(x))


@pytest.mark.parametrize("flag", ["jax_remat3", "jax_custom_jvp3", "jax_custom_vjp3", "jax_scan3"])
def test_under_an_upgrade_flag(flag):
    def function(x):
        if flag == "jax_scan3":  # which JAX cannot differentiate yet
            return lax.scan(lambda x, _: (block(x), None), x, length=2)[0]
        return jnp.sin(jax.checkpoint(block)(x)).sum()

    with upgraded(flag):
        assert [row.fused[-1] for row in explain(fuse(function), X)] == ["relu", "mish"]
        transform = jax.jit if flag == "jax_scan3" else jax.value_and_grad
        assert_close(transform(fuse(function))(X), transform(function)(X))
        straight = LOOKALIKES["straight-through by a rule"]
        assert explain(fuse(lambda x: straight(layer_norm(x))), X)[0].fused == ()


def in_a_new_primitive(function, x):
    primitive = core.Primitive("novel_call")
    primitive.def_abstract_eval(lambda x, body: x)
    return primitive.bind(x, body=jax.make_jaxpr(function)(x))


def test_a_norm_in_an_unknown_primitive_has_a_row():
    written_out, ours = explain(fuse(lambda x: in_a_new_primitive(block, x)), X)
    assert not written_out.kernels and "inside novel_call" in written_out.reason
    assert ours.kernels and not ours.fused and "inside novel_call" in ours.left
