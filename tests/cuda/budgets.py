"""The instructions of whole kernels, for the benchmark's layers under their real plans."""

import functools
import math
import re
import typing

import emulator
import machine_code
import ptx

from benchmarks.cases import Case

# What a card issues while it moves a byte: its SMs' lanes and clock, over its bandwidth.
INSTRUCTIONS_PER_BYTE = {
    "H100": 132 * 128 * 1.755 / 3352,
    "A100": 108 * 128 * 1.41 / 2039,
    "T4": 40 * 128 * 1.59 / 320,
}
NAMES = {
    "forward": "OnChipForward",
    "backward": "OnChipBackward",
    "moments": "StreamMoments",
    "apply": "StreamApply",
    "backward_reduce": "StreamBackwardReduce",
    "backward_apply": "StreamBackwardApply",
    "row_forward": "RowForward",
    "row_backward": "RowBackward",
}


class Work(typing.NamedTuple):
    launch: emulator.Described
    per_element: float
    budget: float
    outside_loops: float  # as a share


@functools.cache
def bodies() -> dict[machine_code.Kernel, str]:
    entries = re.split(r"\.entry ", machine_code.cuobjdump("-ptx", 90))[1:]
    return {machine_code.kernel_of(each): each[: each.index("\n\n}\n")] for each in entries}


def kernel_shape(case: Case) -> tuple[int, ...]:
    """Shape in xla_ffi/call.h."""
    axis = case.axis % len(case.shape)
    before, channels = math.prod(case.shape[:axis]), case.shape[axis]
    if case.on_rows:
        return before, 1, channels, 1, 1, channels
    samples = 1 if case.norm == "batch" else case.shape[0]
    group = channels // 32 if case.norm == "group" else 1
    return samples, before // samples, channels, math.prod(case.shape[axis + 1 :]), 1, group


def _arrays_moved(kernel: str, case: Case) -> int:
    arrays = 1 + (kernel != "moments") + kernel.endswith(("backward", "backward_apply"))
    has_residual = case.residual and kernel not in ("moments", "backward_reduce")
    return arrays + has_residual + case.add * (2 if kernel.endswith("forward") else 1)


def work(case: Case, op: str, card: str, dtype: str) -> list[Work]:
    """Of each launch but the merges, from its first block."""
    shape, results = kernel_shape(case), []
    span = shape[0] // case.shape[0] if case.modulated else shape[0]
    rows = {"layer": 1, "rms": 2}.get(case.norm, 0)
    with emulator.pretending(emulator.CARDS[card]):
        launches = emulator.described(
            op, shape, dtype, case.activation, rows, case.residual, case.add, span
        )
    for launch in (each for each in launches if each.kernel in NAMES):
        name = "Register" * (case.on_rows and launch.form == "plain") + NAMES[launch.kernel]
        body = bodies()[machine_code.Kernel(name, dtype, launch.form)]
        first = launch.blocks - 1 if launch.kernel.endswith("apply") else 0  # these run backwards
        block = ptx.Block(bytes.fromhex(launch.argument[2:]), launch.threads, launch.blocks, first)
        count = ptx.count(body, block, loops_have_barriers=case.on_rows)
        size = (4 if dtype == "float32" else 2) * _arrays_moved(launch.kernel, case)
        per_element = count.total * launch.blocks / case.size
        outside = 1 - count.in_loops / count.total
        results.append(Work(launch, per_element, size * INSTRUCTIONS_PER_BYTE[card], outside))
    return results
