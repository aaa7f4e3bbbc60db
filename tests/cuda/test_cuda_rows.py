"""The row kernels: their tiers, forms and bytes, on the emulator's devices."""

import dataclasses
import math

import emulator
import jax
import jax.numpy as jnp
import pytest
from backends import TestBackend
from emulator import T4, Settings, pretending
from trial import Trial

pytestmark = [emulator.required, pytest.mark.jax_independent]
PLANNED = TestBackend("emulator")


def launches(trial, settings):
    """Of the forward and the backward, which are checked."""
    emulator.launches()
    with pretending(settings), PLANNED.active():
        trial.check(PLANNED)
    return emulator.launches()


@pytest.mark.parametrize(
    ("width", "settings", "tiers"),
    [
        (8, Settings(), ["block", "block"]),
        (4096, Settings(), ["block", "block"]),
        (32768, Settings(), ["cluster", "cluster"]),
        (110000, Settings(), ["cluster", "cluster"]),
        (110000, Settings(largest_cluster=1), ["streaming", "streaming"]),
        (110000, Settings(ptx=80), ["streaming", "streaming"]),
        (16384, Settings(refuses_opt_in=True), ["cluster", "cluster"]),
        (500000, Settings(), ["streaming", "streaming"]),
        (768, T4, ["block", "block"]),
        (8192, T4, ["block", "streaming"]),
    ],
)
def test_each_width_takes_the_first_tier_that_holds_it(width, settings, tiers):
    found = launches(Trial("layer", (3, width), add=True), settings)
    assert [emulator.last_tier(0), emulator.last_tier(1)] == tiers
    assert [each[:2] for each in found[:2]] == [("row_forward", 16), ("row_backward", 16)]


@pytest.mark.parametrize("settings", [Settings(misalign=True), T4], ids=["misaligned", "T4"])
@pytest.mark.parametrize(
    "trial",
    [
        Trial("layer", (300, 96), dtype="bfloat16", add=True),
        Trial(
            "rms",
            (2, 40, 72),
            out="float16",
            residual="float32",
            activation="relu",
            mask="elements",
        ),
        Trial("group", (70, 2, 64), groups=4, dtype="float16", out="float32"),
    ],
    ids=str,
)
def test_devices_and_addresses(trial, settings):
    sizes = {each.vector_bytes for each in launches(trial, settings) if "row" in each.kernel}
    assert sizes == {jnp.dtype(trial.dtype).itemsize if settings.misalign else 16}


def test_the_order_of_blocks_and_threads_changes_no_bit():
    trial = Trial("layer", (900, 200), add=True)
    operands, dy, _ = trial.problem()
    results = []
    for seed in range(2):
        with pretending(Settings(seed=seed)), PLANNED.active():
            results.append(jax.device_get(PLANNED.run(trial.both_ways, operands, dy)))
    assert all((results[0][name] == results[1][name]).all() for name in results[0])


# The benchmark's layers with a 33rd of their rows, on a 33rd of an H100.
LAYERS = {
    "ViT-B": Trial("layer", (1528, 768)),
    "Llama": Trial("rms", (992, 4096), bias=None),
    "wide Llama": Trial("rms", (248, 16384), bias=None),
    "DiT": Trial("layer", (2, 256, 1152), scale="sample", bias="sample"),
    "heads": Trial("layer", (31775, 64)),
}
# docs/kernels.md says why. It may not grow.
KNOWN_MISSES = {"DiT": 5.19}


@pytest.mark.parametrize(("name", "add"), [*((name, False) for name in LAYERS), ("ViT-B", True)])
def test_bytes_moved(name, add):
    """With `-s`, prints the counts."""
    trial = dataclasses.replace(LAYERS[name], dtype="bfloat16", add=add)
    moved = sum(each.global_bytes for each in launches(trial, Settings()))
    tensors = moved / (2 * math.prod(trial.shape))
    print(f"{name}, add={add}: {tensors:.3f}T")
    assert 5 <= round(tensors, 2) - 3 * add <= KNOWN_MISSES.get(name, 5.1)
