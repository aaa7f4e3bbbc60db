"""Trains a stock Flax network on scikit-learn's digits, with `jaxnorm.fuse` and without.

Training is data-parallel with synchronized batch norm: over all GPUs, or else over virtual CPU
devices. Run it with `make demo`.
"""

import argparse
import re
import statistics
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from flax import linen as nn
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import tqdm

import jaxnorm

AXIS = "devices"
BATCH_SIZE = 64
VIRTUAL_DEVICES = 2


class Digits(NamedTuple):
    images: np.ndarray  # [N, 8, 8, 1]
    labels: np.ndarray


class State(NamedTuple):
    params: Any
    batch_stats: Any
    optimizer: optax.OptState


class Network(nn.Module):
    """A stem, a block with batch norm and a block with group norm. It knows nothing of jaxnorm."""

    width: int = 32
    axis_name: str | None = AXIS

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        def batch_norm(x: jax.Array) -> jax.Array:
            return nn.BatchNorm(
                use_running_average=not train, momentum=0.9, axis_name=self.axis_name
            )(x)

        def group_norm(x: jax.Array) -> jax.Array:
            return nn.GroupNorm(num_groups=8)(x)

        def conv(x: jax.Array) -> jax.Array:
            return nn.Conv(self.width, (3, 3), use_bias=False)(x)

        x = nn.relu(batch_norm(conv(x)))
        x = nn.relu(x + batch_norm(conv(nn.relu(batch_norm(conv(x))))))
        x = nn.avg_pool(x, (2, 2), (2, 2))
        x = nn.silu(x + group_norm(conv(nn.silu(group_norm(conv(x))))))
        return nn.Dense(10)(x.mean((1, 2)))


def load() -> tuple[Digits, Digits]:
    """The training set, and a quarter of the images held out."""
    digits = load_digits()
    images = (digits.images[..., None] / 16).astype(np.float32)
    train, held_out = train_test_split(
        np.arange(len(images)), test_size=0.25, random_state=0, stratify=digits.target
    )
    labels = digits.target.astype(np.int32)
    return Digits(images[train], labels[train]), Digits(images[held_out], labels[held_out])


def batches(data: Digits, size: int, steps: int, seed: int = 0) -> Iterator[Digits]:
    random = np.random.default_rng(seed)
    epochs = steps * size // len(data.labels) + 1
    order = np.concatenate([random.permutation(len(data.labels)) for _ in range(epochs)])
    for rows in order[: steps * size].reshape(steps, size):
        yield Digits(data.images[rows], data.labels[rows])


def initial_state(
    network: nn.Module, optimizer: optax.GradientTransformation, mesh: Mesh, seed: int = 0
) -> State:
    def initialize() -> State:
        images = np.zeros((1, 8, 8, 1), np.float32)
        variables = network.init(jax.random.key(seed), images, train=False)
        params = variables["params"]
        return State(params, variables.get("batch_stats", {}), optimizer.init(params))

    return jax.jit(initialize, out_shardings=NamedSharding(mesh, PartitionSpec()))()


def training_step(
    network: nn.Module, optimizer: optax.GradientTransformation, mesh: Mesh, fused: bool
):
    """A jitted `(state, batch) -> (state, loss)` that splits the batch over the mesh."""

    def loss_of(params: Any, batch_stats: Any, batch: Digits) -> tuple[jax.Array, Any]:
        variables = {"params": params, "batch_stats": batch_stats}
        logits, updates = network.apply(variables, batch.images, True, mutable="batch_stats")
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch.labels)
        return jax.lax.pmean(losses.mean(), AXIS), updates["batch_stats"]

    if fused:
        loss_of = jaxnorm.fuse(loss_of)  # the one line

    def step(state: State, batch: Digits) -> tuple[State, jax.Array]:
        # shard_map sums the gradients of the replicated parameters over the devices.
        (loss, batch_stats), gradients = jax.value_and_grad(loss_of, has_aux=True)(
            state.params, state.batch_stats, batch
        )
        updates, optimizer_state = optimizer.update(gradients, state.optimizer, state.params)
        return State(optax.apply_updates(state.params, updates), batch_stats, optimizer_state), loss

    whole, split = PartitionSpec(), PartitionSpec(AXIS)
    return jax.jit(jax.shard_map(step, mesh=mesh, in_specs=(whole, split), out_specs=whole))


