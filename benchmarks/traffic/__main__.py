"""Prints, as Markdown, what whole steps move on each card, and the targets that they miss."""

import argparse
import itertools

import jax

from benchmarks.traffic import targets
from benchmarks.traffic.cards import CARDS
from benchmarks.traffic.networks import NETWORKS
from benchmarks.traffic.steps import CONTENDERS, MESHES, MODES, Setting


def main() -> None:
    parser = argparse.ArgumentParser(prog="make traffic", description=__doc__)
    choices = {"network": NETWORKS, "card": CARDS, "precision": ("half", "float32"), "mode": MODES}
    for name, values in choices.items():
        parser.add_argument(f"--{name}", nargs="+", choices=values, default=list(values))
    parser.add_argument("--mesh", nargs="+", choices=MESHES, default=["1"])
    parser.add_argument("--contender", nargs="+", choices=CONTENDERS, default=["fuse"])
    *options, contenders = vars(parser.parse_args()).values()

    print(f"Compiled by JAX {jax.__version__}. These are counts, not times.")
    print("Each cell holds all the bytes moved, temporary memory, transposes and collectives.")
    print("Flax's first two are in MB, and the others' are multiples of Flax's.\n")
    print(f"| Network, card, precision, mode, devices | flax | {' | '.join(contenders)} |")
    print("| --- " * (2 + len(contenders)) + "|")
    missed = []
    for setting in itertools.starmap(Setting, itertools.product(*options)):
        if not setting.exists:
            continue
        try:
            flax = setting.traffic("flax")
        except jax.errors.JaxRuntimeError:
            print(f"| {setting} | XLA fails on Flax's own layers |", flush=True)
            continue
        cells = [(f"{flax.bytes / 1e6:.0f}, {flax.temporary / 1e6:.0f}", flax)]
        for contender in contenders:
            ours = setting.traffic(contender)
            ratios = f"{ours.bytes / flax.bytes:.2f}, {ours.temporary / flax.temporary:.2f}"
            cells.append((ratios, ours))
            missed += targets.misses(setting, contender, ours, flax)
        line = " | ".join(f"{sizes}, {c.transposes}, {c.collectives}" for sizes, c in cells)
        print(f"| {setting} | {line} |", flush=True)
        jax.clear_caches()
    print("\nMissed targets:\n" if missed else "\nEvery target is met.")
    for miss in missed:
        print(f"- {miss}")


main()
