"""How the CPU kernels would share the benchmark's calls among more threads than we can time."""

import math
import pathlib
import subprocess

import pytest

from benchmarks import cases
from benchmarks.contenders import GROUPS

pytestmark = pytest.mark.jax_independent

ROOT = pathlib.Path(__file__).parents[2]
ALL = [*cases.CASES["cpu"], *cases.ODD_CASES, *cases.ROW_CASES["cpu"], *cases.ODD_ROW_CASES]
LARGE = [case for case in ALL if 4 * case.size > 4e6]


@pytest.fixture(scope="module")
def dry_run(tmp_path_factory):
    program = tmp_path_factory.mktemp("plan") / "dry_run"
    source = ROOT / "tests/cpu/dry_run.cc"
    subprocess.run(["c++", "-std=c++17", f"-I{ROOT}", source, "-o", program], check=True)

    def run(case, threads, backward):
        call = " ".join(map(str, [threads, int(backward), *described(case)]))
        return map(int, subprocess.check_output([program], input=call, text=True).split())

    return run


def described(case):
    """Whether it takes the row kernels, and its Shape."""
    axis = case.axis % len(case.shape)
    before, channels = math.prod(case.shape[:axis]), case.shape[axis]
    inner = case.size // before // channels
    if case.on_rows:
        return 1, before, 1, channels, 1, 1, channels
    if case.norm == "batch":
        return 0, 1, before, channels, inner, 1, 1
    samples, group = case.shape[0], channels // GROUPS if case.norm == "group" else 1
    return int(before == samples), samples, before // samples, channels, 1, 1, group


@pytest.mark.parametrize("threads", [2, 16, 64])
@pytest.mark.parametrize("backward", [False, True])
def test_every_thread_gets_an_even_share_and_little_is_merged(dry_run, threads, backward):
    for case in LARGE:
        covered, busiest, merged = dry_run(case, threads, backward)
        share = covered / threads
        # Two passes; a third where there are too few rows for each thread to have its own sums.
        assert covered in (2 * case.size, 3 * case.size), case.label
        # A thread takes a whole row, or a whole piece of all the rows if they are few and long.
        parts = case.size // case.shape[-1] if case.on_rows else case.size
        parts = case.shape[-1] / 8192 if case.shape[-1] >= 65536 else parts
        unavoidable = math.ceil(parts / threads) * threads / parts
        assert busiest <= max(1.125, unavoidable + 1e-9) * share, case.label
        assert merged <= share / 16, case.label
