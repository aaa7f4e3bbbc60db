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
from benchmarks.traffic.steps import Setting
from jaxnorm._core.options import Card
from jaxnorm._kernels.gpu.route import convolution_axis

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


@pytest.mark.parametrize("dtype", ["f16", "bf16", "f32"])
@pytest.mark.parametrize("card", CARDS)
def test_the_layout_rule_is_xla_s(card, dtype):
    def convolutions(*operands):
        pairs = zip(operands[::2], operands[1::2], strict=True)
        return [jax.lax.conv(x, w, (1,) * (x.ndim - 2), "SAME") for x, w in pairs]

    shapes = [each for n in (1, 2, 3) for each in ((4, 32, *[16] * n), (32, 32, *[3] * n))]
    name = {"f16": "float16", "bf16": "bfloat16", "f32": "float32"}[dtype]
    text = compiled(convolutions, card, *shapes, dtype=jax.numpy.dtype(name)).as_text()
    calls = re.findall(r"\{([\d,]+)\}, u8.*custom-call.*dim_labels=\w+->(\w+).*__cudnn", text)
    assert len(calls) == 3
    for layout, labels in calls:
        from_the_end = layout.split(",").index(str(labels.index("f")))
        rule = convolution_axis(Card(CARDS[card].architecture), dtype, len(labels))
        assert -1 - from_the_end == rule


# One for each kind of norm, route and mode. `make traffic` counts them all.
SETTINGS = [
    Setting("bottlenecks", "H100", "half"),
    Setting("bottlenecks", "H100", "half", "frozen"),
    Setting("bottlenecks", "A100", "half", "inference"),
    Setting("residual blocks", "A100", "float32"),
    Setting("1-D blocks", "A100", "half"),
    Setting("diffusion blocks", "H100", "half"),
    Setting("MLP", "T4", "half", "frozen"),
    Setting("pre-norm", "H100", "half"),
]


@pytest.mark.large
@pytest.mark.parametrize("setting", SETTINGS, ids=str)
def test_targets(setting):
    flax = setting.traffic("flax")
    for contender in ["fuse", *["save_memory"] * (setting.network == "diffusion blocks")]:
        assert not targets.misses(setting, contender, setting.traffic(contender), flax)
    jax.clear_caches()


@pytest.mark.large
def test_an_auto_mesh_is_no_worse_than_an_explicit_one():
    auto, explicit = (
        Setting("residual blocks", "H100", "half", mesh=mesh).traffic("fuse")
        for mesh in ("8", "8 Explicit")
    )
    assert round(auto.bytes / explicit.bytes, 2) <= 1
    assert auto.collectives <= explicit.collectives


@pytest.mark.large
@pytest.mark.parametrize(("network", "norms"), [("residual blocks", 6), ("MLP", 4)])
def test_the_cost_of_ghost_batches_and_of_renormalization(network, norms):
    setting = Setting(network, "H100", "half")
    plain, ghost, renorm = (setting.traffic(name).bytes for name in ("fuse", "ghost", "renorm"))
    x = setting.step("flax")[1][2]
    one_read = norms * x.size * x.dtype.itemsize
    assert round((renorm - plain) / one_read, 1) <= 1
    # A run's statistics are as large as x if it has few values, as the MLP's 32 are.
    assert round((ghost - plain) / one_read, 1) <= (network == "MLP")
