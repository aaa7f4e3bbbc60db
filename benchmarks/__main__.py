import argparse
import importlib.metadata
import importlib.util
import json
import os
import pathlib
import re

import jax

from benchmarks import report
from benchmarks.contenders import TIERS
from benchmarks.sections import CLOCKS, SECTIONS
from jaxnorm._kernels import loader

CONTENDERS = {
    "cpu": ["jaxnorm", "unfused", "xla", "flax", "torch", "compiled", "floor"],
    "gpu": ["jaxnorm", "default", *TIERS, "unfused", "xla", "flax", "torch", "compiled", "floor"],
}
# `make` leaves PyTorch out of an environment with JAX's CUDA 12 plugin.
ABSENT = () if importlib.util.find_spec("torch") else ("torch", "compiled")


def machine(platform: str) -> dict[str, str]:
    device = jax.devices()[0].device_kind
    if platform == "cpu":
        name = re.search(r"model name\s*: (.*)", pathlib.Path("/proc/cpuinfo").read_text())
        instructions = loader.instruction_set()
        device = f"{name[1] if name else device}, {os.cpu_count()} cores, {instructions}"
        device += "" if "MALLOC_MMAP_MAX_" in os.environ else ", default allocator"
    packages = [name for name in ("jax", "flax", "torch") if name not in ABSENT]
    return {"device": device, **{name: importlib.metadata.version(name) for name in packages}}


def main() -> None:
    platform = jax.default_backend()
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS["gpu"])
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--match", default="", help="only layers whose label holds this")
    parser.add_argument("--seed", type=int, default=0, help="of the shapes that are drawn")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--jobs", type=int, default=1, help="layers to compile at once")
    parser.add_argument(
        "--clock",
        choices=CLOCKS,
        default="device" if platform == "gpu" else "host",
        help="the time that the GPU is busy, or that the host waits",
    )
    parser.add_argument("--json", type=pathlib.Path, default="build/bench.json")
    parser.set_defaults(platform=platform, contenders=CONTENDERS[platform])
    options = parser.parse_args()
    if ABSENT:
        print("PyTorch is not installed, so it is left out.")
        options.contenders = [name for name in options.contenders if name not in ABSENT]

    results = {"machine": machine(platform), "clock": options.clock, "rows": []}
    print(results["machine"])
    options.json.parent.mkdir(parents=True, exist_ok=True)
    # A run that is cut short still leaves its figures and its tables.
    try:
        for name in options.sections:
            for row in SECTIONS[name](options):
                print(name, report.line(row), flush=True)
                results["rows"].append(row)
                options.json.write_text(json.dumps(results))
    finally:
        print(report.tables(results["rows"]), f"\n\nWritten to {options.json}")


main()