def accuracy(network: nn.Module, state: State, data: Digits) -> float:
    variables = {"params": state.params, "batch_stats": state.batch_stats}
    logits = jax.jit(network.apply, static_argnums=2)(jax.device_get(variables), data.images, False)
    return float(np.mean(np.argmax(logits, -1) == data.labels))


def kernels(program: str) -> list[str]:
    """The jaxnorm kernels that a compiled program calls."""
    return sorted(set(re.findall(r'custom_call_target="(jaxnorm_\w+)"', program)))


def train_both(devices: Sequence[jax.Device], steps: int) -> None:
    train, held_out = load()
    mesh = Mesh(np.array(devices), (AXIS,))
    batch_size = max(BATCH_SIZE // len(devices), 1) * len(devices)
    optimizer = optax.adamw(optax.cosine_onecycle_schedule(steps, 1e-2), weight_decay=0.05)
    network = Network()
    print(f"{len(devices)} x {devices[0].device_kind}, {batch_size} images a step. Compiling...")

    functions = {
        name: training_step(network, optimizer, mesh, fused=name == "jaxnorm")
        for name in ("jaxnorm", "Flax")
    }
    states = dict.fromkeys(functions, initial_state(network, optimizer, mesh))
    split = NamedSharding(mesh, PartitionSpec(AXIS))
    example = jax.device_put(next(batches(train, batch_size, 1)), split)
    print(f"\n{jaxnorm.explain(functions['jaxnorm'], states['jaxnorm'], example)}\n")
    programs = {
        name: step.lower(states[name], example).compile() for name, step in functions.items()
    }
    print("Kernels:", ", ".join(kernels(programs["jaxnorm"].as_text())) or "none (the XLA path)")

    # The two take turns, so that both are timed under the same load.
    seconds: dict[str, list[float]] = {name: [] for name in programs}
    progress = tqdm(batches(train, batch_size, steps), total=steps, unit="step", desc="Training")
    for batch in progress:
        batch, losses = jax.device_put(batch, split), {}
        for name, program in programs.items():
            start = time.perf_counter()
            states[name], loss = jax.block_until_ready(program(states[name], batch))
            seconds[name].append(time.perf_counter() - start)
            losses[f"{name} loss"] = f"{float(loss):.3f}"
        progress.set_postfix(losses, refresh=False)

    print(f"\n{'Layers':<10}{'Held-out accuracy':>18}{'Median step':>14}")
    for name in programs:
        score = accuracy(network, states[name], held_out)
        print(f"{name:<10}{score:>18.1%}{statistics.median(seconds[name]) * 1e3:>11.2f} ms")


def measure() -> None:
    """What `fuse` gains on one device, with a larger batch than the training had."""
    network, batch = Network(axis_name=None), next(batches(load()[0], 8 * BATCH_SIZE, 1))
    variables = jax.jit(network.init, static_argnums=2)(jax.random.key(0), batch.images, False)

    def loss(params: Any, batch_stats: Any, batch: Digits) -> tuple[jax.Array, Any]:
        variables = {"params": params, "batch_stats": batch_stats}
        logits, updates = network.apply(variables, batch.images, True, mutable="batch_stats")
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch.labels).mean(), updates

    print(f"\n{jaxnorm.compare(loss, variables['params'], variables['batch_stats'], batch)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400, help="training steps (default: 400)")
    steps = parser.parse_args().steps
    if steps < 10:
        parser.error(f"--steps must be at least 10, got {steps}")
    jax.config.update("jax_num_cpu_devices", VIRTUAL_DEVICES)  # unused where there is a GPU
    train_both(jax.devices(), steps)
    measure()


if __name__ == "__main__":
    main()
