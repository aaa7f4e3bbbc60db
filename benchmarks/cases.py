"""Layers of real models."""

import dataclasses
import itertools
import math
import random

# The tables that the GPU targets speak of.
TRAINING = "forward and backward, with the activation"
ROWS = "forward and backward, layer and RMS norm"


@dataclasses.dataclass(frozen=True)
class Case:
    model: str
    norm: str  # "batch", "group" (32 of them), "instance", "layer" or "rms"
    shape: tuple[int, ...]
    activation: str | None = "relu"
    residual: bool = False
    axis: int = -1
    add: bool = False  # before a layer or RMS norm
    modulated: bool = False  # adaLN

    @property
    def on_rows(self) -> bool:
        return self.norm in ("layer", "rms")

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def label(self) -> str:
        operation = {"batch": "BN", "group": "GN", "instance": "IN", "layer": "LN", "rms": "RMS"}
        name = f"{'add + ' * self.add}{'ada' * self.modulated}{operation[self.norm]}"
        name += f" {self.activation}" * (self.model == "drawn" and not self.on_rows)
        notes = [*(["+ add"] * self.residual), *(["(NCL)"] * (self.axis == 1))]
        return " ".join([self.model, name, *notes, "x".join(map(str, self.shape))])


def _models(resnet, resnet_add, mobile, head, wide, unet, vae, volume) -> list[Case]:
    points = [(4096, 1024), (140000, 256), (100000, 32)]
    return [
        *(Case("ResNet-50", "batch", shape) for shape in resnet),
        *(Case("ResNet-50", "batch", shape, residual=True) for shape in resnet_add),
        Case("MobileNetV3", "batch", mobile, "hard_swish"),
        *(Case("detection", norm, shape) for shape in head for norm in ("batch", "group")),
        *(Case("MLP", "batch", shape) for shape in points),
        *(Case("wide 1-D", "batch", shape, axis=1) for shape in wide),
        *(Case("UNet", "group", shape, "silu") for shape in unet),
        Case("VAE", "group", vae, "silu"),
        Case("3-D U-Net", "instance", volume, "leaky_relu"),
    ]


CASES = {
    "cpu": _models(
        resnet=[(32, 56, 56, 64), (32, 7, 7, 512)],
        resnet_add=[(32, 14, 14, 1024)],
        mobile=(32, 28, 28, 120),
        head=[(2, 50, 84, 256)],
        wide=[(8, 1024, 1024)],
        unet=[(2, 64, 64, 320), (8, 16, 16, 1280)],
        vae=(1, 256, 256, 128),
        volume=(1, 64, 64, 64, 32),
    ),
    "gpu": _models(
        resnet=[(256, 112, 112, 64), (256, 7, 7, 512)],
        resnet_add=[(256, 56, 56, 256), (256, 14, 14, 1024)],
        mobile=(256, 28, 28, 120),
        head=[(2, 200, 336, 256), (2, 50, 84, 256)],
        wide=[(8, 1024, 1024), (128, 1024, 1024)],
        unet=[(8, 64, 64, 320), (16, 16, 16, 1280), (2, 128, 128, 320)],
        vae=(1, 1024, 1024, 128),
        volume=(2, 128, 128, 128, 32),
    ),
}


def _transformers(vit, llama, dit, narrow) -> list[Case]:
    both = (False, True)
    return [
        *(Case("ViT-B", "layer", vit, None, add=add) for add in both),
        *(Case("Llama", "rms", shape, None, add=add) for shape in llama for add in both),
        Case("DiT", "layer", dit, None, modulated=True),
        Case("ConvNeXt", "layer", narrow[0], None),
        Case("heads", "layer", narrow[1], None),
    ]


ROW_CASES = {
    "cpu": _transformers(
        (32, 197, 768), [(2048, 4096)], (16, 256, 1152), [(16, 56, 56, 96), (65536, 64)]
    ),
    "gpu": _transformers(
        (256, 197, 768),
        [(8, 4096, 4096), (2, 4096, 16384)],
        (64, 256, 1152),
        [(128, 56, 56, 96), (1048576, 64)],
    ),
}
DECODING = Case("decoding", "rms", (8, 4096), None)
ODD_ROW_CASES = [
    *(Case("odd", "layer", shape, None) for shape in [(500000, 7), (40000, 100), (3000, 1001)]),
    Case("wide", "layer", (24, 150000), None),
    Case("wide", "rms", (256, 16384), None, add=True),
    Case("small", "layer", (512, 384), None),
]

# Shapes of the same kinds that fill no vector, to show what the models' round numbers hide.
ODD_CASES = [
    Case("image", "batch", (16, 224, 224, 3)),
    Case("MobileNet", "batch", (32, 28, 28, 116)),
    Case("DenseNet", "batch", (16, 14, 14, 1208), residual=True),
    Case("ResNet-50", "batch", (64, 512, 7, 7), axis=1),
    Case("ResNet-50", "batch", (64, 256, 14, 14), axis=1),
    Case("UNet", "group", (4, 45, 45, 96), "silu"),
    Case("UNet", "group", (64, 4, 4, 1280), "silu"),
    Case("MLP", "group", (4096, 512)),
    Case("style", "instance", (4, 150, 150, 24)),
    Case("ShuffleNet", "batch", (32, 28, 28, 58)),
    Case("wide", "batch", (12, 40000)),
    Case("wide", "group", (12, 40000)),
    Case("deep", "group", (256, 2, 2, 512), "silu"),
    Case("deep", "instance", (256, 2, 2, 512)),
    Case("deep", "instance", (128, 3, 3, 512)),
    Case("unaligned", "batch", (9000, 1001)),
    Case("unaligned", "batch", (16, 128, 2501), axis=1),
]


def drawn(kind: str, seed: int, count: int = 10) -> list[Case]:
    """Layers that nobody chose: "channels", "rows" or "odd", of 1 to 12 million elements."""
    draw = random.Random(f"{kind} {seed}")

    def between(least, most):
        return round(least * (most / least) ** draw.random())

    def case():
        if kind == "rows" or (kind == "odd" and draw.random() < 0.3):
            width = between(5, 5000) if kind == "odd" else 64 * between(1, 128)
            shape = between(1, 64), between(16, 4096), width
            return Case(
                "drawn", draw.choice(["layer", "rms"]), shape, None, add=draw.random() < 0.5
            )
        norm = draw.choice(["batch", "group"])
        grain = 32 if norm == "group" else 1 if kind == "odd" else 8
        side, channels = between(*(2, 64) if kind == "odd" else (7, 128)), between(32, 2048)
        shape = between(2, 256), side, side + (kind == "odd"), channels // grain * grain
        activation = "relu" if draw.random() < (0.8 if norm == "batch" else 0.3) else "silu"
        return Case("drawn", norm, shape, activation, activation == "relu" and draw.random() < 0.3)

    candidates = (case() for _ in itertools.count())
    return list(itertools.islice((c for c in candidates if 1e6 <= c.size <= 12e6), count))


# A base case beyond the caches, and the axis of each that grows tenfold.
SCALING = [
    (Case("scaling", norm, (8, 10240, 128), activation), {"batch": 0, "length": 1, "channels": 2})
    for norm, activation in [("batch", "relu"), ("group", "silu")]
]
