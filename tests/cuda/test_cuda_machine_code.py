"""What nvcc made of the kernels. With `-s`, this prints the instruction counts of their loops."""

import re

import budgets
import emulator
import jax.numpy as jnp
import machine_code
import numpy as np
import pytest
from machine_code import COPY, STORE, Kernel, has, kernels, loads_in_flight

pytestmark = pytest.mark.jax_independent

# What an H100 issues while it moves a byte: 132 SMs of 128 lanes at 1.755 GHz, against 3.35 TB/s.
INSTRUCTIONS_PER_BYTE = 9
# The rest is for a block's setup and reductions, and for cycles in which no warp is ready.
LOOPS_SHARE = 3 / 4

# Each kernel's walks over x, by their accesses, and whether they evaluate the activation.
WALKS = {
    "OnChipForward": [({COPY}, False), ({STORE}, True)],
    "OnChipBackward": [({COPY}, True), ({STORE}, True)],
    "StreamMoments": [({COPY}, False)],
    "StreamApply": [({COPY, STORE}, True)],
    "StreamBackwardReduce": [({COPY}, True)],
    "StreamBackwardApply": [({COPY, STORE}, True)],
}
# How many arrays like x each moves: alone, and with a residual and signs.
ARRAYS = dict(zip(WALKS, [(2, 3), (3, 4), (1, 1), (2, 3), (2, 2), (3, 4)], strict=True))
ROWS = ("RowForward", "RowBackward")
PLAIN = [
    pytest.param(Kernel(name, dtype, "plain"), id=f"{name}-{dtype}")
    for dtype in ("bfloat16", "float16", "float32")
    for name in WALKS
]


def lanes(kernel: Kernel) -> int:
    return 16 // jnp.dtype(kernel.dtype).itemsize


def turn_lengths(kernel: Kernel, accesses: set[str], special: int) -> list[int]:
    return [
        turn.instructions
        for loop in machine_code.loops(kernels(90)[kernel], *accesses, "LDS.128")
        for turn in machine_code.turns(loop)
        if (turn.accesses, turn.special) == (accesses, special)
        # No call takes such a way: with signs, the backward evaluates no activation.
        and not (turn.loads_signs and turn.compares)
    ]


@pytest.mark.parametrize("kernel", PLAIN)
def test_with_silu_the_loops_issue_less_than_the_memory_allows(kernel):
    # SiLU takes an exponential and a reciprocal. Longer turns than the shortest serve options.
    walks = [
        (accesses, 2 * lanes(kernel) * activates) for accesses, activates in WALKS[kernel.name]
    ]
    instructions = sum(min(turn_lengths(kernel, *walk)) for walk in walks)
    budget = INSTRUCTIONS_PER_BYTE * 16 * ARRAYS[kernel.name][0]
    print(*kernel[:2], f"SiLU: {instructions / lanes(kernel):.1f} of {budget // lanes(kernel)}")
    assert instructions <= LOOPS_SHARE * budget


@pytest.mark.parametrize("kernel", PLAIN)
def test_with_add_and_relu_even_the_longest_turns_are_within_the_budget(kernel):
    walks = WALKS[kernel.name]
    instructions = sum(max(turn_lengths(kernel, accesses, 0)) for accesses, _ in walks)
    budget = INSTRUCTIONS_PER_BYTE * 16 * ARRAYS[kernel.name][1]
    print(*kernel[:2], f"ReLU: {instructions / lanes(kernel):.1f} of {budget // lanes(kernel)}")
    assert instructions <= budget


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_the_pass_that_adds_two_gradients_is_within_the_budget(dtype):
    kernel = Kernel("StreamBackwardReduce", dtype, "plain")
    instructions = max(turn_lengths(kernel, {COPY, STORE}, 0))
    budget = INSTRUCTIONS_PER_BYTE * 16 * 4  # x, dy, dy_addend and dresidual
    print(*kernel[:2], f"addend: {instructions / lanes(kernel):.1f} of {budget // lanes(kernel)}")
    assert instructions <= budget


@pytest.mark.parametrize("architecture", [75, 90])
def test_vector_kernels_load_and_store_16_bytes(architecture):
    vector = {k: code for k, code in kernels(architecture).items() if k.form in ("vector", "plain")}
    assert len(vector) == (len(WALKS) + len(ROWS)) * 2 * 3  # float64 has no vectors
    for kernel, code in vector.items():
        if kernel.name.startswith("Register"):
            assert has(code, "LDG.E.128") and has(code, STORE), kernel
            continue
        if architecture >= 80:
            assert has(code, COPY), kernel
        else:
            assert loads_in_flight(code, "LDG.E.128") >= 4, kernel
        if kernel.name in ROWS or any(STORE in accesses for accesses, _ in WALKS[kernel.name]):
            assert has(code, STORE), kernel


@pytest.mark.parametrize("architecture", [75, 90])
def test_signs_and_the_parts_of_a_merge_load_several_at_a_time(architecture):
    for kernel, code in kernels(architecture).items():
        if "Backward" in kernel.name and kernel.form == "plain" and "Row" not in kernel.name:
            assert loads_in_flight(code, "LDG.E.U8") >= 4, kernel
        elif kernel.name == "MergeMoments" or kernel[:2] == ("MergeSums", "float32"):
            assert loads_in_flight(code, "LDG.") >= 4, kernel


@pytest.mark.parametrize("architecture", [75, 90])
def test_no_kernel_uses_local_memory_or_atomics(architecture):
    for kernel, code in kernels(architecture).items():
        opcodes = {instruction.opcode.split(".")[0] for instruction in code}
        assert "EXIT" in opcodes, kernel
        assert not opcodes & {"LDL", "STL", "ATOM", "ATOMG", "ATOMS", "RED", "REDG"}, kernel


def assumed_registers(kernel: Kernel) -> int:
    if "Row" in kernel.name:  # these are their launch bounds'
        return 168 if "Backward" in kernel.name else 128
    op = next(op for op, name in budgets.NAMES.items() if name == kernel.name)
    shape, itemsize = (4, 64, 64, 1, 1, 1), jnp.dtype(kernel.dtype).itemsize
    return emulator.planned(op, shape, itemsize, tier=emulator.TIERS["block"])[0].registers


@emulator.required
@pytest.mark.parametrize("architecture", [75, 90])
def test_kernels_take_only_the_resources_that_the_planner_assumes(architecture):
    pattern = r"REG:(\d+) STACK:(\d+) SHARED:(\d+) LOCAL:(\d+)"
    usage = np.array(re.findall(pattern, machine_code.cuobjdump("-res-usage", architecture)), int)
    assert len(usage) == len(kernels(architecture))
    for kernel, (registers, *_) in zip(kernels(architecture), usage, strict=True):
        if kernel.form == "plain":
            assert registers <= assumed_registers(kernel), kernel
    _, stack, shared, local = usage.max(axis=0)
    assert stack == local == 0
    assert shared <= 1024 * (architecture >= 80)  # what the system reserves: none is static
