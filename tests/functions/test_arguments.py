"""What the functions accept, which path they take, and what they refuse."""

import os
import subprocess
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from backends import targets
from numpy.testing import assert_allclose, assert_array_equal

import jaxnorm
from jaxnorm import batch_norm, group_norm, instance_norm, normalize
from jaxnorm._kernels import loader

X = np.random.default_rng(0).standard_normal((2, 3, 4), np.float32)
ONES = np.ones(4, np.float32)


def lowered(function, *args, platform=None):
    traced = jax.jit(function).trace(*args)
    return traced.lower(lowering_platforms=platform and (platform,)).as_text()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: batch_norm(ONES), ValueError, r"rank 2 or more, got shape \(4,\)"),
        (lambda: batch_norm("x"), TypeError, "x must be a numeric array, got str"),
        (lambda: batch_norm(None), TypeError, "x must be a numeric array"),
        (lambda: batch_norm(X, axis=3), ValueError, r"\(2, 3, 4\), got 3"),
        (lambda: batch_norm(X, axis=(1, 2)), TypeError, "axis must be an int"),
        (lambda: batch_norm(X, np.ones(3)), ValueError, r"scale must have shape \(4,\)"),
        (lambda: batch_norm(X, None, np.ones((3, 4))), ValueError, r"bias .* got \(3, 4\)"),
        (lambda: batch_norm(X, 1.0), ValueError, r"scale .* got \(\)"),
        (lambda: batch_norm(X, np.ones((2, 2)), axis=0), ValueError, "axis 0 must be the batch"),
        (lambda: batch_norm(X, ONES * 1j), TypeError, "scale is complex"),
        (lambda: batch_norm(X, epsilon=-1e-5), ValueError, "not negative, got -1e-05"),
        (lambda: batch_norm(X, epsilon=np.nan), ValueError, "epsilon must be finite"),
        (lambda: batch_norm(X, epsilon=ONES), TypeError, "epsilon must be a real scalar"),
        (lambda: batch_norm(X, mask=X[..., 0] > 0), ValueError, r"mask\[\.\.\., None\]"),
        (lambda: batch_norm(X, mask=X[None] > 0), ValueError, "mask must broadcast"),
        (lambda: batch_norm(X, residual=X[0]), ValueError, "residual must have x's shape"),
        (lambda: batch_norm(X, activation="tanh"), ValueError, "or a callable.*got 'tanh'"),
        (lambda: batch_norm(X, activation=1), TypeError, "activation must be"),
        (lambda: batch_norm(X, dtype=jnp.int32), TypeError, "float type, got int32"),
        (lambda: batch_norm(X, implementation="cuda"), ValueError, "'native', 'xla'"),
        (lambda: batch_norm(X, axis_index_groups=[[0]]), ValueError, "needs an axis_name"),
        (lambda: batch_norm(X, axis_name=("d", "d")), ValueError, "distinct names"),
        (lambda: group_norm(X, num_groups=3), ValueError, "divide the 4 channels, got 3"),
        (lambda: group_norm(X, num_groups=0), ValueError, "positive"),
        (lambda: group_norm(X, num_groups=2.0), TypeError, "num_groups must be an int"),
        (lambda: group_norm(X, num_groups=2, pre_bias=X), ValueError, "pre_bias must have"),
        (lambda: group_norm(X, num_groups=2, axis=0), ValueError, "axis 0 is the batch"),
        (lambda: instance_norm(X, axis=-3), ValueError, "axis 0 is the batch"),
        (lambda: normalize(X, ONES, ONES[:2]), ValueError, "var must have shape"),
        (lambda: normalize(X, None, ONES), TypeError, "mean must be a numeric array"),
        (lambda: jaxnorm.default_implementation("fast"), ValueError, "got 'fast'"),
    ],
)
def test_wrong_argument(call, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(call)


@pytest.mark.parametrize(
    ("options", "x", "why"),
    [
        ({}, (X * 9).astype(np.int32), "got int32"),
        ({}, X + 1j * X[::-1], "got complex64"),
        ({}, X.astype(jnp.float8_e4m3fn), "got float8"),
        ({"mask": X > -1}, X, "size 1 on the channel axis"),
    ],
)
def test_what_only_xla_serves(options, x, why):
    with pytest.raises(ValueError, match=f"'native' cannot serve.*{why}"):
        batch_norm(x, implementation="native", **options)
    y, moments = batch_norm(x, **options)
    exact, where = x.astype(np.complex128), options.get("mask", True)
    mean, var = exact.mean((0, 1), where=where), exact.var((0, 1), where=where)
    assert_allclose(moments.var, var, rtol=1e-6)
    assert y.dtype == (np.float32 if x.dtype == np.int32 else x.dtype)
    expected = (exact - mean) / np.sqrt(var + 1e-5)
    assert_allclose(y.astype(np.complex64), expected, rtol=float(jnp.finfo(y.dtype).eps), atol=5e-6)


def test_activations_by_function():
    for name in ("relu", "silu", "leaky_relu"):
        by_function = lowered(lambda x, n=name: instance_norm(x, activation=getattr(jax.nn, n)), X)
        assert by_function == lowered(lambda x, n=name: instance_norm(x, activation=n), X)


def test_other_activations_apply_before_rounding():
    x = X.astype(jnp.bfloat16)
    y = instance_norm(x, activation=jnp.exp)
    assert_array_equal(y, jnp.exp(instance_norm(x, dtype=jnp.float32)).astype(x.dtype))


def test_masks_broadcast():
    mask = X[..., :1] > -0.5
    expected = group_norm(X, num_groups=2, mask=np.broadcast_to(mask, X.shape))
    assert_allclose(group_norm(X, num_groups=2, mask=mask), expected, atol=1e-6)
    assert_array_equal(jaxnorm.moments(X, mask=[[1], [0], [1]]).count, 4)


def test_precedence_of_the_implementation(monkeypatch):
    def native(**options):
        return bool(targets(lowered(lambda x: batch_norm(x, **options), X)))

    assert native()
    monkeypatch.setenv("JAXNORM_IMPLEMENTATION", "xla")
    assert not native()
    with jaxnorm.default_implementation("native"):
        assert native() and not native(implementation="xla")
    monkeypatch.setenv("JAXNORM_IMPLEMENTATION", "gpu")
    with pytest.raises(ValueError, match="JAXNORM_IMPLEMENTATION must be"):
        native()


def test_normalize_is_plain_jax_by_default():
    assert not targets(lowered(normalize, X, ONES, ONES))


def every_operation(x):
    def loss(x):
        y, _ = batch_norm(x, ONES, residual=x, activation="relu")
        return normalize(y, *jaxnorm.moments(y)[1:], implementation="native").sum()

    return jax.value_and_grad(loss)(x)


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_every_call_lowers_to_a_registered_target(platform):
    kernels = pytest.importorskip(f"jaxnorm._{platform}")
    registered = {f"jaxnorm_{name}" for name in kernels.handlers()}
    assert set(targets(lowered(every_operation, X, platform=platform))) == registered


def test_other_platforms_take_xla_silently():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert not targets(lowered(jax.grad(lambda x: instance_norm(x).sum()), X, platform="tpu"))
    with pytest.raises(ValueError, match="needs a CPU or an NVIDIA GPU"):
        lowered(every_operation, X, platform="tpu")


@pytest.fixture
def replace_module(monkeypatch):
    def forget():
        loader.load.cache_clear()
        loader.warn_once.cache_clear()
        jax.clear_caches()

    forget()
    yield lambda platform, module: monkeypatch.setitem(loader._modules, platform, module)
    forget()


class OldDriver:
    @staticmethod
    def probe(devices):
        return "the driver is too old"


@pytest.mark.parametrize(
    ("module", "cause"), [(loader._MISSING["cuda"], "built without"), (OldDriver, "too old")]
)
def test_a_gpu_without_kernels_warns_once(replace_module, monkeypatch, module, cause):
    replace_module("cuda", module)
    monkeypatch.setattr(loader, "used_ordinals", lambda: [0])
    with pytest.warns(UserWarning, match=cause) as caught:
        for norm in (batch_norm, instance_norm):
            assert not targets(lowered(norm, X, platform="cuda"))
    assert len(caught) == 1
    with pytest.raises(RuntimeError, match=cause):
        lowered(every_operation, X, platform="cuda")


def test_missing_cpu_kernels_are_an_error(replace_module):
    replace_module("cpu", loader._MISSING["cpu"])
    with pytest.raises(RuntimeError, match="hides the installed package"):
        lowered(batch_norm, X, platform="cpu")


def run_python(code, **environment):
    command = [sys.executable, "-c", code]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


def test_the_instruction_set_is_a_setting_of_the_process_and_no_part_of_a_program():
    code = "import jaxnorm._cpu as cpu; print(cpu.instruction_set())"
    assert run_python(code, JAXNORM_CPU_ISA="baseline").stdout == "baseline\n"
    error = run_python(code, JAXNORM_CPU_ISA="sse9").stderr
    assert "JAXNORM_CPU_ISA must be unset or one of this processor's ['baseline'" in error
    assert "variant" not in lowered(batch_norm, X, platform="cpu")


def test_handlers_that_jax_refuses_leave_plain_jax_and_a_warning():
    code = """
import ctypes, jax, numpy

@ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p))
def from_another_age(frame):
    metadata = ctypes.cast(frame[1], ctypes.POINTER(ctypes.c_void_p))[3]
    ctypes.c_int.from_address(metadata + 24).value = 99  # the major version
    return None

register = jax.ffi.register_ffi_target
handler = jax.ffi.pycapsule(from_another_age)
jax.ffi.register_ffi_target = lambda name, _, **options: register(name, handler, **options)
import jaxnorm
print(jaxnorm.layer_norm(numpy.float32([1, 3]), epsilon=0))
print(jaxnorm.explain(jaxnorm.layer_norm, numpy.ones(2, "float32"))[0].reason)
"""
    result = run_python(code)
    values, reason = result.stdout.splitlines()
    assert values == "[-1.  1.]"
    assert "refuses jaxnorm's kernels" in reason and "99" in reason and reason in result.stderr


def test_importing_leaves_flax_and_the_devices_alone():
    code = (
        "import sys, jax, jaxnorm; assert 'flax' not in sys.modules; "
        "jax.config.update('jax_num_cpu_devices', 2)"  # an error once a back end has started
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: batch_norm(jnp.ones(8), axis_name="b"), r"x\[None\]"),
        (lambda: batch_norm(X, axis_name=0), "axis_name must be a name"),
        (lambda: group_norm(X, num_groups=jnp.array(2.0)), "num_groups must be an int"),
        (lambda: batch_norm(X, activation=dict), "activation must be .* got the class dict"),
    ],
)
def test_the_error_names_the_argument_and_the_way_out(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
