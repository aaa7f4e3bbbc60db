import gc
import importlib.machinery
import importlib.util
import os
import pathlib
import sys

import jax
import pytest

# Before anything asks JAX for its devices.
jax.config.update("jax_num_cpu_devices", int(os.environ.get("JAXNORM_TEST_DEVICES", "8")))
# Most of a test's time goes to tracing and lowering. These shorten both.
jax.config.update("jax_traceback_in_locations_limit", 0)
gc.set_threshold(100_000, 20, 100)
os.environ["KERAS_BACKEND"] = "jax"
pytest.register_assert_rewrite("backends", "formulas", "oracle", "trial")

# For the benchmarks. Last, so that the checkout does not hide the installed package.
sys.path.append(str(pathlib.Path(__file__).parents[1]))

# A folder with another build of the CPU kernels, such as clang's.
if folder := os.environ.get("JAXNORM_TEST_CPU"):
    spec = importlib.machinery.PathFinder.find_spec("jaxnorm._cpu", [folder])
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])

import backends  # noqa: E402

import jaxnorm  # noqa: E402
from jaxnorm._fuse import folding  # noqa: E402


def pytest_collection_modifyitems(items):
    """Runs a test's back ends one after another, so that they share its compiled programs."""
    groups = {}
    for item in items:
        backend = getattr(item, "callspec", None) and item.callspec.params.get("backend")
        name = item.nodeid.replace(getattr(backend, "name", ""), "", 1)
        groups.setdefault(name, []).append(item)
    items[:] = [item for group in groups.values() for item in group]


@pytest.fixture(params=backends.parameters())
def backend(request):
    """Runs the test on each back end in turn."""
    with request.param.active():
        yield request.param


@pytest.fixture(params=["native", pytest.param("xla", marks=pytest.mark.xla)])
def implementation(request):
    """Runs the test on the default kernels, and on plain JAX."""
    with jaxnorm.default_implementation(request.param):
        yield request.param


@pytest.fixture(autouse=True, scope="module")
def _free_executables():
    """Thousands of them would exhaust the process's memory maps."""
    yield
    jax.clear_caches()


@pytest.fixture
def small_gpu(monkeypatch):
    """A GPU's choices, for arrays that are small enough to test."""
    monkeypatch.setattr(folding, "_FIXED_BYTES", 0)
    monkeypatch.setattr(folding, "_BYTES_PER_WEIGHT", 0)
    with jax.default_device(jax.devices("cpu")[0]), backends.as_on_a_gpu():
        yield
