"""Times whole steps on the default device, with and without `fuse`."""

import argparse
import concurrent.futures
import functools
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import numpy as np

from benchmarks import device_time, published, timing
from benchmarks.traffic.networks import NETWORKS
from benchmarks.traffic.steps import CONTENDERS, MODES, Setting

# Long enough for several steps on a GPU, so that their dispatch overlaps, as it does in training.
SAMPLE_SECONDS = 0.1


class Workload(NamedTuple):
    label: str  # two cells: the model, and the mode
    step: Callable[[str], Callable]  # of a contender
    args: tuple  # arrays, or types for which to draw them


def _drawn(args: tuple) -> tuple:
    """Small random weights, so that no value overflows; positive, so that a variance is one."""
    rng = np.random.default_rng(0)

    def draw(path: tuple, each: jax.Array | jax.ShapeDtypeStruct) -> np.ndarray:
        if not isinstance(each, jax.ShapeDtypeStruct):
            return each
        values = rng.standard_normal(min(each.size, 1_000_003), np.float32)
        if each.ndim == 1:
            values = 1 + abs(values) / 4
        elif len(path) > 1:
            values /= np.prod(each.shape[:-1]) ** 0.5
        return np.resize(values.astype(each.dtype), each.shape)

    return jax.device_put(jax.tree.map_with_path(draw, args), jax.devices()[0])


def of_network(setting: Setting, batch: int | None = None) -> Workload:
    label = f"{setting.network} | {setting.mode}"
    return Workload(
        label, lambda name: setting.step(name, batch)[0], setting.step("flax", batch)[1]
    )


def of_published(name: str, dtype: str, batch: int | None = None) -> Workload:
    make, gpu_batch, cpu_batch = published.MODELS[name]
    with jax.default_device(jax.devices("cpu")[0]):  # where eager initialization is quick
        model = make(dtype)
    batch = batch or (cpu_batch if jax.default_backend() == "cpu" else gpu_batch)
    return Workload(
        f"{name} | {model.mode}",
        functools.partial(published.step_of, model),
        (model.params, model.state, jax.ShapeDtypeStruct((batch, *model.shape), np.float32)),
    )


def _workloads(options: argparse.Namespace) -> Iterator[Workload]:
    architecture = float(getattr(jax.devices()[0], "compute_capability", 9))
    card, half = ("T4", "float16") if architecture < 8 else ("H100", "bfloat16")
    for name in options.published:
        yield of_published(name, half if options.precision == "half" else "float32", options.batch)
    for network in options.network:
        for mode in options.mode:
            if (setting := Setting(network, card, options.precision, mode)).exists:
                yield of_network(setting, options.batch)


def _start_compiling(
    pool: concurrent.futures.Executor, workload: Workload, contender: str, alone: bool
) -> concurrent.futures.Future:
    """Gives the program, and the seconds to trace and compile it if nothing else ran meanwhile."""
    if alone:
        jax.clear_caches()
    step, start = workload.step(contender), time.perf_counter()
    types = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), workload.args)
    lowered = jax.jit(step).lower(*types)
    if not alone:
        return pool.submit(lambda: (lowered.compile(), np.nan))
    program, seconds = lowered.compile(), time.perf_counter() - start
    return pool.submit(lambda: (program, seconds))


def _print_rows(workload: Workload, compiled: dict[str, tuple], rounds: int, clock: str) -> None:
    args = _drawn(workload.args)
    runners = {name: timing.runner_of(program, args) for name, (program, _) in compiled.items()}
    if clock == "device":
        times = device_time.interleaved(runners, rounds)
    else:
        times = timing.interleaved(runners, rounds, SAMPLE_SECONDS)
    figures = {
        name: np.array([times[name], seconds, program.memory_analysis().temp_size_in_bytes / 1e6])
        for name, (program, seconds) in compiled.items()
    }
    for name, values in figures.items():
        shown = values if name == "flax" else values / figures["flax"]
        cells = " | ".join("" if np.isnan(value) else f"{value:.2f}" for value in shown)
        print(f"| {workload.label} | {name.replace('flax', 'stock')} | {cells} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="make steps", description=__doc__)
    parser.add_argument("--network", nargs="+", choices=NETWORKS, default=[])
    parser.add_argument("--published", nargs="+", choices=published.MODELS, default=[])
    parser.add_argument("--mode", nargs="+", choices=MODES, default=MODES, help="of the networks")
    parser.add_argument(
        "--contender", nargs="+", choices=CONTENDERS, default=["fuse", "save_memory"]
    )
    parser.add_argument("--precision", choices=("half", "float32"), default="half")
    parser.add_argument("--batch", type=int, help="by default that of the counts")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--jobs", type=int, default=1, help="programs to compile at once, untimed")
    parser.add_argument(
        "--clock", choices=("host", "device"), default="host", help="device: the GPU's busy time"
    )
    options = parser.parse_args()
    if not options.network and not options.published:
        options.network = ["ResNet-50"]
    if options.published and any(CONTENDERS[name][0] != "flax" for name in options.contender):
        parser.error("a published model keeps its layers, so only fuse and save_memory apply")

    # XLA times its candidate kernels as it compiles, so no step runs until all are compiled.
    names, alone = ["flax", *options.contender], options.jobs == 1
    with concurrent.futures.ThreadPoolExecutor(options.jobs) as pool:
        started = [
            (each, {name: _start_compiling(pool, each, name, alone) for name in names})
            for each in _workloads(options)
        ]
    print(
        f"{jax.devices()[0].device_kind}, JAX {jax.__version__}. "
        "The stock figures are in ms, s and MB; the others are multiples of them.\n"
    )
    print("| Model | Mode | Contender | Step | Trace and compile | Temporary memory |")
    print("| --- " * 6 + "|")
    for workload, futures in started:
        compiled = {name: future.result() for name, future in futures.items()}
        _print_rows(workload, compiled, options.rounds, options.clock)


if __name__ == "__main__":
    main()
