"""The module that nvcc built: its interface and, given a GPU, its results."""

import ctypes
import dataclasses
import itertools

import emulator
import jax
import numpy as np
import pytest
from backends import only
from emulator import OPS, Settings, pretending
from kernel_cases import Case, check, random_case
from trial import Trial

from jaxnorm._kernels import loader

pytestmark = pytest.mark.jax_independent

_cuda = pytest.importorskip("jaxnorm._cuda", reason="jaxnorm was built without its CUDA kernels")
needs_gpu = pytest.mark.skipif(not loader.cuda_devices(), reason="there is no GPU")

# samples, outer, channels, inner, pool, group
SHAPES = [
    (64, 256, 256, 1, 1, 8),
    (16, 256, 1280, 1, 1, 40),
    (8, 4096, 320, 1, 1, 10),
    (1, 2**20, 128, 1, 1, 4),
]


def test_each_operation_has_both_stages():
    stages = {op: set(stages) for op, stages in _cuda.handlers().items()}
    assert stages == {op: {"initialize", "execute"} for op in OPS}


def test_the_probe_answers_with_or_without_a_driver():
    if loader.cuda_devices():
        assert _cuda.probe([0]) == ""
        return
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        assert _cuda.probe([0]) == "no NVIDIA driver is installed"
    else:
        pytest.skip("there is a driver, but JAX has no GPU")


def test_the_workspace_s_size_takes_64_bits_and_refuses_a_wrong_shape():
    assert 2**32 < _cuda.workspace_bytes(1, 2, 1, 2**31, 64, 1, 1, 1) < 2**38 / 31
    with pytest.raises(ValueError, match="no kernel takes"):
        _cuda.workspace_bytes(0, 4, 1, 8, 8, 1, 1, 3)


@emulator.required
@pytest.mark.parametrize(
    ("device", "tiers"),
    [
        (Settings(sms=132), {"block", "cluster", "streaming"}),
        (dataclasses.replace(emulator.T4, sms=40), {"block", "streaming"}),
    ],
    ids=["H100", "T4"],
)
def test_the_planned_tier_is_the_one_that_such_a_device_would_launch(device, tiers):
    seen = set()
    for shape, op, residual in itertools.product(SHAPES, (0, 1), (False, True)):
        tier = _cuda.planned_tier(op, 2, *shape, residual, device.architecture, device.sms)
        with pretending(device):
            plan = emulator.planned(
                OPS[op], shape, 2, residual_itemsize=2 * residual, grad_span=shape[0]
            )
        assert tier == plan[0].tier, (shape, op, residual)
        seen.add(tier)
    assert seen == tiers


@needs_gpu
@pytest.mark.cuda
@pytest.mark.parametrize("tier", ["block", "streaming"])
def test_a_forced_tier_runs_on_the_gpu(tier):
    backend = emulator.on_gpu(emulator.TIERS[tier])
    check(backend, Case((2, 24, 16, 1), group=4))
    assert [_cuda.last_tier(0), _cuda.last_tier(1)] == [tier, tier]


@needs_gpu
@pytest.mark.cuda
@pytest.mark.parametrize("seed", range(40))
def test_random_cases_on_the_gpu(seed):
    case = random_case(np.random.default_rng(seed), most_elements=1_000_000)
    for tier in emulator.TIERS.values():
        check(emulator.on_gpu(tier), case)
    check(emulator.on_gpu(), case, passes=True)


@needs_gpu
@only(lambda b: b.kind == "cuda")
def test_the_handlers_run_inside_a_cuda_graph(backend):
    trial = Trial("group", (4, 2048, 64), groups=8, activation="silu")
    problems = [dataclasses.replace(trial, seed=seed).problem() for seed in range(2)]
    arguments = [jax.device_put(problem[:2], backend.device) for problem in problems]
    options = {"xla_gpu_enable_command_buffer": "CUSTOM_CALL", "xla_gpu_graph_min_graph_size": 1}
    step = jax.jit(trial.both_ways).lower(*arguments[0]).compile(options)

    def handler_calls():
        return np.array([_cuda.call_count(OPS.index(op)) for op in ("forward", "backward")])

    runs, before = 40, handler_calls()
    for run in range(runs):  # in turn, so that a result left over from the last run is wrong
        trial.verify(step(*arguments[run % 2]), *problems[run % 2])
    # XLA calls a handler to record it, and again only for buffers at new addresses.
    calls = handler_calls() - before
    assert np.all((calls > 0) & (calls <= runs / 2)), calls
