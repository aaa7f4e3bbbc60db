"""Holds a GPU's fused layers, forward and backward, against the targets set for an H100."""

from collections.abc import Callable

from benchmarks.cases import ROWS, TRAINING

LARGE = 100e6  # bytes of x
OURS = ("jaxnorm", "default")

Measure = Callable[[dict, str], float | None]


def _over(*peers: str) -> Measure:
    def speedup(row: dict, ours: str) -> float | None:
        times = [row["figures"][name] for name in peers if name in row["figures"]]
        return min(times) / row["figures"][ours] if times else None

    return speedup


def _share_of_copy(row: dict, ours: str) -> float | None:
    """Bytes that the tiers move in a second, over the floor's. Counted in units of x's size."""
    figures = row["figures"]
    if "floor" not in figures or ours not in row["tiers"]:
        return None
    compulsory = 5 + 2 * row["case"]["residual"] + 3 * row["case"]["add"]
    # Streaming reads x again forward, and x and dy again backward.
    forward, backward = (tier == "streaming" for tier in row["tiers"][ours])
    moved = compulsory + forward + 2 * backward
    # XLA gives each of the floor's results a kernel, and so reads their shared operands twice.
    copied = compulsory + row["case"]["residual"] + 2 * row["case"]["add"]
    return (moved / figures[ours]) / (copied / figures["floor"])


def _large(row: dict) -> bool:
    return row["bytes"] > LARGE


# What is measured, on which rows, and the least that each must reach.
TARGETS: list[tuple[str, Measure, Callable[[dict], bool], float]] = [
    ("UNet group norm, over Flax", _over("flax"), lambda row: row["case"]["model"] == "UNet", 1.6),
    (
        "batch norm over 100 MB, over Flax",
        _over("flax"),
        lambda row: row["case"]["norm"] == "batch" and _large(row),
        1.1,
    ),
    ("every case, over Flax", _over("flax"), lambda row: True, 1.0),
    ("every case, over PyTorch", _over("torch", "compiled"), lambda row: True, 1.0),
    ("over 100 MB, share of a copy's bandwidth", _share_of_copy, _large, 0.85),
]


def table(rows: list[dict]) -> str:
    """Each target that the rows measure, with its worst case. Empty for a CPU's rows."""
    rows = [row for row in rows if row["table"] in (TRAINING, ROWS) and "case" in row]
    lines = []
    for title, measure, applies, least in TARGETS:
        for ours in OURS:
            cases = [row for row in rows if ours in row["figures"] and applies(row)]
            values = [(value, row["label"]) for row in cases if (value := measure(row, ours))]
            if not values:
                continue
            worst, label = min(values)
            misses = sum(value < least for value, _ in values)
            verdict = f"MISSED in {misses} of {len(values)}" if misses else f"met in {len(values)}"
            lines.append(f"| {title} | {ours} | {least} | {worst:.3f}, {label} | {verdict} |")
    head = ["", "### Targets for an H100", "", "| target | by | least | worst case | verdict |"]
    return "\n".join([*head, "| --- | --- | ---: | --- | --- |", *lines]) if lines else ""
