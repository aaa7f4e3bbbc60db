"""Data that defeats simpler ways of summing, in each tier."""

import emulator
import numpy as np
import pytest
from emulator import TIERS, Settings, pretending
from kernel_cases import Case, call, check, draw, run
from oracle import assert_within

pytestmark = [emulator.required, pytest.mark.jax_independent]


@pytest.fixture(params=TIERS)
def backend(request):
    with pretending(Settings(sms=1)):  # so that each thread has many steps
        yield emulator.backend(TIERS[request.param])


def outliers(x, rows):
    x[:, rows] = 1e6
    return x


DATA = {
    "large mean": lambda x: x + 1e4,
    "first row an outlier": lambda x: outliers(x, slice(1)),
    "first rows outliers": lambda x: outliers(x, slice(256)),
    "a late outlier": lambda x: outliers(x, slice(4000, 4001)),
    "ramp": lambda x: x + np.arange(x.shape[1])[:, None, None],
    "step": lambda x: x + 1e4 * (np.arange(x.shape[1]) > 2500)[:, None, None],
}


@pytest.mark.parametrize("mask", [False, True], ids=["unmasked", "masked"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("data", DATA)
def test_hard_data(backend, data, dtype, mask):
    case = Case((1, 5000, 4, 1), dtype=dtype, mask=mask)
    arrays = draw(case)
    arrays["x"] = DATA[data](arrays["x"]).astype(dtype)
    check(backend, case, arrays)


@pytest.mark.parametrize("value", [1e10 / 3, -1e30, 0.1])
def test_a_constant_channel_gives_the_bias_exactly(backend, value):
    case = Case((1, 3001, 3, 1), group=3)
    arrays = draw(case) | {"x": np.full(case.dims, value, np.float32)}
    results = run(backend, case, arrays)
    np.testing.assert_array_equal(results["y"], np.broadcast_to(arrays["bias"].T, case.dims))
    np.testing.assert_array_equal(results["var"], 0)


@pytest.mark.parametrize("passes", [False, True])
def test_pre_bias_that_cancels_a_large_x(backend, passes):
    case = Case((2, 900, 8, 1), group=4, pre_bias=True, activation="silu")
    arrays = draw(case)
    large = 1e5 * arrays["pre_bias"]
    arrays["x"] += large[:, None, :, None]
    arrays["pre_bias"] = 0.3 - large
    check(backend, case, arrays, passes)


def test_a_mask_that_counts_nothing(backend):
    case = Case((2, 40, 8, 1), mask=True)
    arrays = draw(Case(case.dims)) | {"mask": np.zeros((2, 40, 1), bool)}
    check(backend, case, arrays)


def test_nan_spoils_only_its_own_group(backend):
    case = Case((2, 50, 12, 1), group=3, activation="relu")
    arrays = draw(case)
    clean = run(backend, case, arrays)
    arrays["x"][1, 7, 4] = np.nan
    spoiled = np.zeros(case.dims, bool)
    spoiled[1, :, 3:6] = True
    results = run(backend, case, arrays)
    for name in ("y", "dx"):
        np.testing.assert_array_equal(results[name], np.where(spoiled, np.nan, clean[name]))


def test_frozen_statistics_keep_an_infinite_x_out_of_dx():
    case = Case((1, 4, 8, 1))
    ones = np.ones((1, 8), np.float32)
    inputs = {"x": np.full(case.dims, np.inf, np.float32), "dy": draw(case)["dy"]}
    inputs |= {"mean": ones, "var": 4 * ones, "scale": 3 * ones}
    dx = call(emulator.backend(), case, "backward_apply", inputs, ["dx"])["dx"]
    assert_within("dx", dx, inputs["dy"].astype(np.float64) * 3 / np.sqrt(4 + 1e-5), 1e-6)


def test_eight_million_positions_of_one_channel():
    case = Case((1, 224 * 224 * 160, 1, 1))
    x = np.random.default_rng(0).standard_normal(case.dims, np.float32)
    y = call(emulator.backend(), case, "forward", {"x": x}, ["y", "count", "mean", "var"])["y"]
    exact = x.astype(np.float64)
    assert abs(y - (exact - exact.mean()) / np.sqrt(exact.var() + 1e-5)).max() < 2e-6
