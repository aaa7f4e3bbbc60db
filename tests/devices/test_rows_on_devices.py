"""Layer and RMS norm on sharded inputs, and along named axes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from backends import targets
from formulas import assert_close
from hlo import collectives
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from test_named_axes import each_route, spread
from test_sharded_jit import SPLITS, assert_nothing_gathered, check, cube
from trial import Trial

import jaxnorm

SHAPE = (8, 64, 512)
LAYER = Trial("layer", SHAPE, add=True, scale="sample", mean=30.0)
RMS = Trial("rms", SHAPE, dtype="bfloat16", mask="elements", activation="silu")
each_kind = pytest.mark.parametrize("kind", ["auto", "explicit"])


@each_kind
@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("trial", [LAYER, RMS], ids=["layer", "rms"])
def test_matches_the_oracle(implementation, kind, split, trial):
    check(trial, cube(kind), SPLITS[split], implementation)


@each_kind
@pytest.mark.parametrize("groups", [6, 3])
def test_group_norm_with_few_positions(kind, groups):
    operands, dy, norm = (trial := Trial("group", (64, 4, 24), groups=groups)).problem()
    x, dy = jax.device_put((operands["x"], dy), NamedSharding(cube(kind), P("a", None, "c")))
    with jaxnorm.default_implementation("native"):
        trial.verify(jax.jit(trial.both_ways)(operands | {"x": x}, dy), operands, dy, norm)


@each_kind
@pytest.mark.parametrize(
    ("split", "passes", "sizes"),
    [
        ("batch", 2, [2 * 512 * 4]),  # dscale and dbias
        ("spatial", 2, [2 * 512 * 4]),
        ("channels", 4, [4 * 4 * 512 * 4, 2 * 512 * 4]),  # moments of 4 shards; dmean and dvar
    ],
)
def test_calls_and_bytes(kind, split, passes, sizes):
    with jaxnorm.default_implementation("native"):
        compiled = check(Trial("layer", SHAPE, add=True), cube(kind), SPLITS[split], "native")
    assert [size for kind, size in collectives(compiled) if kind == "all-reduce"] == sizes
    assert len(targets(compiled.as_text())) == passes


@pytest.mark.parametrize("norm", ["layer", "rms"])
@pytest.mark.parametrize("split", ["channels", "all"])
def test_uneven_shards_that_no_type_shows(norm, split):
    trial = Trial(norm, (5, 7, 509), add=True, bias="sample")
    operands, dy, oracle = trial.problem()
    sharding = NamedSharding(cube("auto"), SPLITS[split])

    def poisoned(array):
        """Whatever XLA pads the shards with, the logarithm makes it infinite or NaN."""
        array = jax.lax.with_sharding_constraint(array, sharding)
        return jnp.where(jnp.log(abs(array)) < -1e30, jnp.nan, array)

    def both_ways(operands, dy):
        large = {name: operands[name] for name in ("x", "addend")}
        large, dy = jax.tree.map(poisoned, (large, dy))
        return trial.both_ways(operands | large, dy, implementation="native")

    trial.verify(jax.jit(both_ways)(operands, dy), operands, dy, oracle)


def penalty_gradient(x):
    return jax.grad(lambda x: jnp.sin(jaxnorm.layer_norm(x, axis=(1, 2))).sum())(x)


@pytest.mark.parametrize("kind", ["auto", "explicit", "in_shardings"])
def test_several_axes_each_split(implementation, kind):
    x = np.random.default_rng(0).standard_normal(SHAPE, np.float32)
    sharding = NamedSharding(cube("explicit" if kind == "explicit" else "auto"), SPLITS["all"])
    placed = x if kind == "in_shardings" else jax.device_put(x, sharding)
    compiled = jax.jit(penalty_gradient, in_shardings=sharding).lower(placed).compile()
    assert_close(compiled(placed), jax.jit(penalty_gradient)(x))
    assert_nothing_gathered(compiled, x)
    assert bool(targets(compiled.as_text())) == (implementation == "native")


@each_route
@pytest.mark.parametrize("norm", ["layer", "rms"])
def test_features_split_along_a_named_axis(implementation, route, norm):
    trial = Trial(norm, (5, 4 * 6), add=True, mask="elements", activation="silu", mean=30.0)
    operands, dy, oracle = trial.problem()
    shards = jax.tree.map(lambda a: np.stack(np.split(a, 4, -1)), (operands, dy))
    both_ways = functools.partial(trial.both_ways, axis_name="d")
    run = spread(route, lambda x, operands, dy: both_ways(operands | {"x": x}, dy))
    results = run(shards[0].pop("x"), *shards)
    trial.verify(jax.tree.map(lambda a: np.concatenate(a, -1), results), operands, dy, oracle)


@each_route
def test_subgroups(route):
    x = np.random.default_rng(0).standard_normal((4, 3, 5), np.float32)
    norm = functools.partial(jaxnorm.rms_norm, axis_name="d", axis_index_groups=[[0, 2], [1, 3]])
    y = np.asarray(spread(route, norm)(x))
    assert_close(y[::2], jaxnorm.rms_norm(x[::2], axis=(0, 2)))
    assert_close(y[1::2], jaxnorm.rms_norm(x[1::2], axis=(0, 2)))
