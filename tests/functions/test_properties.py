"""Random calls against the oracle. `make soak` raises JAXNORM_TRIALS to 10,000."""

import itertools
import math
import os

import jax
import pytest
from backends import BACKENDS
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st
from trial import Trial

from jaxnorm._core.activations import ACTIVATIONS

pytestmark = pytest.mark.jax_independent

TYPES = ["float32", "bfloat16", "float16", "float64"]
# Around the widths of vectors, warps, bands and runs.
SIZES = st.integers(1, 20) | st.sampled_from([24, 31, 32, 33, 48, 64, 65, 127, 129, 256, 520, 1031])
KINDS = dict.fromkeys(backend.kind for backend in BACKENDS)
MAX_ELEMENTS = 150_000
MAX_EMULATED_CLUSTERS = 300


@st.composite
def trials(draw):
    def choose(*options):
        return draw(st.sampled_from(options))

    norm, dtype = choose("batch", "group", "instance", "given", "layer", "rms"), choose(*TYPES)
    on_rows = norm in ("layer", "rms")
    groups = draw(st.integers(1, 8) | st.just(32)) if norm == "group" else None
    channels = (groups or 1) * draw(SIZES if groups is None else st.integers(1, 12))
    sizes = draw(st.lists(SIZES, min_size=1, max_size=4))
    while math.prod(sizes) * channels > MAX_ELEMENTS:
        sizes[sizes.index(max(sizes))] //= 2
    axis = draw(st.sampled_from([1, len(sizes)]) | st.integers(1, len(sizes)))
    axis = len(sizes) if on_rows else axis
    std = choose(1.0, 1e-2, 50.0) if dtype == "float16" else choose(1.0, 1e-3, 1e3, 1e-8, 1e9)
    return Trial(
        norm,
        (*sizes[:axis], channels, *sizes[axis:]),
        axis=axis,
        groups=groups,
        dtype=dtype,
        activation=choose(None, None, "relu", *ACTIVATIONS),
        scale=choose("channel", None, "sample", "row"),
        bias=choose("channel", None, "sample"),
        pre_bias=choose(None, "sample", "channel") if norm == "group" else None,
        statistics=choose("channel", "sample") if norm == "given" else "channel",
        residual=choose(None, None, dtype, dtype, "float32"),
        out=choose(None, None, "float32", *["bfloat16"] * on_rows),
        mask=choose(
            None, None, None, "random", "lengths", "samples", "sparse", *["elements"] * on_rows
        ),
        add=on_rows and draw(st.booleans()),
        epsilon=choose(1e-5, 1e-3) * std**2,
        mean=choose(0.0, 1.0, -30.0, 1000.0, *[1e6] * (dtype == "float32")) * std,
        std=std,
        data=choose("normal", "normal", "ramp", "outliers"),
        seed=draw(st.integers(0, 1000)),
    )


def forced_clusters(trial):
    """Each row would get one, however short it is. The planner never does that."""
    size, channels = math.prod(trial.shape), trial.shape[trial.axis]
    if trial.norm in ("layer", "rms"):
        return size // channels
    is_rows = trial.norm in ("group", "instance") and size <= 4 * trial.shape[0] * channels
    return trial.shape[0] * (trial.groups or channels) if is_rows else 0


_done = itertools.count(1)


@seed(int(os.environ.get("JAXNORM_SEED", 0)))
@settings(
    max_examples=int(os.environ.get("JAXNORM_TRIALS", 25)),
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(trial=trials())
@pytest.mark.parametrize("kind", [pytest.param(k, marks=getattr(pytest.mark, k)) for k in KINDS])
def test_any_call_matches_the_oracle(kind, trial):
    if next(_done) % 200 == 0:
        jax.clear_caches()
    for backend in (each for each in BACKENDS if each.kind == kind):  # which share one program
        if backend.name == "emulator-cluster" and forced_clusters(trial) > MAX_EMULATED_CLUSTERS:
            continue  # it could take minutes
        with backend.active():
            trial.check(backend)
