"""Whole kernels issue no more than the memory allows. With `-s`, this prints the counts."""

import dataclasses

import budgets
import emulator
import pytest

from benchmarks.cases import CASES, ROW_CASES

pytestmark = [emulator.required, pytest.mark.jax_independent]

# A row kernel's further rounds are all alike, and take long to count.
FEWER_ROWS = [
    dataclasses.replace(case, shape=(max(case.shape[0] // 4, 1), *case.shape[1:]))
    for case in ROW_CASES["gpu"]
]
MOST_OUTSIDE_LOOPS = 0.25
# Shares of the budget, and outside the loops. docs/kernels.md says why. They may not grow.
KNOWN_MISSES = {
    ("H100", "MLP BN 100000x32"): (1, 0.36),
    ("H100", "wide 1-D BN (NCL) 8x1024x1024"): (1, 0.26),
    ("H100", "UNet GN 8x64x64x320"): (1, 0.30),  # streaming, which an H100 timed as the fastest
    ("H100", "UNet GN 2x128x128x320"): (1, 0.31),
    ("H100", "DiT adaLN 16x256x1152"): (1.07, 0.25),
    ("A100", "detection BN 2x50x84x256"): (1, 0.39),
    ("A100", "detection GN 2x50x84x256"): (1.08, 0.42),
    ("A100", "MLP BN 100000x32"): (1, 0.32),
    ("A100", "wide 1-D BN (NCL) 8x1024x1024"): (1.25, 0.54),
    ("A100", "UNet GN 2x128x128x320"): (1, 0.26),
    ("A100", "Llama RMS 1x4096x16384"): (1.68, 0.25),
    ("A100", "Llama add + RMS 1x4096x16384"): (1.29, 0.25),
    ("T4", "wide 1-D BN (NCL) 8x1024x1024"): (1, 0.38),
}


@pytest.mark.parametrize("case", [*CASES["gpu"], *FEWER_ROWS], ids=lambda case: case.label)
@pytest.mark.parametrize("card", budgets.INSTRUCTIONS_PER_BYTE)
def test_in_half_precision(card, case):
    dtype = "float16" if card == "T4" else "bfloat16"
    works = [work for op in ("forward", "backward") for work in budgets.work(case, op, card, dtype)]
    assert len(works) >= 2
    spent = max(work.per_element / work.budget for work in works)
    outside = max(work.outside_loops for work in works)
    print(f"\n{card}, {case.label}: {spent:.2f} of the budget, {outside:.2f} outside the loops")
    most_spent, most_outside = KNOWN_MISSES.get((card, case.label), (1, MOST_OUTSIDE_LOOPS))
    assert round(spent, 2) <= most_spent and round(outside, 2) <= most_outside
