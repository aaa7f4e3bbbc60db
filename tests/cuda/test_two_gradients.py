"""A backward that takes dy in two parts: the kernels, and the route that gives them both."""

import dataclasses
import functools
import re

import emulator
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from emulator import T4, TIERS, Settings, pretending
from jax.sharding import AxisType, NamedSharding
from kernel_cases import Case, check, random_case

import jaxnorm
from jaxnorm._core.options import Card
from jaxnorm._core.roles import KINDS
from jaxnorm._kernels import loader

pytestmark = emulator.required


def with_addend(case: Case) -> Case:
    return dataclasses.replace(
        case, activation="relu", y_is_f32=False, residual=case.dtype, signs=True, dy_addend=True
    )


@pytest.mark.parametrize(
    ("device", "tier"),
    [*((Settings(sms=1), tier) for tier in TIERS), (T4, "block"), (T4, "streaming")],
    ids=[*TIERS, "T4-block", "T4-streaming"],
)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "float64"])
@pytest.mark.parametrize("rows", [3, 410])
def test_every_tier_adds_the_gradients(rows, dtype, device, tier):
    with pretending(device):
        case = with_addend(Case((1, rows, 8, 1), group=8, dtype=dtype))
        check(emulator.backend(TIERS[tier]), case)
    assert emulator.last_tier(1) == tier


@pytest.mark.parametrize("seed", range(24))
def test_random_cases_in_every_tier_and_as_passes(seed):
    random = np.random.default_rng(seed)
    cases = iter(lambda: random_case(random, most_elements=30_000), None)
    case = with_addend(next(case for case in cases if case.signs))
    device = T4 if seed % 4 == 0 else Settings(sms=(1, 4, 132)[seed % 3])
    with pretending(dataclasses.replace(device, seed=seed, misalign=seed % 5 == 0)):
        for tier in TIERS.values():
            check(emulator.backend(tier), case)
        check(emulator.backend(), case, passes=True)


@pytest.mark.parametrize("tier", ["block", "cluster"])
def test_the_addend_takes_no_shared_memory_on_chip(tier):
    case = with_addend(Case((1, 3000, 8, 1), group=8))
    emulator.launches()
    for dy_addend in (False, True):
        check(emulator.backend(TIERS[tier]), dataclasses.replace(case, dy_addend=dy_addend))
    alone, added = (launch for launch in emulator.launches() if launch.kernel == "backward")
    assert added.shared_bytes == alone.shared_bytes
    assert added.global_bytes - alone.global_bytes == 3000 * 8 * 4


