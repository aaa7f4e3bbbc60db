"""Networks as people write them, each with the shape of one device's input."""

import jax
import jax.numpy as jnp
from flax import linen as nn

from benchmarks.models import Block, UNetBlock
from benchmarks.traffic import transformers


class ResNet50(Block):
    @nn.compact
    def __call__(self, x):
        x = self.batch_norm(self.conv(x, 64, 7, stride=2))
        x = nn.max_pool(x, (3, 3), (2, 2), "SAME")
        for stage, blocks in enumerate([3, 4, 6, 3]):
            x = self.projecting(x, 256 << stage, stride=2 if stage else 1)
            for _ in range(blocks - 1):
                x = self.bottleneck(x)
        return nn.Dense(1000, dtype=self.dtype)(x.mean((1, 2)))

    def projecting(self, x, channels, stride):
        shortcut = self.conv(x, channels, 1, stride)
        shortcut = self.norm("BatchNorm", shortcut, None)
        y = self.batch_norm(self.conv(x, channels // 4, 1))
        y = self.batch_norm(self.conv(y, channels // 4, 3, stride))
        return self.batch_norm(self.conv(y, channels, 1), residual=shortcut)


class Bottlenecks(Block):
    """One stage of a ResNet-50."""

    @nn.compact
    def __call__(self, x):
        x = self.conv(x, 512, 1)
        for _ in range(3):
            x = self.bottleneck(x)
        return self.conv(x, 64, 1)


class ResidualBlocks(Block):
    @nn.compact
    def __call__(self, x):
        x = self.conv(x, 128, 3)
        for _ in range(3):
            y = self.batch_norm(self.conv(x, 128, 3))
            x = self.batch_norm(self.conv(y, 128, 3), residual=x)
        return self.conv(x, 128, 3)


class DiffusionBlocks(Block):
    @nn.compact
    def __call__(self, x):
        time = nn.silu(nn.Dense(256, dtype=self.dtype)(x[:, 0, 0]))
        x = self.conv(x, 256, 3, bias=True)
        for _ in range(3):
            embedding = nn.Dense(256, dtype=self.dtype)(time)
            y = self.conv(self.norm("GroupNorm", x, nn.silu), 256, 3, bias=True)
            x += self.conv(
                self.norm("GroupNorm", y, nn.silu, pre_bias=embedding), 256, 3, bias=True
            )
        return self.conv(x, 256, 3, bias=True)


class InvertedResiduals(Block):
    """As in MobileNet and EfficientNet, with an activation of each family."""

    @nn.compact
    def __call__(self, x):
        def norm(x, activation=None, residual=None):
            return self.norm("BatchNorm", x, activation, residual)

        x = self.conv(x, 64, 3)
        for activation in (nn.hard_swish, nn.relu6, nn.gelu, nn.elu):
            y = norm(self.conv(x, 256, 1), activation)
            y = nn.Conv(256, (3, 3), feature_group_count=256, use_bias=False, dtype=self.dtype)(y)
            x = norm(self.conv(norm(y, activation), 64, 1), residual=x)
        return self.conv(x, 64, 1)


class UNet(Block):
    @nn.compact
    def __call__(self, x):
        skip = UNetBlock(self.layers, self.dtype)(self.conv(x, 128, 3, bias=True))
        x = UNetBlock(self.layers, self.dtype)(self.conv(skip, 256, 3, stride=2, bias=True))
        x = jnp.concatenate([x.repeat(2, 1).repeat(2, 2), skip], -1)
        x = UNetBlock(self.layers, self.dtype)(self.conv(x, 128, 1, bias=True))
        return self.conv(self.norm("GroupNorm", x, nn.silu), 8, 3, bias=True)


class UNet3D(Block):
    """Instance norm and leaky ReLU, as in medical segmentation."""

    @nn.compact
    def __call__(self, x):
        def stage(x, channels, stride=1):
            for step in (stride, 1):
                x = nn.Conv(channels, (3, 3, 3), step, use_bias=False, dtype=self.dtype)(x)
                x = self.norm("InstanceNorm", x, nn.leaky_relu)
            return x

        skip = stage(x, 32)
        up = nn.ConvTranspose(32, (2, 2, 2), (2, 2, 2), dtype=self.dtype)(stage(skip, 64, 2))
        x = stage(jnp.concatenate([up, skip], -1), 32)
        return nn.Conv(8, (1, 1, 1), dtype=self.dtype)(x)


class ChannelsFirst(Block):
    """Residual blocks on `[N, C, H, W]`, as in a model ported from PyTorch."""

    @nn.compact
    def __call__(self, x):
        def conv(x, name):
            kernel = self.param(name, nn.initializers.he_normal(), (128, x.shape[1], 3, 3))
            return jax.lax.conv(x, kernel.astype(x.dtype), (1, 1), "SAME")

        def norm(x, residual=None):
            return self.norm("BatchNorm", x, nn.relu, residual, axis=1)

        x = conv(x, "first")
        for block in range(3):
            x = norm(conv(norm(conv(x, f"a{block}")), f"b{block}"), residual=x)
        return conv(x, "last")


class MLP(Block):
    @nn.compact
    def __call__(self, x):
        for _ in range(4):
            x = self.batch_norm(nn.Dense(1024, dtype=self.dtype)(x))
        return nn.Dense(1024, dtype=self.dtype)(x)


WITH_BATCH_NORM = (ResNet50, Bottlenecks, ResidualBlocks, InvertedResiduals, ChannelsFirst, MLP)
NETWORKS = {
    "ResNet-50": (ResNet50, (256, 224, 224, 3)),
    "bottlenecks": (Bottlenecks, (128, 28, 28, 64)),
    "residual blocks": (ResidualBlocks, (64, 32, 32, 128)),
    "1-D blocks": (ResidualBlocks, (64, 1024, 128)),
    "diffusion blocks": (DiffusionBlocks, (16, 32, 32, 256)),
    "inverted residuals": (InvertedResiduals, (64, 28, 28, 64)),
    "U-Net": (UNet, (16, 64, 64, 8)),
    "3-D U-Net": (UNet3D, (2, 64, 64, 64, 8)),
    "channels first": (ChannelsFirst, (64, 128, 32, 32)),
    "MLP": (MLP, (4096, 1024)),
    "pre-norm": (transformers.PreNorm, (16, 1024, 1024)),
    "pre-norm RMS": (transformers.RMSPreNorm, (4, 1024, 4096)),
    "post-norm": (transformers.PostNorm, (32, 512, 768)),
    "GPT": (transformers.GPT, (16, 1024, 768)),
    "DiT": (transformers.DiT, (64, 256, 1152)),
    "ConvNeXt": (transformers.ConvNeXt, (64, 56, 56, 96)),
}
