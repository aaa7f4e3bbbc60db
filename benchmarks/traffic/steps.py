"""Compiles a network's training step for a card that need not be there."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding

import jaxnorm
from benchmarks.traffic.cards import CARDS
from benchmarks.traffic.count import Traffic, count
from benchmarks.traffic.networks import NETWORKS, WITH_BATCH_NORM


def _overridden(**options: object) -> Callable:
    return lambda model: jaxnorm.fuse(jaxnorm.override(model, **options))


# The layers of benchmarks.models.Block, the implementation, and what wraps the model.
CONTENDERS = {
    "flax": ("flax", None, lambda f: f),
    "fuse": ("flax", None, jaxnorm.fuse),
    "save_memory": ("flax", None, functools.partial(jaxnorm.fuse, save_memory=True)),
    "ghost": ("flax", None, _overridden(virtual_batch_size=32)),
    "renorm": ("flax", None, _overridden(renorm=(3, 5))),
    "import": ("unfused", None, lambda f: f),
    "xla": ("unfused", "xla", lambda f: f),
    "by hand": ("jaxnorm", None, lambda f: f),
}
# One device, or eight with the batch split over an axis of this type.
MESHES = {"1": (1, AxisType.Auto), "8": (8, AxisType.Auto), "8 Explicit": (8, AxisType.Explicit)}


MODES = ("training", "frozen", "inference")  # frozen: training with the running statistics


@dataclasses.dataclass(frozen=True)
class Setting:
    network: str
    card: str
    precision: str  # "half" or "float32"
    mode: str = "training"
    mesh: str = "1"

    def __str__(self) -> str:
        return f"{self.network}, {self.card}, {self.precision}, {self.mode}, {self.mesh}"

    @property
    def exists(self) -> bool:
        return self.mode != "frozen" or NETWORKS[self.network][0] in WITH_BATCH_NORM

    def step(self, contender: str, batch: int | None = None) -> tuple[Callable, tuple]:
        """A function of the parameters, the state, x and dy, and their types."""
        card, (network, shape) = CARDS[self.card], NETWORKS[self.network]
        layers, implementation, transform = CONTENDERS[contender]
        dtype = card.half if self.precision == "half" else self.precision
        model = network(layers, dtype, frozen=self.mode != "training")
        batch = batch or shape[0] * MESHES[self.mesh][0]
        x = jax.ShapeDtypeStruct((batch, *shape[1:]), jnp.dtype(dtype))
        y, state = jax.eval_shape(network("flax", dtype).init_with_output, jax.random.key(0), x)

        # dy is an argument, or XLA would fuse the last layer's forward with its backward.
        def step(params, state, x, dy):
            @transform
            def forward(params, x):
                mutable = ["batch_stats"] * (self.mode == "training")
                return model.apply(state | {"params": params}, x, mutable=mutable)

            with jaxnorm.default_implementation(implementation):
                if self.mode == "inference":
                    return forward(params, x)
                y, pull_back, new_state = jax.vjp(forward, params, x, has_aux=True)
                return y, pull_back(dy), new_state

        return step, (state.pop("params"), state, x, y)

    def compiled(self, contender: str) -> jax.stages.Compiled:
        step, types = self.step(contender)
        devices, axis_type = MESHES[self.mesh]
        devices = np.array(CARDS[self.card].devices(devices))
        mesh = Mesh(devices, ("batch",), axis_types=(axis_type,))

        def on(spec, tree):
            sharding = NamedSharding(mesh, spec)
            return jax.tree.map(lambda a: a.update(sharding=sharding), tree)

        lowered = jax.jit(step).lower(*on(jax.P(), types[:2]), *on(jax.P("batch"), types[2:]))
        # The fusions and buffers are settled before the machine code is optimized.
        return lowered.compile({"xla_backend_optimization_level": 0})

    def traffic(self, contender: str) -> Traffic:
        return count(self.compiled(contender), CARDS[self.card])