@dataclasses.dataclass(frozen=True)
class Block:
    """A norm whose output feeds a product and a shortcut, on the route of a GPU."""

    shape: tuple[int, int, int] = (8, 6, 32)
    dtype: str = "float32"
    group: int | None = None  # None for batch norm
    activation: str = "relu"
    shortcut: float = 1  # any other factor makes its gradient one that XLA would fuse
    axis_name: str | None = None

    def norm(self, x, residual):
        options = {"residual": residual, "activation": self.activation, "axis_name": self.axis_name}
        if self.group:
            return jaxnorm.group_norm(x, num_groups=self.shape[-1] // self.group, **options)
        return jaxnorm.batch_norm(x, **options)[0]

    def gradients(self, x, residual, dproduct, dshortcut, weights):
        def forward(x, residual):
            y = self.norm(x, residual)
            product = jnp.einsum("npc,cd->npd", y, weights, out_sharding=explicit_spec(y))
            return product, y if self.shortcut == 1 else y * self.shortcut

        return jax.vjp(forward, x, residual)[1]((dproduct, dshortcut))

    def check(self, function=None, sharding=None) -> list[str]:
        """Holds the gradients against the oracle, and names the calls that had an addend."""
        random = np.random.default_rng(0)
        arrays = random.standard_normal((4, *self.shape)).astype(jnp.dtype(self.dtype))
        x, residual, dproduct, dshortcut = arrays
        norm = oracle.Norm(
            {"x": x, "residual": residual},
            axes=(1,) if self.group else (0, 1),
            group=self.group or 1,
            epsilon=1e-5,
            activation=self.activation,
        )
        dproduct[norm.near_kink()] = dshortcut[norm.near_kink()] = 0
        weights = np.eye(self.shape[-1], dtype=x.dtype)[::-1]  # whose product is exact
        norm.pull_back(dproduct + (dshortcut * self.shortcut).astype(x.dtype))

        operands = jax.device_put([x, residual, dproduct[..., ::-1], dshortcut], sharding)
        with loader.override(dataclasses.replace(emulator.backend(), card=Card(90))):
            compiled = jax.jit(function or self.gradients).lower(*operands, weights).compile()
        emulator.launches()
        for name, actual in zip(("dx", "dresidual"), compiled(*operands, weights), strict=True):
            oracle.assert_within(name, actual, norm.values[name], norm.bounds[name])
        calls = calls_with_addend(compiled)
        assert not calls or any(each.kernel.startswith("backward") for each in emulator.launches())
        return calls


def explicit_spec(array):
    spec = jax.typeof(array).sharding.spec
    return spec if any(spec) else None


def calls_with_addend(compiled) -> list[str]:
    calls = re.findall(rf'"{emulator.PREFIX}(\w+)".*\binputs = (\d+)', compiled.as_text())
    return [op for op, inputs in calls if int(inputs) >> list(KINDS).index("dy_addend") & 1]


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("group", [None, 4], ids=["batch", "group"])
def test_the_kernel_gets_both_gradients_of_a_block(group, dtype):
    assert Block(dtype=dtype, group=group).check() == ["backward"]


@pytest.mark.parametrize(
    "block",
    [Block(shortcut=2), Block(activation="leaky_relu"), Block(activation="silu")],
    ids=["a fused addend", "leaky ReLU", "SiLU"],
)
def test_xla_adds_the_gradients_where_the_kernel_should_not(block):
    assert block.check() == []


def mesh_of(axis_type: AxisType) -> jax.sharding.Mesh:
    if jax.device_count("cpu") < 4:
        pytest.skip("it needs four devices")
    return jax.make_mesh((4,), ("d",), (axis_type,), devices=jax.devices("cpu")[:4])


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=lambda t: t.name)
@pytest.mark.parametrize(
    ("block", "spec", "calls"),
    [
        (Block(), jax.P("d"), ["backward_reduce"]),
        (Block(dtype="bfloat16"), jax.P("d"), ["backward_reduce"]),
        (Block(group=4), jax.P("d"), ["backward"]),
        (Block(), jax.P(None, None, "d"), ["backward"]),
        (Block(group=16), jax.P(None, None, "d"), ["backward_reduce"]),
        (Block(shape=(8, 6, 16)), jax.P(None, None, "d"), []),
    ],
    ids=["shared statistics", "bfloat16", "own statistics", "channels", "cut groups", "cut bytes"],
)
def test_on_a_mesh(block, spec, calls, axis_type):
    mesh = mesh_of(axis_type)
    with jax.set_mesh(mesh):
        assert block.check(sharding=NamedSharding(mesh, spec)) == calls


@pytest.mark.parametrize("block", [Block(group=4), Block(axis_name="d")], ids=["alone", "peers"])
def test_under_shard_map(block):
    mesh, split = mesh_of(AxisType.Explicit), jax.P("d")

    @functools.partial(jax.shard_map, in_specs=(*[split] * 4, jax.P()), out_specs=split)
    def gradients(x, residual, dproduct, dshortcut, weights):
        # Products show how the arrays are laid out, and that they are stored.
        x, dshortcut = (array @ (weights @ weights) for array in (x, dshortcut))
        return block.gradients(x, residual, dproduct, dshortcut, weights)

    with jax.set_mesh(mesh):
        calls = block.check(gradients, NamedSharding(mesh, split))
    assert calls == ([] if block.axis_name else ["backward"])


