"""Sums over very many rows, and along very wide ones.

Their terms are equal, so they all round the same way, and one running sum would drift.
"""

import emulator
import numpy as np
import oracle
import pytest
from backends import TestBackend, parameters
from trial import Trial

from jaxnorm._kernels import loader

pytestmark = pytest.mark.jax_independent

each_norm = pytest.mark.parametrize("norm", ["layer", "rms"])
# A forced tier would give each narrow row a cluster, which takes minutes.
UNFORCED = parameters(lambda each: each.variant not in emulator.TIERS)


def check(backend, norm, shape):
    x = np.tile(np.float32([0.3, -0.3]), (shape[0], shape[1] // 2))
    dy, ones = np.where(x > 0, *np.float32([0.7, 0.1])), np.ones(shape[1], np.float32)
    operands = {"x": x, "scale": ones, "bias": 0 * ones}
    with backend.active():
        results = backend.run(Trial(norm, shape).both_ways, operands, dy)
    # Every pair of elements has the same answer, so the oracle takes one.
    pair = {name: np.atleast_2d(array)[:1, :2] for name, array in operands.items()}
    centered = norm == "layer"
    right = oracle.Norm(pair, axes=(), group=2, epsilon=1e-5, activation=None, centered=centered)
    right.pull_back(dy[:1, :2])
    for name, result in results.items():
        rows = shape[0] if result.ndim == 1 else 1
        extremes = np.stack([f(result.reshape(-1, 2), 0) for f in (np.min, np.max)])
        expected = rows * right.values[name].repeat(2, 0)
        oracle.assert_within(name, extremes, expected, rows * right.bounds[name])


@each_norm
@pytest.mark.parametrize("shape", [(8192, 2048), (2**21, 2), (1, 2**23)], ids=str)
@pytest.mark.parametrize("target", UNFORCED)
def test_long_sums(request, target, norm, shape):
    if target.kind == "xla" and shape[0] == 1:
        request.applymarker(pytest.mark.xfail(reason="a limit in docs/numerics.md", strict=False))
    check(target, norm, shape)


@emulator.required
@each_norm
@pytest.mark.parametrize("shape", [(2**20, 2), (1, 2**22)], ids=str)
def test_long_sums_on_one_emulated_sm(norm, shape):
    with emulator.pretending(emulator.Settings(sms=1, largest_cluster=1)):
        check(TestBackend("emulator"), norm, shape)


@pytest.mark.parametrize(
    "trial",
    [
        Trial("layer", (3, 70001), add=True),
        # The last piece is a part of one vector, or little more.
        Trial("layer", (3, 65537), add=True),
        Trial("rms", (5, 65539), dtype="bfloat16", bias=None),
        Trial("layer", (2, 65545)),
        Trial("rms", (1, 66000), dtype="bfloat16", bias=None, add=True),
        Trial("layer", (2, 2, 65536), scale="sample", bias="sample", dtype="float64"),
        Trial("layer", (2, 70000), mask="elements", residual="float32", activation="silu"),
    ],
    ids=str,
)
@pytest.mark.parametrize("target", parameters(lambda each: each.kind == "cpu"))
def test_rows_that_threads_share(target, trial):
    with target.active():
        trial.check(target)


@pytest.mark.parametrize("groups", [4, 64])
@pytest.mark.parametrize("target", parameters(lambda each: each.kind == "cpu"))
def test_few_positions_on_the_row_kernels_of_any_processor(monkeypatch, target, groups):
    monkeypatch.setattr(loader, "has_widest_vectors", lambda: True)
    with target.active():
        Trial("group", (70, 3, 64), groups=groups, activation="silu").check(target)
