"""Classifies photographs with a pretrained ResNet-18 whose ReLUs and residuals are fused.

The weights are timm/resnet18.a1_in1k (Wightman, Touvron and Jégou, "ResNet strikes back",
arXiv:2110.00476), from the Hugging Face hub or from a folder that holds its model.safetensors.
Needs flax, huggingface-hub, safetensors and pillow, and scikit-learn for the sample photographs.
"""

import argparse
import functools
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import linen as nn
from flax.traverse_util import unflatten_dict
from PIL import Image, ImageOps
from safetensors.numpy import load_file

from jaxnorm.linen import BatchNorm

REPOSITORY = "timm/resnet18.a1_in1k"
WEIGHTS = "model.safetensors"
PIXEL_MEAN = np.float32([0.485, 0.456, 0.406])
PIXEL_STD = np.float32([0.229, 0.224, 0.225])


def _conv(features: int, size: int, stride: int, name: str) -> nn.Conv:
    # Not "SAME", which pads a strided convolution on one side only.
    return nn.Conv(features, (size, size), stride, size // 2, use_bias=False, name=name)


def _norm(
    x: jax.Array, name: str, activation: Any = None, residual: Any = None, *, train: bool
) -> jax.Array:
    # A momentum of 0.9 is PyTorch's 0.1.
    layer = BatchNorm(
        not train, momentum=0.9, unbiased_running_var=True, activation=activation, name=name
    )
    return layer(x, residual=residual)


def _stock_norm(
    x: jax.Array, name: str, activation: Any = None, residual: Any = None, *, train: bool
) -> jax.Array:
    y = nn.BatchNorm(not train, momentum=0.9, name=name)(x)
    y = y if residual is None else y + residual
    return y if activation is None else activation(y)


class Block(nn.Module):
    features: int
    stride: int
    norm: Any

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        y = self.norm(_conv(self.features, 3, self.stride, "conv1")(x), "bn1", nn.relu)
        y = _conv(self.features, 3, 1, "conv2")(y)
        if self.stride != 1:
            x = self.norm(_conv(self.features, 1, 2, "downsample_0")(x), "downsample_1")
        return self.norm(y, "bn2", nn.relu, residual=x)


class ResNet18(nn.Module):
    """Maps `[N, H, W, 3]` pixels, from 0 to 1, to the logits of ImageNet's 1000 classes."""

    stock: bool = False  # with Flax's own BatchNorm, which takes the same variables

    @nn.compact
    def __call__(self, pixels: jax.Array, train: bool = False) -> jax.Array:
        norm = functools.partial(_stock_norm if self.stock else _norm, train=train)
        x = norm(_conv(64, 7, 2, "conv1")((pixels - PIXEL_MEAN) / PIXEL_STD), "bn1", nn.relu)
        x = nn.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))
        for stage, features in enumerate((64, 128, 256, 512), start=1):
            x = Block(features, 1 if stage == 1 else 2, norm, name=f"layer{stage}_0")(x)
            x = Block(features, 1, norm, name=f"layer{stage}_1")(x)
        return nn.Dense(1000, name="fc")(x.mean((1, 2)))


def read_weights(folder: str | Path | None = None) -> dict[str, np.ndarray]:
    """The PyTorch state dict in `folder`, or else from the hub.

    Raises:
      OSError: the folder lacks the file, or the hub cannot be reached and has not been cached.
    """
    if folder is None:
        from huggingface_hub import hf_hub_download

        return load_file(hf_hub_download(REPOSITORY, WEIGHTS))
    path = Path(folder, WEIGHTS)
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing. Get it from huggingface.co/{REPOSITORY}.")
    return load_file(path)


def to_variables(state_dict: dict[str, np.ndarray]) -> dict[str, Any]:
    """A PyTorch state dict as the variables of `ResNet18`."""
    variables = {}
    for key, value in state_dict.items():
        *owner, name = key.split(".")
        # "layer2.0.downsample.1" becomes ("layer2_0", "downsample_1").
        path = ["_".join(owner[i : i + 2]) for i in range(0, len(owner), 2)]
        if name in ("running_mean", "running_var"):
            variables["batch_stats", *path, name.removeprefix("running_")] = value
        elif name == "weight" and value.ndim > 1:  # [out, in, *window] to [*window, in, out]
            variables["params", *path, "kernel"] = value.transpose(*range(2, value.ndim), 1, 0)
        elif name != "num_batches_tracked":
            variables["params", *path, "scale" if name == "weight" else name] = value
    return unflatten_dict(variables)


def to_pixels(photograph: Image.Image, size: int = 224) -> np.ndarray:
    """The central square, as `[size, size, 3]` values from 0 to 1."""
    square = ImageOps.fit(photograph.convert("RGB"), (size, size), Image.Resampling.BICUBIC)
    return np.asarray(square, np.float32) / 255


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photographs", nargs="*", help="image files (default: scikit-learn's two)")
    parser.add_argument("--weights", metavar="FOLDER", help=f"holds {WEIGHTS} (default: the hub)")
    arguments = parser.parse_args()
    if not arguments.photographs:
        from sklearn.datasets import load_sample_images

        arguments.photographs = load_sample_images().filenames
    try:
        pixels = np.stack([to_pixels(Image.open(path)) for path in arguments.photographs])
        variables = to_variables(read_weights(arguments.weights))
    except OSError as error:
        parser.exit(1, f"{error}\n")
    probabilities = np.asarray(jax.nn.softmax(jax.jit(ResNet18().apply)(variables, pixels)))
    for path, row in zip(arguments.photographs, probabilities, strict=True):
        best = ", ".join(f"{index} ({row[index]:.0%})" for index in np.argsort(-row)[:3])
        print(f"{Path(path).name}: ImageNet classes {best}")


if __name__ == "__main__":
    main()