def test_the_next_block_s_dresidual_serves_as_an_addend():
    def loss(x, weights):
        for _ in range(3):
            x = Block().norm(x @ weights, x)
        return jnp.sin(x @ weights).sum()

    random = np.random.default_rng(0)
    x, weights = (random.standard_normal(shape, np.float32) for shape in [(48, 32), (32, 32)])
    results = []
    for card, calls in [(Card(90), ["backward"] * 2), (None, [])]:
        with loader.override(dataclasses.replace(emulator.backend(), card=card)):
            compiled = jax.jit(jax.grad(loss, (0, 1))).lower(x, weights).compile()
        assert calls_with_addend(compiled) == calls
        results.append(jax.tree.map(np.asarray, compiled(x, weights)))
    np.testing.assert_equal(*results)


@dataclasses.dataclass(frozen=True)
class Rows:
    """A layer norm whose output feeds a product and a shortcut, and whose input goes on too."""

    shape: tuple[int, int, int] = (8, 6, 32)
    dtype: str = "float32"
    out: str | None = None
    activation: str | None = None

    def gradients(self, x, dy, dshortcut, dtotal, scale):
        def forward(x, scale):
            y, total = jaxnorm.add_layer_norm(
                x,
                jnp.zeros_like(x),
                scale,
                epsilon=1e-5,
                activation=self.activation,
                dtype=self.out,
            )
            return y, y, total

        return jax.vjp(forward, x, scale)[1]((dy, dshortcut, dtotal))

    def check(self, sharding=None, tier=0) -> list[str]:
        """Holds the gradients against the oracle, and names the calls that had an addend."""
        random = np.random.default_rng(0)
        x, dtotal = random.standard_normal((2, *self.shape)).astype(jnp.dtype(self.dtype))
        parts = random.standard_normal((2, *self.shape)).astype(jnp.dtype(self.out or self.dtype))
        scale = random.standard_normal(self.shape[-1], np.float32)
        arrays = {"x": x, "scale": scale[None, None]}
        norm = oracle.Norm(
            arrays, axes=(), group=self.shape[-1], epsilon=1e-5, activation=self.activation
        )
        norm.pull_back(parts[0] + parts[1])

        operands = *jax.device_put([x, *parts, dtotal], sharding), scale
        with loader.override(dataclasses.replace(emulator.backend(), card=Card(90))):
            compiled = jax.jit(self.gradients).lower(*operands).compile()
        with emulator.backend(tier).forced():
            dx, dscale = map(np.asarray, compiled(*operands))
        oracle.assert_within("dx", dx, norm.values["dx"] + dtotal, norm.bounds["dx"])
        oracle.assert_within(
            "dscale", dscale[None, None], norm.values["dscale"], norm.bounds["dscale"]
        )
        return calls_with_addend(compiled)


@pytest.mark.parametrize(
    ("device", "tier"),
    [*((Settings(), tier) for tier in TIERS), (T4, "block"), (Settings(misalign=True), "block")],
    ids=[*TIERS, "T4", "misaligned"],
)
@pytest.mark.parametrize(
    "rows",
    [Rows((3, 20, 264), "bfloat16"), Rows((3, 20, 264), activation="silu"), Rows((1, 9, 7))],
    ids=str,
)
def test_the_row_kernel_gets_both_gradients(rows, device, tier):
    with pretending(device):
        assert rows.check(tier=TIERS[tier]) == ["backward"]
    assert emulator.last_tier(1) == tier


def test_a_row_with_room_for_dy_but_not_for_its_addend():
    with pretending(T4):
        assert Rows((1, 9, 4096)).check() == ["backward"]
    assert emulator.last_tier(1) == "block"


def test_xla_adds_the_gradients_of_rows_in_another_type():
    assert Rows(dtype="bfloat16", out="float32").check() == []


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=lambda t: t.name)
@pytest.mark.parametrize(
    ("spec", "calls"),
    [(jax.P("d"), ["backward"]), (jax.P(None, None, "d"), [])],
    ids=["whole", "cut"],
)
def test_rows_on_a_mesh(spec, calls, axis_type):
    mesh = mesh_of(axis_type)
    with jax.set_mesh(mesh):
        assert Rows().check(NamedSharding(mesh, spec)) == calls
