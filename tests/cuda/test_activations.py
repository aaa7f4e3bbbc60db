"""Each activation in the kernels of every back end, the CPU's among them, called directly."""

import dataclasses
import functools

import jax
import numpy as np
import oracle
import pytest
from backends import BACKENDS
from kernel_cases import ACTIVATIONS, Case, call, check

pytestmark = pytest.mark.jax_independent

each_activation = pytest.mark.parametrize("name", ACTIVATIONS[1:])
KINKS = np.array([-3.0, 0.0, 3.0, 6.0])


@pytest.fixture(params=[b for b in BACKENDS if b.kind != "xla"], ids=lambda backend: backend.name)
def kernels(request):
    return request.param.kernels()


def value_and_slope(kernels, name: str, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Through a norm whose statistics leave z as it is."""
    case = Case((1, 1, 1, z.size), dtype=z.dtype.name, activation=name, epsilon=0.0)
    one = np.ones((1, 1), z.dtype)
    inputs = {"x": z.reshape(case.dims), "mean": 0 * one, "var": one}
    y = call(kernels, case, "apply", inputs, ["y"])["y"]
    inputs["dy"] = np.ones(case.dims, z.dtype)
    return y.ravel(), call(kernels, case, "backward_apply", inputs, ["dx"])["dx"].ravel()


@each_activation
def test_the_oracle_agrees_with_jax_also_at_the_kinks(name):
    exact_gelu = functools.partial(jax.nn.gelu, approximate=False)
    function = exact_gelu if name == "gelu_exact" else getattr(jax.nn, name)
    z = np.concatenate([np.linspace(-12, 12, 1001), KINKS])
    with jax.enable_x64():
        wanted = jax.vmap(jax.value_and_grad(function))(z)
    np.testing.assert_allclose(oracle.activate(name, z), wanted, rtol=0, atol=1e-13)


@each_activation
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_over_the_whole_range(kernels, name, dtype):
    info = np.finfo(dtype)
    far = np.array([50, 88, 89, 110, 709, 711, 1e10, 1e20, info.max])
    z = np.concatenate([np.linspace(-42, 42, 8003), KINKS, far, -far]).astype(dtype)
    value, slope = oracle.activate(name, z.astype(np.longdouble))
    actual = value_and_slope(kernels, name, z)
    oracle.assert_within("value", actual[0], value, 3 * info.eps * np.maximum(abs(value), 1))
    oracle.assert_within("slope", actual[1], slope, 4 * info.eps)


@each_activation
def test_small_values_keep_their_digits_and_nan_passes(kernels, name):
    small = np.geomspace(1e-20, 1, 200)
    z = np.concatenate([small, -small, [np.nan]]).astype(np.float32)
    value = oracle.activate(name, z.astype(np.float64))[0]
    np.testing.assert_allclose(value_and_slope(kernels, name, z)[0], value, rtol=2e-6)


@pytest.mark.parametrize("name", ACTIVATIONS[4:])
@pytest.mark.parametrize(
    "case",
    [
        Case((2, 40, 24, 1), group=3, dtype="bfloat16"),
        Case((3, 1, 4, 75), pool=3, residual="float32"),
        Case((2, 9, 6, 4), dtype="float16", mask=True, y_is_f32=True, pre_bias=True),
        Case((1, 33, 5, 1), dtype="float64", residual="float64"),
    ],
    ids=lambda case: case.dtype,
)
def test_in_a_whole_norm(kernels, case, name):
    for passes in (False, True):
        check(kernels, dataclasses.replace(case, activation=name), passes=passes)


@pytest.mark.parametrize("slope", [None, 0.2, 0.0, -0.5, 1.5])
@pytest.mark.parametrize(
    "case",
    [
        Case((2, 40, 24, 1), dtype="bfloat16"),
        Case((2, 1, 3, 72), residual="float32", signs=True),
        Case((1, 33, 5, 1), dtype="float64", mask=True),
    ],
    ids=lambda case: case.dtype,
)
def test_leaky_relu_takes_its_slope_from_the_call(kernels, case, slope):
    check(kernels, dataclasses.replace(case, activation="leaky_relu", slope=slope))
