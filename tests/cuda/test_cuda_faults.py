"""The emulator can fail: a fault planted at each barrier, shuffle and copy of the kernels shows."""

import functools
import itertools
import re

import emulator
import jax
import pytest
from backends import TestBackend
from emulator import TIERS, Settings, pretending
from kernel_cases import Case, check
from trial import Trial

pytestmark = [emulator.required, pytest.mark.jax_independent]

SOURCES = emulator.ROOT / "xla_ffi/cuda"
# Between them, these reach every line below.
TRIALS = [
    (Case((2, 1100, 8, 1), group=8, activation="silu"), TIERS["cluster"]),
    (Case((2, 1100, 8, 1), group=8, activation="silu"), TIERS["streaming"]),
    (Case((1024, 1, 512, 1), group=8, span=1024), TIERS["block"]),
    (Case((128, 1, 4096, 1), group=4096, span=128), TIERS["streaming"]),
    (
        Case((1, 64, 8, 1), activation="relu", residual="float32", signs=True, dy_addend=True),
        TIERS["block"],
    ),
]
ROW_TRIALS = [
    Trial("layer", (400, 64), add=True),
    Trial("layer", (9, 4096)),
    Trial("layer", (2, 32768)),
    Trial("layer", (2, 110000)),
]


def lines_with(text: str, files: str = "**/*.cu*") -> list:
    found = [
        pytest.param(name, number, id=f"{name}:{number}")
        for path in sorted(SOURCES.glob(files))
        for name in [str(path.relative_to(SOURCES))]
        for number, line in enumerate(path.read_text().splitlines(), 1)
        if text in line
    ]
    assert found, f"no kernel calls {text}"
    return found


def check_rows(trial: Trial) -> None:
    with (backend := TestBackend("emulator")).active():
        trial.check(backend)


def first_failure(file: str, line: int) -> str:
    on_rows = [functools.partial(check_rows, trial) for trial in ROW_TRIALS]
    others = [functools.partial(check, emulator.backend(tier), case) for case, tier in TRIALS]
    checks = on_rows if file.startswith("row") else others if file else on_rows + others
    for seed, run in itertools.product(range(2), checks):
        with pretending(Settings(seed=seed, planted_file=file, planted_line=line)):
            try:
                run()
            except (AssertionError, jax.errors.JaxRuntimeError, ValueError) as error:
                return str(error)
    return ""


def test_the_trials_pass_with_no_fault():
    assert first_failure("", 0) == ""


@pytest.mark.parametrize(("file", "line"), lines_with("__syncthreads()"))
def test_a_missing_barrier(file, line):
    assert "times the bound" in first_failure(file, line)


@pytest.mark.parametrize(("file", "line"), lines_with("__shfl_xor_sync("))
def test_a_wrong_shuffle_mask(file, line):
    assert f"mask leaves out a lane that takes part at {file}:{line}" in first_failure(file, line)


@pytest.mark.parametrize(("file", "line"), lines_with("__pipeline_memcpy_async("))
def test_a_read_of_shared_memory_that_was_never_written(file, line):
    assert "is nan" in first_failure(file, line)


def test_a_copy_that_is_not_waited_for():
    in_a_walk, _ = lines_with("__pipeline_wait_prior(", "walker.cuh")
    assert "copies in flight" in first_failure(*in_a_walk.values)


def test_gradients_that_are_added_before_they_arrive():
    _, before_adding = lines_with("__pipeline_wait_prior(", "walker.cuh")
    assert "times the bound" in first_failure(*before_adding.values)


def test_a_read_of_another_block_before_it_has_written():
    before_reads, _ = lines_with("cluster.sync()", "reduce.cuh")
    assert "is nan" in first_failure(*before_reads.values)


def test_a_block_that_leaves_its_cluster_early():
    _, after_reads = lines_with("cluster.sync()", "reduce.cuh")
    assert "a block that has exited" in first_failure(*after_reads.values)


@pytest.mark.parametrize(("file", "line"), lines_with("__pipeline_wait_prior(", "rows/*"))
def test_a_row_that_is_not_waited_for(file, line):
    assert re.search("copies in flight|times the bound", first_failure(file, line))


@pytest.mark.parametrize(("file", "line"), lines_with(".sync()", "rows/*"))
def test_a_missing_barrier_among_the_blocks_of_a_row(file, line):
    assert re.search("a block that has exited|times the bound", first_failure(file, line))
