"""What XLA's GPU compiler makes of training steps. These are counts, so they are deterministic."""

import importlib.util
import re

import jax
import numpy as np
import pytest
from backends import targets as custom_calls
from jax.sharding import Mesh, NamedSharding

import jaxnorm
from benchmarks.traffic import targets
from benchmarks.traffic.cards import CARDS
from benchmarks.traffic.count import count
from benchmarks.traffic.networks import NETWORKS
from benchmarks.traffic.steps import Setting

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("jax_plugins"), reason="needs JAX's CUDA plugin, but no GPU"
)


def compiled(function, card, *shapes, dtype=np.float32):
    sharding = NamedSharding(Mesh(CARDS[card].devices(1), ("d",)), jax.P())
    types = (jax.ShapeDtypeStruct(shape, dtype, sharding=sharding) for shape in shapes)
    return jax.jit(function).lower(*types).compile({"xla_backend_optimization_level": 0})


def every_operation(x):
    with jaxnorm.default_implementation("native"):
        return jaxnorm.normalize(jaxnorm.batch_norm(x)[0], *jaxnorm.moments(x)[1:]).sum()


@pytest.mark.parametrize("card", CARDS)
def test_every_target_registers(card):
    program = compiled(jax.value_and_grad(every_operation), card, (64, 32))
    ops = ("forward", "backward", "moments", "apply", "backward_reduce", "backward_apply")
    assert set(custom_calls(program.as_text())) == {f"jaxnorm_{op}" for op in ops}


def test_the_compiler_refuses_a_target_that_nobody_registers():
    with pytest.raises(Exception, match="jaxnorm_absent"):
        compiled(lambda x: jax.ffi.ffi_call("jaxnorm_absent", x)(x), "H100", (8,))


def test_the_counts_of_programs_whose_traffic_is_known():
    def counted(function, *shapes):
        return count(compiled(function, "H100", *shapes), CARDS["H100"])

    shape = (4096, 1024)
    size = 4 * np.prod(shape)
    assert counted(lambda a, b: jax.nn.relu(a + b), shape, shape).bytes == 3 * size
    assert counted(lambda a, b: a @ b.T, shape, shape).bytes == 6 * size
    transposing = counted(lambda a: a.T, shape)
    assert (transposing.bytes, transposing.transposes) == (2 * size, 1)
    on_chip = counted(lambda a: jaxnorm.instance_norm(a, activation="silu"), (64, 256, 256))
    assert 2 * size < on_chip.bytes < 2.05 * size


# docs/gpu.md says why. These may not grow.
KNOWN_MISSES = {
    "mobile blocks, H100, half, 1, xla: bytes": 1.17,
    "U-Net, H100, half, 1, xla: bytes": 1.33,
    "diffusion blocks, A100, half, 8, xla: bytes": 1.20,
    "DiT, H100, half, 1, fuse: bytes": 0.87,
    "MLP, H100, half, 1, xla: bytes": 1.19,
}
IN_FLOAT32 = ["residual blocks", "diffusion blocks", "3-D U-Net", "channels first", "pre-norm"]
SETTINGS = [
    *(Setting(network, "H100", "half") for network in NETWORKS),
    *(Setting(network, "A100", "float32") for network in IN_FLOAT32),
    Setting("residual blocks", "T4", "half"),
    Setting("diffusion blocks", "T4", "float32"),
    Setting("diffusion blocks", "A100", "half", "8"),
]


@pytest.mark.large
@pytest.mark.parametrize("setting", SETTINGS, ids=str)
def test_targets(setting):
    flax = setting.traffic("flax")
    misses = [
        miss
        for contender in CONTENDERS.keys() - {"flax", "by hand"}  # fuse gives the same calls
        for miss in targets.misses(setting, contender, setting.traffic(contender), flax)
    ]
    for miss in misses:
        what, ratio = re.match(r"(.*) ([\d.]+), target", miss).groups()
        assert float(ratio) <= KNOWN_MISSES.get(what, 0), miss
    jax.clear_caches()


@pytest.mark.large
def test_an_auto_mesh_is_no_worse_than_an_explicit_one():
    auto, explicit = (
        Setting("residual blocks", "H100", "half", mesh=mesh).traffic("fuse")
        for mesh in ("8", "8 Explicit")
    )
    assert round(auto.bytes / explicit.bytes, 2) <= 1
    assert auto.collectives <= explicit.collectives
