"""Plans for real devices and real sizes. Only the last test runs kernels, on a few blocks."""

import dataclasses
import itertools
import json
import math
import mmap
import pathlib

import emulator
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from emulator import CARDS, OPS, TIERS, Settings, pretending
from kernel_cases import STATISTICS, Case, call, draw, expected
from oracle import assert_within

pytestmark = [emulator.required, pytest.mark.jax_independent]

KB = 1024

# samples, outer, channels, inner, pool, group
MODELS = {
    "ResNet stem": (1, 256 * 112 * 112, 64, 1, 1, 1),
    "ResNet, last stage": (1, 256 * 7 * 7, 512, 1, 1, 1),
    "ResNet, channels first": (1, 256, 1024, 14 * 14, 1, 1),
    "conditional batch norm": (256, 14 * 14, 256, 1, 256, 1),
    "detection head": (2, 200 * 336, 256, 1, 1, 8),
    "MLP": (1, 4096, 1024, 1, 1, 1),
    "wide 1-D": (1, 128, 1024, 1024, 1, 1),
    "UNet": (8, 64 * 64, 320, 1, 1, 10),
    "UNet, deep": (16, 16 * 16, 1280, 1, 1, 40),
    "UNet, channels first": (8, 1, 320, 64 * 64, 1, 10),
    "VAE": (1, 1024 * 1024, 128, 1, 1, 4),
    "3-D U-Net": (2, 128**3, 32, 1, 1, 1),
    "one channel": (1, 10**7 + 1, 1, 1, 1, 1),
    "group norm of rows": (100_000, 1, 256, 1, 1, 8),
    "one group of rows": (4096, 1, 8192, 1, 1, 8192),
    "long batch": (10**7, 1, 1, 1, 1, 1),
    "2^33 positions": (1, 2**33 + 1, 1, 1, 1, 1),
    "a run of 2^33": (1, 1, 3, 2**33 + 1, 1, 3),
    "2^32 samples": (2**32, 1, 4, 1, 1, 2),
    "2^32 channels": (1, 2, 2**32, 1, 1, 1),
}


def random_shapes(count: int):
    random = np.random.default_rng(0)

    def size(most):
        value = int(most ** random.random()) if random.random() < 0.7 else 1
        return value if random.random() < 0.5 else 1 << value.bit_length() - 1

    while count:
        pool, group = size(300) if random.random() < 0.2 else 1, size(3000)
        shape = (pool * size(10**5), size(10**6), group * size(2000), size(10**5), pool, group)
        if math.prod(shape[:4]) < 2**35:
            count -= 1
            yield shape


SHAPES = [*MODELS.values(), *random_shapes(150)]


def problems(shape):
    """Each operation with common options, and with those that need the most memory."""
    samples, _, channels, inner, pool, _ = shape
    for op in OPS:
        for itemsize in (2, 4, 8):
            yield op, itemsize, {"grad_span": samples if pool == 1 else 1}
        has_bytes = (channels if inner == 1 else inner) % 8 == 0
        heavy = {"dy_itemsize": 4, "residual_itemsize": 4, "gradients": 3}
        yield op, 2, heavy
        if has_bytes and op != "moments":  # in a backward, the signs replace the residual
            yield op, 2, heavy | {"signs": True, "residual_itemsize": 4 * ("backward" not in op)}
        yield op, 2, heavy | {"aligned": False}


@pytest.mark.parametrize("name", CARDS)
def test_every_plan_is_within_the_limits_and_fills_the_device(name):
    device = CARDS[name]
    with pretending(device):
        for shape in SHAPES:
            for op, itemsize, options in problems(shape):
                passes = emulator.planned(op, shape, itemsize, **options)
                what = shape, op, itemsize, options, passes
                assert passes, what
                workspace = emulator.workspace_bytes(OPS.index(op), itemsize, *shape)
                for launch in passes:
                    most_threads = 256 if launch.tier == "streaming" else 512
                    assert launch.threads in range(32, most_threads + 1, 32), what
                    assert launch.shared_bytes <= device.shared_per_block, what
                    assert launch.cluster <= (8 if device.architecture >= 90 else 1), what
                    assert launch.blocks % launch.cluster == 0, what
                    assert launch.blocks < 2**31, what
                    assert launch.workspace_bytes <= workspace, what
                    if math.prod(shape[:4]) * itemsize > 16e6:
                        assert launch.blocks >= device.sms, what


@pytest.mark.parametrize("itemsize", [2, 4, 8])
def test_the_workspace_is_a_small_fraction_of_a_large_input(itemsize):
    for shape in SHAPES:
        input_bytes = math.prod(shape[:4]) * itemsize
        for op in range(len(OPS)):
            workspace = emulator.workspace_bytes(op, itemsize, *shape)
            share = 31 if shape in MODELS.values() else 8
            assert workspace <= max(input_bytes / share, 257 * KB), (shape, op)


