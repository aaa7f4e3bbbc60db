"""What nvcc made of the kernels. With `-s`, this prints the instruction counts of docs/gpu.md."""

import re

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
# How many arrays like x each moves, with no add, and its walks over a row.
ROWS = {"RowForward": (2, 3), "RowBackward": (3, 4)}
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


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("name", ROWS)
def test_all_the_walks_over_a_row_are_within_the_budget(name, dtype):
    kernel = Kernel(name, dtype, "plain")
    code = kernels(90)[kernel]
    arrays, passes = ROWS[name]

    def longest(loop):
        return max(turn.instructions for turn in machine_code.turns(loop))

    # Any loops after these add up a block's sums, once for all its rows.
    walks = machine_code.loops(code, "LDS.128", "F")[:passes]
    assert len(walks) == passes and has(walks[-1], STORE)
    copies = (arrays - 1) * max(map(longest, machine_code.loops(code, COPY)))
    instructions = sum(map(longest, walks)) + copies
    budget = INSTRUCTIONS_PER_BYTE * 16 * arrays
    print(*kernel[:2], f"rows: {instructions / lanes(kernel):.1f} of {budget // lanes(kernel)}")
    assert instructions <= budget


@pytest.mark.parametrize("architecture", [75, 90])
def test_vector_kernels_load_and_store_16_bytes(architecture):
    vector = {k: code for k, code in kernels(architecture).items() if k.form in ("vector", "plain")}
    assert len(vector) == (len(WALKS) + len(ROWS)) * (4 + 3)  # float64 has no plain form
    for kernel, code in vector.items():
        if architecture >= 80:
            assert has(code, COPY), kernel
        else:
            assert loads_in_flight(code, "LDG.E.128") >= 4, kernel
        if kernel.name in ROWS or any(STORE in accesses for accesses, _ in WALKS[kernel.name]):
            assert has(code, STORE), kernel


@pytest.mark.parametrize("architecture", [75, 90])
def test_signs_and_the_parts_of_a_merge_load_several_at_a_time(architecture):
    for kernel, code in kernels(architecture).items():
        if "Backward" in kernel.name and kernel.form == "plain" and kernel.name not in ROWS:
            assert loads_in_flight(code, "LDG.E.U8") >= 4, kernel
        elif kernel.name == "MergeMoments" or kernel[:2] == ("MergeSums", "float32"):
            assert loads_in_flight(code, "LDG.") >= 4, kernel


@pytest.mark.parametrize("architecture", [75, 90])
def test_no_kernel_uses_local_memory_or_atomics(architecture):
    for kernel, code in kernels(architecture).items():
        opcodes = {instruction.opcode.split(".")[0] for instruction in code}
        assert "EXIT" in opcodes, kernel
        assert not opcodes & {"LDL", "STL", "ATOM", "ATOMG", "ATOMS", "RED", "REDG"}, kernel


@pytest.mark.parametrize("architecture", [75, 90])
def test_kernels_take_only_the_resources_that_the_planner_assumes(architecture):
    pattern = r"REG:(\d+) STACK:(\d+) SHARED:(\d+) LOCAL:(\d+)"
    usage = np.array(re.findall(pattern, machine_code.cuobjdump("-res-usage", architecture)), int)
    assert len(usage) == len(kernels(architecture))
    registers, stack, shared, local = usage.max(axis=0)
    assert registers <= 128
    assert stack == local == 0
    assert shared <= 1024 * (architecture >= 80)  # what the system reserves: none is static
