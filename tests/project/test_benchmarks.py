"""What the GPU benchmark compiles, how it reads a trace, and how it judges the figures."""

import dataclasses
import importlib.util

import jax
import numpy as np
import pytest
from backends import targets as custom_calls
from flax import linen as nn
from jax.profiler import ProfileData

from benchmarks import agreement, cases, contenders, device_time, report

pytestmark = pytest.mark.jax_independent

SMALL = cases.Case("UNet", "group", (2, 4, 4, 64), "silu", residual=True)


def test_only_the_gpu_step_has_a_barrier_and_it_changes_no_result():
    results = {}
    for platform in ("cpu", "gpu"):
        work = contenders.Work(SMALL, "float32", "train", platform)
        step, args = contenders.layer_step(work, work.arrays(), nn, fused=False)
        assert ("optimization_barrier" in jax.jit(step).lower(*args).as_text()) == (
            platform == "gpu"
        )
        results[platform] = jax.tree.leaves(jax.jit(step)(*args))
    for apart, together in zip(results["gpu"], results["cpu"], strict=True):
        np.testing.assert_allclose(apart, together, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("name", "kernels"), [("jaxnorm", True), ("xla", False), ("flax", False)])
def test_a_contender_runs_what_it_is_named_for(name, kernels):
    work = contenders.Work(SMALL, "float32", "train", "gpu")
    runner = contenders.runner(name, work, work.arrays())
    assert bool(custom_calls(runner.compiled.as_text())) == kernels


@pytest.mark.parametrize("case", [SMALL, cases.Case("Llama", "rms", (4, 64), None, add=True)])
def test_contenders_must_agree_before_they_are_timed(case):
    work = contenders.Work(case, "float32", "train")
    names = ["jaxnorm", "flax", *(["torch"] if importlib.util.find_spec("torch") else [])]
    runners = {name: contenders.runner(name, work, work.arrays()) for name in names}
    agreement.check(runners, work.dtype, case.label)
    runners["flax"] = contenders.runner("flax", work, work.arrays()[::-1])
    with pytest.raises(RuntimeError, match="flax differs from jaxnorm"):
        agreement.check(runners, work.dtype, case.label)


def trace(planes: dict[str, dict[str, list[tuple[str, int, int]]]]) -> ProfileData:
    """From each plane's lines of events: a name, and from and to in milliseconds."""
    text = ""
    for plane, lines in planes.items():
        names = sorted({name for events in lines.values() for name, _, _ in events})
        text += f'planes {{ name: "{plane}" '
        for key, name in enumerate(names, 1):
            text += f'event_metadata {{ key: {key} value {{ id: {key} name: "{name}" }} }} '
        for line, events in lines.items():
            text += f'lines {{ name: "{line}" '
            for name, start, end in events:
                text += f"events {{ metadata_id: {names.index(name) + 1} "
                text += f"offset_ps: {start * 10**9} duration_ps: {(end - start) * 10**9} }} "
            text += "} "
        text += "} "
    return ProfileData.from_text_proto(text)


def test_device_time_is_the_median_of_the_time_that_any_stream_is_busy():
    marks = [(device_time.MARK + name, 100 * i, 100 * i + 99) for i, name in enumerate("abaa")]
    gpu = {
        # The samples of "a" take 30 (with a gap, and an overlap of streams), 90 and 10.
        "Stream #7(Compute)": [("k", 10, 20), ("k", 50, 65), ("k", 201, 291), ("k", 310, 320)],
        "Stream #9(MemcpyD2D)": [("copy", 52, 54), ("copy", 60, 70), ("copy", 110, 115)],
        "XLA Modules": [("step", 1, 399)],
    }
    planes = {"/host:CPU": {"python": [*marks, ("dispatch", 1, 90)]}, "/device:GPU:0": gpu}
    expected = {"a": 30 / device_time.CALLS, "b": 5 / device_time.CALLS}
    assert device_time.milliseconds(trace(planes)) == pytest.approx(expected)


def test_a_real_trace_marks_each_sample_and_idleness_is_refused():
    recorded = device_time.record(dict.fromkeys("ab", lambda calls: None), rounds=3)
    assert sorted(name for name, _ in device_time.samples(recorded)) == list("aaabbb")
    with pytest.raises(RuntimeError, match="saw no GPU work"):
        device_time.milliseconds(recorded)


def row(case: cases.Case, tiers: list[str], **figures: float) -> dict:
    return {
        **{"table": cases.TRAINING, "label": case.model, "unit": "ms", "figures": figures},
        **{"bytes": 2 * case.size, "case": dataclasses.asdict(case), "tiers": {"jaxnorm": tiers}},
    }


def test_targets_are_met_or_missed_by_their_worst_case():
    unet = cases.Case("UNet", "group", (8, 64, 64, 320), "silu")
    large = cases.Case("large", "batch", (256, 112, 112, 64))
    added = cases.Case("added", "batch", (256, 56, 56, 256), residual=True)
    rows = [
        row(unet, ["cluster"] * 2, jaxnorm=1, default=2, flax=1.6, torch=3, floor=0.1),
        row(large, ["streaming"] * 2, jaxnorm=8, default=8, flax=8.4, torch=9, floor=4.5),
        row(added, ["block", "streaming"], jaxnorm=9, default=9, flax=18, torch=9, floor=6.4),
    ]
    assert report.tables(rows).splitlines()[-9:] == [
        "| UNet group norm, over Flax | jaxnorm | 1.6 | 1.600, UNet | met in 1 |",
        "| UNet group norm, over Flax | default | 1.6 | 0.800, UNet | MISSED in 1 of 1 |",
        "| batch norm over 100 MB, over Flax | jaxnorm | 1.1 | 1.050, large | MISSED in 1 of 2 |",
        "| batch norm over 100 MB, over Flax | default | 1.1 | 1.050, large | MISSED in 1 of 2 |",
        "| every case, over Flax | jaxnorm | 1.0 | 1.050, large | met in 3 |",
        "| every case, over Flax | default | 1.0 | 0.800, UNet | MISSED in 1 of 3 |",
        "| every case, over PyTorch | jaxnorm | 1.0 | 1.000, added | met in 3 |",
        "| every case, over PyTorch | default | 1.0 | 1.000, added | met in 3 |",
        "| over 100 MB, share of a copy's bandwidth | jaxnorm | 0.85 | 0.800, added "
        "| MISSED in 1 of 2 |",
    ]


def test_a_cpu_is_not_held_to_the_targets():
    on_cpu = {"table": cases.TRAINING, "label": "UNet", "unit": "ms", "bytes": 10**9}
    text = report.tables([on_cpu | {"figures": {"jaxnorm": 1, "flax": 2}}])
    assert text.endswith("| UNet | 1 | 2 | 2.00 |")
