"""Times contenders in turns, so that a drifting machine slows them alike."""

import random
import statistics
import time
from collections.abc import Callable, Iterator

import jax

# Makes a number of calls, and returns when they are done.
Runner = Callable[[int], object]


def runner_of(compiled: jax.stages.Compiled, args: tuple) -> Runner:
    # On a GPU calls queue up, as a model's kernels do. On a CPU they would compete.
    queue = jax.default_backend() != "cpu"

    def run(calls: int) -> None:
        for call in range(calls):
            results = compiled(*args)
            if not queue or call == calls - 1:
                jax.block_until_ready(results)
            del results

    return run


def _seconds(runner: Runner, calls: int) -> float:
    start = time.perf_counter()
    runner(calls)
    return (time.perf_counter() - start) / calls


def turns(runners: dict[str, Runner], rounds: int) -> Iterator[tuple[str, Runner]]:
    order = random.Random(0)
    for _ in range(rounds):
        # In a fixed order, each would always inherit the same neighbour's cache and heap.
        yield from order.sample(list(runners.items()), len(runners))


def interleaved(
    runners: dict[str, Runner], rounds: int, sample_seconds: float = 0.015
) -> dict[str, float]:
    """Each runner's median milliseconds per call."""
    calls = {}
    for name, runner in runners.items():
        runner(2)  # the first compiles
        calls[name] = max(1, round(sample_seconds / _seconds(runner, 1)))
    samples = {name: [] for name in runners}
    for name, runner in turns(runners, rounds):
        # Untimed, while the last contender's threads stop spinning and its data leaves cache.
        runner(max(calls[name] // 2, 1))
        samples[name].append(_seconds(runner, calls[name]))
    return {name: 1e3 * statistics.median(times) for name, times in samples.items()}