@pytest.mark.parametrize(
    ("model", "tier"),
    [("UNet, deep", "block"), ("wide 1-D", "cluster"), ("MLP", "cluster"), ("VAE", "streaming")],
)
@pytest.mark.parametrize("op", ["forward", "backward"])
def test_an_h100_reads_once_what_it_can_hold(op, model, tier):
    with pretending(CARDS["H100"]):
        chosen = emulator.planned(op, MODELS[model], itemsize=2)[0]
    assert (chosen.tier, chosen.vector_bytes) == (tier, 16)


@pytest.mark.parametrize(("op", "model"), [("backward", "ResNet, last stage"), ("forward", "UNet")])
def test_an_h100_streams_what_clusters_would_need_128_sms_for(op, model):
    with pretending(CARDS["H100"]):
        assert emulator.planned(op, MODELS[model], itemsize=2)[0].tier == "streaming"


RESNET_50 = [(112, 64), (56, 64), (56, 128), (56, 256), (28, 128), (28, 256), (28, 512)]
RESNET_50 += [(14, 256), (14, 512), (14, 1024), (7, 512), (7, 2048)]


@pytest.mark.parametrize("name", ["T4", "A100", "H100"])
def test_no_layer_of_resnet_50_ends_on_a_wave_that_is_under_half_full(name):
    choices = RESNET_50, (64, 256), (2, 4), ("forward", "backward")
    with pretending(card := CARDS[name]):
        for (side, channels), batch, itemsize, op in itertools.product(*choices):
            passes = emulator.planned(op, (1, batch * side**2, channels, 1, 1, 1), itemsize)
            for launch in (each for each in passes if each.tier == passes[0].tier):
                last = (launch.blocks - 1) % launch.wave + 1
                is_alone = last == launch.blocks
                assert 2 * last >= (card.sms if is_alone else launch.wave), launch


@pytest.mark.parametrize("name", CARDS)
def test_on_chip_blocks_that_take_turns_overlap(name):
    with pretending(card := CARDS[name]):
        plans = [
            emulator.planned(op, shape, itemsize)
            for shape, itemsize, op in itertools.product(SHAPES, (2, 4), ("forward", "backward"))
        ]
    # Where statistics are tiny, nothing can stream.
    on_chip = [plan[0] for plan in plans if plan[0].tier != plan[-1].tier == "streaming"]
    assert len(on_chip) > 20
    for launch in on_chip:
        assert launch.blocks <= launch.wave or launch.wave > card.sms, launch


@pytest.mark.parametrize("name", CARDS)
def test_the_workspaces_that_exported_programs_hold_still_serve(name):
    """Each row has a shape, and the bytes that commit 480b85b asks for it in half precision."""
    rows = json.loads(pathlib.Path(__file__).with_name("exported_workspaces.json").read_text())
    with pretending(CARDS[name]):
        for shape, sizes in rows:
            for op, itemsize, options in problems(shape):
                # The launcher may skip some bytes to align it.
                size = max(sizes[OPS.index(op)] - 15, 0)
                if itemsize == 2:
                    assert emulator.planned(op, shape, 2, workspace=size, **options), (shape, op)


@pytest.mark.parametrize(
    "shape", [(1, 0, 4, 1, 1, 1), (1, 4, 4, 1, 1, 3), (2**40, 2**40, 1, 1, 1, 1)]
)
def test_an_impossible_shape_is_refused(shape):
    with pytest.raises(ValueError, match="refuse"):
        emulator.workspace_bytes(0, 4, *shape)


def untouched(dims, dtype, last_sample):
    """Zeros that take no memory, but for the last sample."""
    pages = mmap.mmap(-1, math.prod(dims) * jnp.dtype(dtype).itemsize, flags=mmap.MAP_PRIVATE)
    array = np.frombuffer(pages, dtype).reshape(dims)
    array[-1:] = last_sample
    return jax.device_put(array, jax.devices("cpu")[0], may_alias=True)


@pytest.mark.parametrize("tier", TIERS)
@pytest.mark.parametrize("sample", [(1, 2048, 8, 1), (1, 4, 2, 2048)], ids=["rows", "runs"])
def test_the_last_sample_of_over_two_billion_elements(sample, tier):
    last = Case(sample, group=2, dtype="float16", activation="relu")
    arrays = draw(last) | {"scale": np.ones((1, sample[2])), "bias": np.zeros((1, sample[2]))}
    wanted = expected(last, arrays)
    dims = (2**31 // math.prod(sample) + 16, *sample[1:])
    case = dataclasses.replace(last, dims=dims)
    x, dy = (untouched(dims, np.float16, arrays[name]) for name in ("x", "dy"))

    backend = emulator.backend(TIERS[tier])
    with pretending(Settings(edge_blocks=16)):
        results = call(backend, case, "forward", {"x": x}, ["y", "signs", *STATISTICS])
        saved = {name: results[name] for name in ("signs", *STATISTICS)}
        results |= call(backend, case, "backward", saved | {"x": x, "dy": dy}, ["dx", "dscale"])
    assert [emulator.last_tier(0), emulator.last_tier(1)] == [tier, tier]
    for name in ("y", "dx", "dscale", "count", "mean", "var"):
        assert_within(name, results[name][-1:], *wanted[name])
