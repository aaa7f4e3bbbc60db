"""Each tier gives right answers over its whole range, and gives way to the next beyond it."""

import bisect
import concurrent.futures
import dataclasses

import emulator
import jax
import numpy as np
import pytest
from emulator import T4, TIERS, Settings, pretending
from kernel_cases import Case, call, check, draw, expected, random_case, run
from oracle import assert_within

pytestmark = [emulator.required, pytest.mark.jax_independent]

SMALL = Case((2, 24, 16, 1), group=4, activation="relu")
# A slab of over 48 KB that no narrower tile can cut, since it is all one statistic.
NEEDS_OPT_IN = Case((1, 2048, 8, 1), group=8)


def tiers_run(case: Case, tier: int) -> list[str]:
    """Checks the case, and names the tier that the forward and the backward really launched."""
    emulator.launches()
    check(emulator.backend(tier), case)
    tiers = []
    for launch in emulator.launches():
        if launch.kernel in ("forward", "backward"):
            tiers.append("cluster" if launch.cluster > 1 else "block")
        elif launch.kernel in ("apply", "backward_apply"):
            tiers.append("streaming")
    assert tiers == [emulator.last_tier(0), emulator.last_tier(1)]
    return tiers


@pytest.mark.parametrize("seed", range(40))
def test_random_cases_in_every_tier_and_as_four_passes(seed):
    case = random_case(np.random.default_rng(seed), most_elements=30_000)
    with pretending(Settings(seed=seed, misalign=seed % 7 == 0, sms=(1, 4, 132)[seed % 3])):
        for tier in TIERS.values():
            check(emulator.backend(tier), case)
        check(emulator.backend(), case, passes=True)


@pytest.mark.parametrize("seed", range(40, 70))
def test_random_cases_on_a_t4(seed):
    case = random_case(np.random.default_rng(seed), most_elements=30_000)
    with pretending(dataclasses.replace(T4, seed=seed, misalign=seed % 7 == 0)):
        check(emulator.backend(TIERS["block"]), case)
        check(emulator.backend(TIERS["streaming"]), case, passes=seed % 2)


