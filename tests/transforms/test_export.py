"""Exported programs: symbolic sizes, meshes, and those that earlier releases stored."""

import functools
import pathlib
import re

import emulator
import jax
import numpy as np
import pytest
from backends import targets
from formulas import X, assert_close, loss_of
from jax.extend.backend import get_compile_options
from jax.sharding import AxisType, Mesh, NamedSharding

import jaxnorm
from jaxnorm._kernels import loader

DATA = pathlib.Path(__file__).parents[1] / "data"
OPS = ("forward", "backward", "moments", "apply", "backward_reduce", "backward_apply")
ALLOWED = jaxnorm.export_checks()
NORMS = {
    "batch": lambda x: jaxnorm.batch_norm(x, x[0, 0], residual=x, activation="relu")[0],
    "masked": lambda x: jaxnorm.batch_norm(x, mask=x[..., :1] > -1)[0],
    "group": lambda x: jaxnorm.group_norm(x, x[:, 0], num_groups=2, pre_bias=x[:, -1]),
    "instance": lambda x: jaxnorm.instance_norm(x, activation="silu"),
    "layer": lambda x: sum(jaxnorm.add_layer_norm(x, x * x, x[0, 0], x[:, 0])),
    "given": lambda x: jaxnorm.normalize(x, *jaxnorm.moments(x)[1:]),
}


def exported(function, platform, *types):
    return jax.export.export(jax.jit(function), platforms=[platform], disabled_checks=ALLOWED)(
        *types
    )


@pytest.mark.parametrize("sizes", ["b, 3, 8", "4, t, 8"])
@pytest.mark.parametrize("norm", NORMS)
def test_one_program_serves_every_size(implementation, norm, sizes):
    step = jax.value_and_grad(loss_of(NORMS[norm]))
    shape = jax.export.symbolic_shape(sizes)
    program = exported(step, "cpu", jax.ShapeDtypeStruct(shape, np.float32))
    assert bool(targets(program.mlir_module())) == (implementation == "native")
    for size in (2, 5):
        known = [each if isinstance(each, int) else size for each in shape]
        x = np.random.default_rng(size).standard_normal(known, np.float32)
        assert_close(program.call(x), jax.jit(step)(x))


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("sizes", ["b, 3, 8", "4, t, 8"])
@pytest.mark.parametrize("norm", NORMS)
def test_symbolic_sizes_take_plain_jax_on_other_platforms(norm, sizes, platform):
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape(sizes), np.float32)
    program = exported(jax.grad(loss_of(NORMS[norm])), platform, x)
    assert program.out_avals[0].shape == x.shape
    assert not targets(program.mlir_module())


def test_native_says_that_a_cuda_kernel_needs_known_sizes():
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 8"), np.float32)
    with pytest.raises(ValueError, match="planned for known sizes"):
        exported(functools.partial(jaxnorm.batch_norm, implementation="native"), "cuda", x)


def on_mesh(axis_type):
    mesh = Mesh(jax.devices("cpu")[:2], ("d",), axis_types=(axis_type,))
    return jax.device_put(X, NamedSharding(mesh, jax.P(None, "d")))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_on_a_mesh(axis_type):
    x, norm = on_mesh(axis_type), functools.partial(jaxnorm.group_norm, num_groups=2)
    program = jax.export.deserialize(exported(norm, "cpu", x).serialize())
    assert bool(targets(program.mlir_module())) == (axis_type == AxisType.Explicit)
    with jax.set_mesh(x.sharding.mesh):
        y = program.call(x)
    assert_close(y, norm(X))


def test_native_on_an_auto_mesh_names_the_way_round():
    norm = functools.partial(jaxnorm.group_norm, num_groups=2, implementation="native")
    with pytest.raises(ValueError, match=r"jaxnorm splits.*Make the axes Explicit"):
        exported(norm, "cpu", on_mesh(AxisType.Auto))


@pytest.fixture(params=["version1", "version2", "version3"])
def stored(request):
    return DATA / request.param


def check_stored(folder, run):
    arrays = np.load(folder / "arrays.npz")
    results = run(*(arrays[name] for name in ("x", "residual", "scale", "rows", "mask")))
    assert_close(results, [arrays[f"result{i}"] for i in range(5)], 1e-4)


def stored_program(folder, platform):
    program = jax.export.deserialize(bytearray((folder / f"step.{platform}.bin").read_bytes()))
    assert set(targets(program.mlir_module())) == {f"jaxnorm_{op}" for op in OPS}
    return program


def test_a_stored_cpu_program(stored):
    loader.load("cpu")
    with jax.default_device(jax.devices("cpu")[0]):
        check_stored(stored, stored_program(stored, "cpu").call)


@pytest.mark.skipif(bool(emulator.MISSING), reason=str(emulator.MISSING))
def test_a_stored_cuda_program_on_the_emulator(stored):
    """With the operands, attributes and workspaces that it holds; only the targets are renamed."""
    emulator.backend()
    program = stored_program(stored, "cuda")
    text = re.sub(
        r"custom_call @jaxnorm_", f"custom_call @{emulator.PREFIX}", program.mlir_module()
    )
    device = jax.devices("cpu")[0]
    executable = device.client.compile_and_load(text, [device], get_compile_options(1, 1))
    emulator.launches()
    check_stored(stored, lambda *args: executable.execute(jax.device_put(args, device)))
    assert emulator.launches()


@pytest.mark.skipif(not loader.cuda_devices(), reason="needs a GPU")
def test_a_stored_cuda_program(stored):
    loader.load("cuda")
    check_stored(stored, stored_program(stored, "cuda").call)
