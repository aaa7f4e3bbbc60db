"""Models that others wrote, unedited. `make published` counts their bytes."""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from benchmarks import frameworks
from benchmarks.frameworks import Model
from benchmarks.traffic.cards import CARDS
from benchmarks.traffic.count import Traffic, count
from benchmarks.traffic.steps import CONTENDERS


def resnet(dtype: str = "float32", mode: str = "training") -> Model:
    """`FlaxResNetModel` of transformers, with the weights of microsoft/resnet-50."""
    from transformers import FlaxResNetModel

    model = FlaxResNetModel.from_pretrained("microsoft/resnet-50", dtype=jnp.dtype(dtype))

    def forward(params, state, x):
        output = model(x, params={"params": params, **state}, train=mode == "training")
        output, state = output if mode == "training" else (output, {})
        return output.pooler_output, state

    state = {"batch_stats": model.params["batch_stats"]}
    return Model(forward, model.params["params"], state, (3, 224, 224), mode)


def unet(dtype: str = "float32", widths: tuple[int, ...] = (128, 256, 512)) -> Model:
    """`FlaxUNet2DConditionModel` of diffusers, with random weights."""
    from diffusers import FlaxUNet2DConditionModel

    levels = len(widths) - 1
    model = FlaxUNet2DConditionModel(
        block_out_channels=widths,
        down_block_types=("DownBlock2D", *["CrossAttnDownBlock2D"] * levels),
        up_block_types=(*["CrossAttnUpBlock2D"] * levels, "UpBlock2D"),
        layers_per_block=1,
        cross_attention_dim=64,
        dtype=jnp.dtype(dtype),
    )
    random = np.random.default_rng(0)
    text = random.standard_normal((1, 16, 64), np.float32)

    def forward(params, state, x):
        times, context = jnp.arange(len(x)) * 100, jnp.repeat(text, len(x), 0)
        return model.apply({"params": params}, x, times, context).sample, state

    def drawn(path, leaf):
        spread = np.prod(leaf.shape[:-1]) ** -0.5 if leaf.ndim > 1 else 0.1
        return random.normal(path[-1].key == "scale", spread, leaf.shape).astype(np.float32)

    types = jax.eval_shape(model.init_weights, jax.random.key(0))
    return Model(forward, jax.tree.map_with_path(drawn, types), {}, (4, 32, 32))


def _language_model(name: str, kind: str, dtype: str, **config: Any) -> Model:
    import transformers

    model = getattr(transformers, kind).from_pretrained(name, dtype=jnp.dtype(dtype), **config)

    def forward(params, state, x):
        tokens = (1000 * abs(x)).astype(jnp.int32)
        return model(tokens, params=params).logits, state

    return Model(forward, jax.tree.map(np.float32, model.params), {}, (256,))


def gpt2(dtype: str = "float32", **config: Any) -> Model:
    """`FlaxGPT2LMHeadModel` of transformers, with the weights of openai-community/gpt2."""
    return _language_model("openai-community/gpt2", "FlaxGPT2LMHeadModel", dtype, **config)


def llama(dtype: str = "float32", **config: Any) -> Model:
    """`FlaxLlamaForCausalLM` of transformers, with the weights of SmolLM2-135M-Instruct."""
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    return _language_model(name, "FlaxLlamaForCausalLM", dtype, **config)


def training_step(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Gives the parameters' gradients, y and the next state."""

    def step(params, state, x):
        y, pull_back, state = jax.vjp(lambda p: forward(p, state, x), params, has_aux=True)
        return pull_back(jnp.cos(jnp.arange(y.size)).reshape(y.shape).astype(y.dtype))[0], y, state

    return jax.jit(step)


def step_of(model: Model, contender: str) -> Callable[..., Any]:
    forward = CONTENDERS[contender][2](model.forward)
    return jax.jit(forward) if model.mode == "inference" else training_step(forward)


def _traffic(model: Model, contender: str, batch: int) -> Traffic:
    card = CARDS["H100"]
    sharding = NamedSharding(Mesh(card.devices(1), ("d",)), jax.P())
    x = jax.ShapeDtypeStruct((batch, *model.shape), np.float32)
    types = jax.tree.map(
        lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding),
        (model.params, model.state, x),
    )
    lowered = step_of(model, contender).lower(*types)
    return count(lowered.compile({"xla_backend_optimization_level": 0}), card)


# Each with its batch size on a GPU and on the CPU.
MODELS = {
    "resnet": (resnet, 256, 8),
    "resnet-frozen": (functools.partial(resnet, mode="frozen"), 256, 8),
    "resnet-inference": (functools.partial(resnet, mode="inference"), 256, 8),
    "keras": (frameworks.keras_application, 256, 8),
    "haiku": (frameworks.haiku_net, 256, 8),
    "equinox": (frameworks.equinox_resnet, 256, 8),
    "equinox-ema": (functools.partial(frameworks.equinox_resnet, mode="ema"), 256, 8),
    "unet": (unet, 32, 4),
    "gpt2": (gpt2, 32, 2),
    "llama": (llama, 32, 2),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="make published", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--contender", nargs="+", choices=("fuse", "save_memory"), default=["fuse"])
    options = parser.parse_args()
    print(
        f"Multiples of the stock step's counts, for an H100 in bfloat16, on JAX {jax.__version__}."
    )
    for name in options.models:
        make, batch, _ = MODELS[name]
        model = make("bfloat16")
        stock = _traffic(model, "flax", batch)
        for contender in options.contender:
            ours = _traffic(model, contender, batch)
            print(
                f"{name}, batch {batch}, {contender}: bytes {ours.bytes / stock.bytes:.2f}, "
                f"temporaries {ours.temporary / stock.temporary:.2f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