@pytest.mark.parametrize("device", [T4, Settings()], ids=["T4", "H100"])
@pytest.mark.parametrize("tier", ["block", "streaming"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("rows", [1, 100, 257, 610])
def test_batches_of_loads_that_end_early(rows, dtype, tier, device):
    case = Case((1, rows, 8, 1), dtype=dtype, activation="relu", residual=dtype, signs=True)
    with pretending(dataclasses.replace(device, sms=1)):
        assert tiers_run(case, TIERS[tier]) == [tier, tier]


@pytest.mark.parametrize("tier", TIERS)
@pytest.mark.parametrize(
    "case",
    [
        Case((1, 1, 1, 1)),
        SMALL,
        Case((6, 5, 24, 1), pool=3, group=3, activation="silu", mask=True),
        Case((10, 1, 6, 64), pool=5, group=2, dtype="bfloat16"),
        Case((2, 3, 4, 40), activation="leaky_relu", residual="float32", signs=True),
    ],
    ids=["one element", "groups", "pools and groups", "pooled runs", "signs"],
)
def test_a_forced_tier_runs(case, tier):
    assert tiers_run(case, TIERS[tier]) == [tier, tier]


@pytest.mark.parametrize("direction", [0, 1], ids=["forward", "backward"])
@pytest.mark.parametrize(("tier", "next_tier"), [("block", "cluster"), ("cluster", "streaming")])
@pytest.mark.parametrize(
    "case_of",
    [
        lambda size: Case((1, size, 8, 1), group=8, activation="silu"),
        lambda size: Case((1, 1, 2, 8 * size), group=2, dtype="bfloat16", activation="relu"),
        lambda size: Case((size, 4, 4, 1), pool=size, group=4),
    ],
    ids=["rows", "runs", "pools"],
)
def test_the_largest_slab_of_a_tier_and_the_next_larger(case_of, tier, next_tier, direction):
    def is_beyond(size):
        case = case_of(size)
        itemsize = jax.numpy.dtype(case.dtype).itemsize
        op = emulator.OPS[direction]
        return emulator.planned(op, case.shape, itemsize, tier=TIERS[tier])[0].tier != tier

    beyond = bisect.bisect_left(range(1 << 20), True, lo=1, key=is_beyond)
    assert tiers_run(case_of(beyond - 1), TIERS[tier])[direction] == tier
    assert tiers_run(case_of(beyond), TIERS[tier])[direction] == next_tier


@pytest.mark.parametrize(
    ("settings", "case", "forced", "fallback"),
    [
        (Settings(architecture=80), SMALL, "cluster", "streaming"),
        (Settings(ptx=80), SMALL, "cluster", "streaming"),
        (Settings(largest_cluster=1), SMALL, "cluster", "streaming"),
        (Settings(refuses_opt_in=True, largest_cluster=1), NEEDS_OPT_IN, "block", "streaming"),
    ],
    ids=["no clusters", "built without clusters", "no room for a cluster", "no opt-in"],
)
def test_a_refused_tier_falls_back(settings, case, forced, fallback):
    assert tiers_run(case, TIERS[forced]) == [forced, forced]
    with pretending(settings):
        assert tiers_run(case, TIERS[forced]) == [fallback, fallback]


@pytest.mark.parametrize("group", [8, 4096])
def test_many_samples_of_one_position_share_a_small_workspace(group):
    samples = (1 << 19) // max(group, 64)
    case = Case((samples, 1, max(group, 64), 1), group=group, pre_bias=True, span=samples)
    assert emulator.planned("backward", case.shape, 4, gradients=3, grad_span=samples)[0].rounds > 1
    check(emulator.backend(), case)


@pytest.mark.parametrize("dims", [(1, 64, 1, 1), (1, 64, 3, 1), (1, 64, 6, 2), (1, 8, 8, 49)])
def test_narrow_and_odd_rows_still_move_whole_vectors(dims):
    emulator.launches()
    check(emulator.backend(), Case(dims, dtype="float16", mask=True))
    assert {launch.vector_bytes for launch in emulator.launches()} - {0} == {16}


@pytest.mark.parametrize("tier", TIERS)
def test_the_bits_do_not_depend_on_the_order_of_threads_and_blocks(tier):
    case = Case((3, 700, 12, 1), group=3, activation="silu", mask=True, pre_bias=True, span=3)
    results = []
    for seed in range(3):
        with pretending(Settings(seed=seed)):
            results.append(run(emulator.backend(TIERS[tier]), case, draw(case)))
    np.testing.assert_equal(results[1:], [results[0]] * 2)


@pytest.mark.parametrize("device", [1, 2])
def test_each_device_loads_the_kernels_before_a_launch_and_retries_after_a_failure(device):
    failure = pytest.raises(Exception, match=r"cannot load its CUDA kernels: CUDA error 209")
    with pretending(Settings(device=device, load_error=209)), failure:
        check(emulator.backend(), SMALL)
    with pretending(Settings(device=device)):
        check(emulator.backend(), SMALL)


@pytest.mark.parametrize("tier", TIERS)
def test_the_driver_is_asked_only_about_a_new_problem(tier):
    # Each thread keeps its own answers, and XLA runs small programs on the calling one.
    backend, arrays = emulator.backend(TIERS[tier]), draw(SMALL)
    with pretending(Settings(device=3)):
        emulator.driver_queries()
        run(backend, SMALL, arrays)
        assert emulator.driver_queries() > 0
        run(backend, SMALL, arrays)
        assert emulator.driver_queries() == 0


def test_each_kernel_that_serves_a_shape_is_admitted_by_itself():
    half = dataclasses.replace(NEEDS_OPT_IN, dims=(1, 4096, 8, 1), dtype="bfloat16")
    with pretending(Settings(device=4)):  # on which no kernel has opted in yet
        for changes in ({}, {"mask": True}, {"dtype": "float16"}):
            case = dataclasses.replace(half, **changes)
            assert tiers_run(case, TIERS["block"]) == ["block", "block"]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("residual", [False, True])
@pytest.mark.parametrize("dresidual", [False, True])
def test_silu_s_own_loop_is_taken_only_without_a_residual(dtype, residual, dresidual):
    case = Case((2, 24, 16, 1), dtype=dtype, activation="silu", residual=dtype)
    arrays = draw(case)
    if not residual:
        arrays["residual"][:] = 0
    wanted = expected(case, arrays)
    inputs = {name: array for name, array in arrays.items() if residual or name != "residual"}
    inputs |= {name: wanted[name][0].astype(np.float32) for name in ("count", "mean", "var")}
    outputs = ["dx"] + ["dresidual"] * dresidual
    results = call(emulator.backend(TIERS["block"]), case, "backward", inputs, outputs)
    assert emulator.last_tier(1) == "block"
    for name in outputs:
        assert_within(name, results[name], *wanted[name])


def test_calls_from_several_threads_at_once():
    backends = [emulator.backend(tier) for tier in TIERS.values()] * 3
    with concurrent.futures.ThreadPoolExecutor(len(backends)) as pool:
        list(pool.map(lambda backend: check(backend, NEEDS_OPT_IN), backends))


@pytest.mark.parametrize(
    ("settings", "changes", "message"),
    [
        (Settings(launch_error=2), {}, "CUDA error 2"),
        (Settings(), {"workspace_bytes": lambda *_: 0}, "workspace is too small"),
    ],
    ids=["launch fails", "no workspace"],
)
def test_a_failure_is_an_exception_and_the_next_call_works(settings, changes, message):
    case = Case((1, 1 << 18, 1, 1))
    backend = dataclasses.replace(emulator.backend(), **changes)
    with pretending(settings), pytest.raises(Exception, match=f"jaxnorm_moments: .*{message}"):
        call(backend, case, "moments", {"x": draw(case)["x"]}, ["count", "mean", "var"])
    check(emulator.backend(), SMALL)


@pytest.mark.parametrize(
    ("settings", "built", "cause"),
    [
        (Settings(architecture=86), (80, 90), ""),
        (Settings(architecture=110), (90, 90), ""),
        (Settings(architecture=80), (90, 90), "JAXNORM_CUDA_ARCHS=80"),
        (T4, (75, 90), ""),
        (T4, (80, 80), "JAXNORM_CUDA_ARCHS=75"),
        (Settings(architecture=70), (75, 75), "need sm_75"),
        (Settings(driver=12020), (90, 90, 12080), ""),
        (Settings(driver=12020), (80, 80, 12080), "update the driver to one for CUDA 12.8"),
        (Settings(driver=12020), (90, 90), "with the nvcc of CUDA 12"),
        (Settings(driver=11040), (90, 90), "supports CUDA 11.4"),
        (Settings(driver=0), (90, 90), "no NVIDIA driver"),
    ],
)
def test_the_probe_names_the_cause(settings, built, cause):
    with pretending(settings):
        answer = emulator.probe(*built)
    assert cause in answer if cause else answer == ""
