"""The most that each contender may move and hold, as multiples of Flax's."""

from benchmarks.traffic.count import Traffic
from benchmarks.traffic.steps import Setting

# Bytes and temporary memory. save_memory trades the first for the second.
_ANYWHERE = {"fuse": (1.0, 1.05), "save_memory": (1.1, 1.0), "import": (1.05, 1.1)}
_ON_AN_H100 = {  # in half precision
    ("ResNet-50", "training", "fuse"): (0.8, 0.72),
    ("ResNet-50", "training", "save_memory"): (0.9, 0.6),
    ("ResNet-50", "frozen", "fuse"): (0.75, 0.6),
    ("ResNet-50", "inference", "fuse"): (0.7, 1.0),
    ("bottlenecks", "training", "fuse"): (0.82, 0.76),
    ("bottlenecks", "frozen", "fuse"): (0.76, 0.7),
    ("inverted residuals", "training", "fuse"): (0.8, 0.85),
    ("diffusion blocks", "training", "fuse"): (0.65, 1.0),
    ("diffusion blocks", "training", "save_memory"): (0.9, 0.6),
    ("U-Net", "training", "save_memory"): (0.9, 0.6),
}


def misses(setting: Setting, contender: str, ours: Traffic, flax: Traffic) -> list[str]:
    """Ratios are held to two decimals, as the targets are stated."""
    most = _ANYWHERE.get(contender, ())
    if (setting.card, setting.precision, setting.mesh) == ("H100", "half", "1"):
        most = _ON_AN_H100.get((setting.network, setting.mode, contender), most)
    ratios = {"bytes": ours.bytes / flax.bytes, "temporary memory": ours.temporary / flax.temporary}
    return [
        f"{setting}, {contender}: {name} {ratio:.2f}, target {target}"
        for (name, ratio), target in zip(ratios.items(), most, strict=False)
        if round(ratio, 2) > target
    ]
