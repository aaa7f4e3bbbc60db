"""Whole blocks, on Flax's layers ("flax"), ours as a drop-in ("unfused") or fused ("jaxnorm").

"fuse" is Flax's layers under `jaxnorm.fuse`.
"""

import jax
from flax import linen as nn

import jaxnorm.linen


class Block(nn.Module):
    layers: str
    dtype: str = "float32"
    frozen: bool = False  # batch norm takes its running statistics

    def norm(self, kind, x, activation, residual=None, pre_bias=None, **options):
        options["dtype"] = self.dtype
        if kind == "BatchNorm":
            options["use_running_average"] = self.frozen
        if self.layers == "jaxnorm":
            extra = {} if pre_bias is None else {"pre_bias": pre_bias}
            layer = getattr(jaxnorm.linen, kind)(activation=activation, **options)
            return layer(x, residual=residual, **extra)
        layer = getattr(nn if self.layers == "flax" else jaxnorm.linen, kind)(**options)
        y = layer(x if pre_bias is None else x + pre_bias[:, None, None])
        y = y if residual is None else y + residual
        return activation(y) if activation else y

    def conv(self, x, features, size, stride=1, bias=False):
        window = (size,) * (x.ndim - 2)
        return nn.Conv(features, window, stride, use_bias=bias, dtype=self.dtype)(x)

    def batch_norm(self, x, residual=None):
        return self.norm("BatchNorm", x, nn.relu, residual)

    def bottleneck(self, x):
        channels = x.shape[-1]
        y = self.batch_norm(self.conv(x, channels // 4, 1))
        y = self.batch_norm(self.conv(y, channels // 4, 3))
        return self.batch_norm(self.conv(y, channels, 1), residual=x)


class Bottleneck(Block):
    @nn.compact
    def __call__(self, x):
        return self.bottleneck(x)


class UNetBlock(Block):
    @nn.compact
    def __call__(self, x):
        channels = x.shape[-1]
        embedding = nn.Dense(channels, dtype=self.dtype)(x[:, 0, 0])
        y = self.conv(self.norm("GroupNorm", x, nn.silu), channels, 3)
        return x + self.conv(self.norm("GroupNorm", y, nn.silu, pre_bias=embedding), channels, 3)


class FiftyLayers(Block):
    """Shaped like ResNet-50, with 52 norm layers."""

    @nn.compact
    def __call__(self, x):
        for channels, blocks in [(256, 3), (512, 4), (1024, 6), (2048, 3)]:
            x = self.batch_norm(self.conv(x, channels, 1, stride=2))
            for _ in range(blocks):
                x = self.bottleneck(x)
        return x


def training_step(network: type[Block], layers: str, x: jax.Array):
    """A function from variables and input to their gradients and the new state."""
    model = network("flax" if layers == "fuse" else layers, str(x.dtype))

    def loss(params, state, x):
        y, state = model.apply(state | {"params": params}, x, mutable=["batch_stats"])
        return (y.astype("float32") ** 2).mean(), state

    state = dict(jax.jit(model.init)(jax.random.key(0), x))
    function = jaxnorm.fuse(loss) if layers == "fuse" else loss
    return jax.grad(function, (0, 2), has_aux=True), (state.pop("params"), state, x)
