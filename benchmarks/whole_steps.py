"""Times the steps that `make traffic` counts, on the default device, beside stock Flax's."""

import argparse
import statistics
import time

import jax
import numpy as np

from benchmarks.traffic.networks import NETWORKS
from benchmarks.traffic.steps import CONTENDERS, MODES, Setting


def arguments(types: tuple) -> tuple:
    """Small random weights, so that no value overflows; positive, so that a variance is one."""
    rng = np.random.default_rng(0)

    def draw(path: tuple, each: jax.ShapeDtypeStruct) -> np.ndarray:
        values = rng.standard_normal(each.shape, np.float32)
        if each.ndim == 1:
            return (1 + abs(values) / 4).astype(each.dtype)
        return (values / np.prod(each.shape[:-1]) ** (0.5 if len(path) > 1 else 0)).astype(
            each.dtype
        )

    return jax.device_put(jax.tree.map_with_path(draw, types))


def measure(setting: Setting, contenders: list[str], batch: int | None, rounds: int) -> dict:
    """For each contender: seconds for a step, seconds to trace and compile, and temporary bytes."""
    args, programs, results = arguments(setting.step("flax", batch)[1]), {}, {}
    for name in contenders:
        step, start = setting.step(name, batch)[0], time.perf_counter()
        programs[name] = jax.jit(step).lower(*args).compile()
        seconds = time.perf_counter() - start
        results[name] = seconds, programs[name].memory_analysis().temp_size_in_bytes
    times = {name: [] for name in contenders}
    for _ in range(1 + rounds):  # in turns; the first warms up
        for name, program in programs.items():
            start = time.perf_counter()
            jax.block_until_ready(program(*args))
            times[name].append(time.perf_counter() - start)
    return {name: (statistics.median(times[name][1:]), *results[name]) for name in contenders}


def main() -> None:
    parser = argparse.ArgumentParser(prog="make steps", description=__doc__)
    parser.add_argument("--network", nargs="+", choices=NETWORKS, default=["ResNet-50"])
    parser.add_argument("--mode", nargs="+", choices=MODES, default=MODES)
    parser.add_argument(
        "--contender", nargs="+", choices=CONTENDERS, default=["fuse", "save_memory"]
    )
    parser.add_argument("--precision", choices=("half", "float32"), default="half")
    parser.add_argument("--batch", type=int, help="by default that of `make traffic`")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()

    device = jax.devices()[0]
    card = "T4" if float(getattr(device, "compute_capability", 9)) < 8 else "H100"  # the half type
    print(
        f"{device.device_kind}, JAX {jax.__version__}. "
        "Flax's are in ms, s and MB; the others are multiples.\n"
    )
    print("| Network | Mode | Contender | Step | Trace and compile | Temporary memory |")
    print("| --- " * 6 + "|")
    for network in options.network:
        for setting in (Setting(network, card, options.precision, mode) for mode in options.mode):
            if not setting.exists:
                continue
            results = measure(setting, ["flax", *options.contender], options.batch, options.rounds)
            for name, values in results.items():
                cells = np.divide(values, (1e-3, 1, 1e6) if name == "flax" else results["flax"])
                line = " | ".join(f"{cell:.2f}" for cell in cells)
                print(f"| {network} | {setting.mode} | {name} | {line} |", flush=True)


if __name__ == "__main__":
    main()
