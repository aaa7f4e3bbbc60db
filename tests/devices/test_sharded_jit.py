"""Sharded inputs under plain jit: the one-device result, from the kernels, with no gather."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from backends import targets
from hlo import collectives
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose
from trial import Trial

import jaxnorm

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
MESHES = {"auto": (AUTO,) * 3, "explicit": (EXPLICIT,) * 3, "mixed": (EXPLICIT, AUTO, AUTO)}
SPLITS = {
    "batch": P(("a", "b")),
    "spatial": P(None, ("b", "a")),
    "channels": P(None, None, ("a", "c")),
    "all": P("a", "b", "c"),
}
SHAPE = (8, 512, 24)
TRIALS = [
    Trial("batch", SHAPE, residual="float32", activation="relu"),
    Trial("batch", SHAPE, scale="sample", mask="lengths", dtype="bfloat16"),
    Trial("group", SHAPE, groups=4, pre_bias="sample", activation="silu"),
    Trial("group", SHAPE, groups=3, pre_bias="channel", mask="random"),  # straddles
    Trial("instance", (8, 24, 512), axis=1),
    Trial("given", SHAPE, statistics="sample"),
]


def cube(kind):
    devices = np.reshape(jax.devices("cpu"), (2, 2, 2))
    return Mesh(devices, ("a", "b", "c"), axis_types=MESHES[kind])


def assert_nothing_gathered(compiled, x):
    found = collectives(compiled)
    assert {kind for kind, _ in found} <= {"all-reduce"}
    assert all(size <= x.size // 8 for _, size in found), found


def check(trial, mesh, spec, implementation, set_mesh=True):
    operands, dy, norm = trial.problem()
    sharding = NamedSharding(mesh, spec)
    large = {name: operands[name] for name in operands.keys() & {"x", "residual", "addend"}}
    large, dy = jax.device_put((large, dy), sharding)
    x, placed = large["x"], operands | large
    with jax.set_mesh(mesh) if set_mesh else contextlib.nullcontext():
        compiled = jax.jit(trial.both_ways).lower(placed, dy).compile()
        results = compiled(placed, dy)
    trial.verify(results, operands, dy, norm)
    assert bool(targets(compiled.as_text())) == (implementation == "native")
    assert results["y"].sharding.is_equivalent_to(sharding, 3)
    assert results["dx"].sharding.is_equivalent_to(sharding, 3)
    # Results that are small arrays may be gathered, to give them their operands' shardings.
    assert all(size <= x.size // 8 for _, size in collectives(compiled))
    return compiled


@pytest.mark.parametrize("trial", TRIALS, ids=str)
@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_matches_the_oracle(implementation, kind, split, trial):
    check(trial, cube(kind), SPLITS[split], implementation)


@pytest.mark.parametrize("trial", TRIALS[:3], ids=str)
@pytest.mark.parametrize(
    ("kind", "set_mesh"), [("mixed", True), ("auto", False), ("explicit", False)]
)
def test_other_kinds_of_mesh(implementation, kind, set_mesh, trial):
    check(trial, cube(kind), SPLITS["all"], implementation, set_mesh)


@pytest.mark.parametrize("split", SPLITS)
def test_outliers_beside_a_large_mean(implementation, split):
    trial = Trial("batch", (4, 30000, 4), mean=1e3, data="outliers")
    check(trial, cube("auto"), SPLITS[split], implementation)


@pytest.mark.parametrize(
    "trial",
    [
        Trial("batch", (4, 900, 4), mean=1e6),
        Trial("group", (4, 90, 12), groups=3, mean=1e6, pre_bias="sample"),
        Trial("layer", (4, 64, 512), mean=1e6),
    ],
    ids=str,
)
def test_a_mean_of_a_million_deviations(implementation, trial):
    check(trial, cube("auto"), SPLITS["all"], implementation)


@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.parametrize(
    ("trial", "split", "passes", "sizes"),
    [
        # Moments of 4 shards; then dmean, dvar, dscale and dbias.
        (TRIALS[0], "batch", 4, [4 * 4 * 24 * 4, 4 * 24 * 4]),
        (Trial("batch", SHAPE, scale=None, bias=None), "channels", 2, []),
        # Only dscale and dbias.
        (Trial("group", SHAPE, groups=4), "batch", 2, [2 * 24 * 4]),
    ],
    ids=["batch norm by batch", "batch norm by channel", "group norm by batch"],
)
def test_calls_and_bytes(kind, trial, split, passes, sizes):
    with jaxnorm.default_implementation("native"):
        compiled = check(trial, cube(kind), SPLITS[split], "native")
    assert collectives(compiled) == [("all-reduce", size) for size in sizes]
    assert len(targets(compiled.as_text())) == passes


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize(
    "trial",
    [
        Trial("batch", (6, 509, 7), residual="float32", activation="relu", mean=30.0),
        Trial("batch", (5, 509, 7), scale="sample", mask="lengths"),
        Trial("group", (5, 509, 15), groups=5, pre_bias="sample", activation="silu"),
        Trial("group", (5, 509, 14), groups=7, bias="sample"),
    ],
    ids=str,
)
def test_uneven_shards(implementation, split, trial):
    operands, dy, norm = trial.problem()
    sharding = NamedSharding(cube("auto"), SPLITS[split])

    def both_ways(operands, dy):
        # Whatever XLA pads the shards with, the logarithm makes it infinite or NaN.
        x, dy = (
            jnp.where(jnp.log(abs(a)) < -1e30, jnp.nan, a)
            for a in jax.lax.with_sharding_constraint((operands["x"], dy), sharding)
        )
        return trial.both_ways(operands | {"x": x}, dy)

    dy = np.where(dy == 0, np.float32(1e-30), dy)
    compiled = jax.jit(both_ways).lower(operands, dy).compile()
    trial.verify(compiled(operands, dy), operands, dy, norm)
    if implementation == "native":
        calls = [line for line in compiled.as_text().splitlines() if targets(line)]
        whole = ",".join(map(str, trial.shape))
        assert calls and not any(whole in line for line in calls)


def test_in_shardings_alone_are_enough():
    sharding = NamedSharding(cube("auto"), SPLITS["batch"])
    x = np.random.default_rng(0).standard_normal(SHAPE, np.float32)
    compiled = jax.jit(jaxnorm.batch_norm, in_shardings=sharding).lower(x).compile()
    assert targets(compiled.as_text())
    assert_nothing_gathered(compiled, x)
    assert_allclose(compiled(x)[0], jaxnorm.batch_norm(x)[0], atol=1e-5)


@pytest.mark.parametrize("rest", [AUTO, EXPLICIT], ids=["auto", "explicit"])
def test_partly_manual_mesh(rest):
    mesh = Mesh(np.reshape(jax.devices("cpu"), (2, 4)), ("a", "b"), axis_types=(rest,) * 2)
    trial = Trial("batch", SHAPE, activation="relu")
    operands, dy, norm = trial.problem()

    def compile_around(function, operands, dy):
        def both_ways(operands, dy):
            specs = {"x": P("a"), "scale": P(), "bias": P()}
            inner = jax.shard_map(function, in_specs=(specs,), out_specs=P("a"), axis_names={"a"})
            y, pull_back = jax.vjp(inner, operands)
            return {"y": y} | {f"d{name}": value for name, value in pull_back(dy)[0].items()}

        return jax.jit(both_ways).lower(operands, dy).compile()

    def large(compiled):
        return sum(size > dy.size // 8 for _, size in collectives(compiled))

    with jax.set_mesh(mesh):
        x, dy = jax.device_put((operands["x"], dy), P("a", "b"))
        placed = operands | {"x": x}
        compiled = compile_around(lambda a: trial.call(a, axis_name="a")[0], placed, dy)
        trial.verify(compiled(placed, dy), operands, dy, norm)
        # JAX 0.10 itself gathers at the edge of a partly manual shard_map over Explicit axes.
        assert large(compiled) <= large(compile_around(lambda a: jnp.sin(a["x"]), placed, dy))
    assert bool(targets(compiled.as_text())) == (rest == EXPLICIT)


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_vmap_over_a_sharded_axis_and_second_derivative(implementation, kind):
    x = np.random.default_rng(0).standard_normal((2, *SHAPE), np.float32)

    def penalty(x, scale):
        def loss(x):
            y = jaxnorm.group_norm(x, scale, num_groups=3, residual=x, activation="leaky_relu")
            return jnp.sin(y).sum()

        return (jax.grad(loss)(x) ** 2).mean()

    function = jax.jit(jax.vmap(jax.grad(penalty, 1), (0, None)))
    scale = np.ones(24, np.float32)
    expected = function(x, scale)
    with jax.set_mesh(cube(kind)):
        x = jax.device_put(x, P("a", "b", "c"))
        compiled = function.lower(x, scale).compile()
        assert_allclose(compiled(x, scale), expected, rtol=1e-3, atol=1e-5)
    assert_nothing_gathered(compiled, x)


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_eager_call_on_a_sharded_array(implementation, kind):
    x = np.random.default_rng(0).standard_normal(SHAPE, np.float32)
    y, moments = jaxnorm.batch_norm(jax.device_put(x, NamedSharding(cube(kind), SPLITS["all"])))
    assert y.addressable_shards[0].data.shape == (4, 256, 12)
    assert_allclose(moments.var, x.var((0, 1), dtype=np.float64), rtol=1e-6)


@pytest.mark.parametrize("sharded", [False, True])
def test_export(sharded):
    x = np.random.default_rng(0).standard_normal(SHAPE, np.float32)
    x = jax.device_put(x, NamedSharding(cube("explicit"), SPLITS["batch"]) if sharded else None)
    names = [f"jaxnorm_{name}" for name in ("forward", "moments", "apply")]
    checks = [jax.export.DisabledSafetyCheck.custom_call(name) for name in names]
    exported = jax.export.export(
        jax.jit(lambda x: jaxnorm.batch_norm(x)[0]), disabled_checks=checks
    )(x)
    assert targets(exported.mlir_module())
    assert_allclose(exported.call(x), jaxnorm.batch_norm(x)[0], atol=1e-6)


def test_a_mesh_that_only_the_context_names():
    x = np.random.default_rng(0).standard_normal((8, 3, 8), np.float32)
    split = jax.jit(lambda x: jaxnorm.batch_norm(jax.lax.with_sharding_constraint(x, jax.P("d"))))
    with jax.set_mesh(Mesh(jax.devices("cpu")[:4], ("d",))):
        assert "jaxnorm_moments" in split.lower(x).compile().as_text()
        y = split(x)[0]
    np.testing.assert_allclose(y, jaxnorm.batch_norm(x)[0], atol=1e-5)
