"""Random programs mean the same under `fuse`. `make soak` runs 10,000."""

import functools
import os
import random

import channel_spellings
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from formulas import assert_close, quickly_compiled
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import Mesh
from lookalikes import KNOWN, LOOKALIKES
from numpy.testing import assert_array_equal
from spellings import NEAR_MISSES, WRITTEN_OUT

import jaxnorm
from jaxnorm._fuse import folding

SHAPE = (4, 4, 4, 8)  # equal sizes, so that mistaken axes give a wrong number and not an error
VIEWS = [  # each with its inverse
    (lambda a: a.transpose(0, 3, 1, 2), lambda a: a.transpose(0, 2, 3, 1)),
    (lambda a: a.transpose(1, 2, 0, 3), lambda a: a.transpose(2, 0, 1, 3)),
    (lambda a: a.reshape(len(a), -1, 8), lambda a: a.reshape(len(a), 4, 4, 8)),
    (lambda a: a.reshape(len(a), 8, 4, 4), lambda a: a.reshape(len(a), 4, 4, 8)),
    (lambda a: a[:, None], lambda a: a[:, 0]),
    (lambda a: checkpoint_name(a, "there"), lambda a: checkpoint_name(a, "back")),
]
# float8 would turn a difference in the last digit into a large one.
FUNCTIONS = [f for _, f in KNOWN] * 2 + [
    f for name, f in LOOKALIKES.items() if "float8" not in name
]


class Program:
    """Draws its steps as it is traced, and the same ones each time."""

    def __init__(self, seed, axis_name, x, other, small):
        self.draw, self.axis_name, self.small_values = random.Random(seed), axis_name, small
        self.pool, self.statistics, self.outputs = [x, other], [], []

    def chance(self, probability):
        return self.draw.random() < probability

    def small(self, like):
        """Any array that broadcasts to `like`, though mostly one that a norm can take."""
        if self.statistics and like.shape[-1] == 8 and self.chance(0.15):
            return jnp.tanh(self.draw.choice(self.statistics)) + 2
        odds = [0.5, *[0.15] * (like.ndim - 2), 0.7]
        shape = [size if self.chance(p) else 1 for size, p in zip(like.shape, odds, strict=True)]
        values = jnp.resize(jnp.roll(self.small_values, self.draw.randrange(9)), tuple(shape)) + 2
        return self.draw.choice([values, values, jnp.broadcast_to(values, like.shape), 1.5])

    def combined(self, value, other, operations):
        pair = (value, other) if self.chance(0.7) else (other, value)
        operation = self.draw.choice(operations)
        return value / other if operation is jnp.divide else operation(*pair)

    def shared(self, value):
        if self.chance(0.1):
            self.outputs.append(value if self.chance(0.5) else value.sum())
        return value

    def norm(self, x):
        draw, small = self.draw, self.small_values
        options = {"axis_name": self.axis_name}
        options |= {"scale": small[:8]} if self.chance(0.7) else {}
        options |= {"bias": small[8:16]} if self.chance(0.7) else {}
        options |= {"residual": draw.choice(self.pool)} if self.chance(0.1) else {}
        options |= {"activation": "silu"} if self.chance(0.1) else {}
        options |= {"mask": np.arange(4)[:, None] > 0} if self.chance(0.15) else {}
        if self.chance(0.3):
            spellings = channel_spellings.WRITTEN_OUT | channel_spellings.NEAR_MISSES
            y, state = draw.choice(list(spellings.values()))(x, small[:8] + 2, self.axis_name)
            self.statistics += [state] * self.chance(0.5)
            return y
        if self.chance(0.2):
            del options["axis_name"]
            return jaxnorm.normalize(x, small[24:32], small[3:11] + 1.5, **options)
        if self.chance(0.4):
            return self.row_norm(x, options | {"axis_name": None})
        if self.chance(0.5):
            y, moments = jaxnorm.batch_norm(x, **options)
            self.statistics.append(moments.mean + moments.var)
            return y
        options |= {"pre_bias": small[16:24]} if self.chance(0.15) else {}
        return jaxnorm.group_norm(x, num_groups=draw.choice([1, 2, 8]), **options)

    def row_norm(self, x, options):
        draw = self.draw
        if self.chance(0.6):
            x = self.shared(
                self.combined(x, draw.choice(self.pool), [jnp.add] * 4 + [jnp.subtract])
            )
            self.pool.insert(0, x)
        if self.chance(0.5):
            return draw.choice([jaxnorm.layer_norm, jaxnorm.rms_norm])(x, **options)
        spellings = draw.choice([WRITTEN_OUT, WRITTEN_OUT, NEAR_MISSES])
        return draw.choice(list(spellings.values()))(x, self.small_values[:8])

    def product(self, x):
        weights = jnp.resize(jnp.roll(self.small_values, self.draw.randrange(9)), (3, 8, 8)) / 2
        if self.chance(0.5):
            return self.draw.choice([jnp.matmul, lambda x, w: (w @ x.mT).mT])(x, weights[0])
        groups, numbers = self.draw.choice([1, 2]), ("NHWC", "HWIO", "NHWC")
        kernel = weights[None, : self.draw.choice([1, 3]), : 8 // groups]
        return lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, None, numbers, groups)

    def view(self):
        return self.draw.choice(VIEWS) if self.chance(0.3) else (lambda a: a, lambda a: a)

    def block(self, x):
        there, back = self.view()
        x = there(x)
        for _ in range(self.draw.choice([0, 0, 1, 2])):
            operations = [jnp.add, jnp.add, jnp.subtract, jnp.multiply]
            x = self.shared(self.combined(x, self.small(x), operations))
        there, undo = self.view()
        x = self.shared(self.product(back(x))) if self.chance(0.3) else back(x)
        y = there(self.shared(self.norm(x)))
        for step in sorted(
            self.draw.choices("mrrcaa", k=3), key=lambda s: s == "a" and self.chance(0.8)
        ):
            if step == "m":
                operations = [jnp.add, jnp.subtract, jnp.multiply, jnp.multiply, jnp.divide]
                y = self.combined(y, self.small(y), operations)
            elif step == "r":
                other = self.draw.choice(self.pool)
                other = self.draw.choice([lambda a: a, jnp.sin, self.norm])(other)
                y = self.combined(y, there(other), [jnp.add] * 4 + [jnp.subtract, jnp.multiply])
            elif step == "c":
                y = y.astype("float32").astype(y.dtype) if self.chance(0.3) else y
            else:
                y = self.draw.choice(FUNCTIONS)(y)
            y = self.shared(y)
        return undo(y)

    def run(self):
        for _ in range(self.draw.randint(1, 3)):
            self.pool.append(self.block(self.draw.choice(self.pool[-2:])))
        rest = sum(jnp.sin(each).mean() for each in [self.pool[0], *self.outputs, *self.statistics])
        return self.pool[-1], rest[None]


def on_mesh(f):
    mesh, split = Mesh(jax.devices("cpu")[:2], ("d",)), jax.P("d")
    return jax.shard_map(f, mesh=mesh, in_specs=(split, split, jax.P()), out_specs=split)


def mapped(f, axes, **options):
    def run(*args):
        stacks = (
            a if axis is None else jnp.stack([a, 1 - a]) for a, axis in zip(args, axes, strict=True)
        )
        return jax.tree.map(lambda a: a[0] - 2 * a[1], jax.vmap(f, axes, **options)(*stacks))

    return run


def scanned(f):
    def run(x, *rest):
        y, smalls = lax.scan(lambda x, _: f(x, *rest), x, length=2)
        return y, smalls.sum(0)

    return run


TRANSFORMS = {
    "nothing": lambda f: f,
    "jit": jax.jit,
    "remat": jax.checkpoint,
    "scan": scanned,
    "cond": lambda f: lambda x, y, s: lax.cond(s[0] < 9, f, lambda x, y, s: f(y, x, s), x, y, s),
    "vmap of x": lambda f: mapped(f, (0, None, None)),
    "vmap of the rest": lambda f: mapped(f, (None, 0, 0)),
    "named vmap": lambda f: mapped(f, (0, 0, None), axis_name="d"),
    "shard_map": on_mesh,
}
FIRST = int(os.environ.get("JAXNORM_SEED", 0))
SEEDS = range(FIRST, FIRST + int(os.environ.get("JAXNORM_TRIALS", 40)))


def versions(seed):
    """A program without and with `fuse`, which goes inside or outside a transform."""
    draw = random.Random(f"transform {seed}")
    name = draw.choice(list(TRANSFORMS))
    axis_name = "d" if name in ("named vmap", "shard_map") else None

    def program(*args):
        return Program(seed, axis_name, *args).run()

    transform = TRANSFORMS[name]
    inside = draw.random() < 0.3
    fuse = functools.partial(jaxnorm.fuse, save_memory=draw.random() < 0.3)
    return transform(program), transform(fuse(program)) if inside else fuse(transform(program))


def arguments(seed):
    rng = np.random.default_rng(seed)
    return *rng.standard_normal((2, *SHAPE)), rng.uniform(-1, 1, 37)


def both_ways(function, *args):
    results, pull_back = jax.vjp(function, *args)
    return results, pull_back(jax.tree.map(lambda a: jnp.cos(jnp.cumsum(a * 0 + 1, -1)), results))


@pytest.fixture(autouse=True)
def _fold_whatever_the_size(monkeypatch):
    monkeypatch.setattr(folding, "_LARGEST_ON_CPU", 1e3)
    monkeypatch.setattr(folding, "_LARGEST_ON_GPU", 1e3)


@pytest.mark.parametrize("seed", SEEDS)
def test_values_gradients_and_statistics(seed):
    # float64, so that no kink is crossed by rounding. Only the casts round to float32.
    with jax.enable_x64(True):
        args = arguments(seed)
        plain, fused = versions(seed)
        expected, actual = (
            quickly_compiled(functools.partial(both_ways, f))(*args) for f in (plain, fused)
        )
        rounds = "f32[" in str(jax.make_jaxpr(plain)(*args))
        jax.extend.core.check_jaxpr(jax.make_jaxpr(fused)(*args).jaxpr)
    for found, right in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        # A few programs have no derivative, as when they take the deviation of a constant.
        defined = ~np.isnan(right)
        assert_array_equal(~np.isnan(found), defined)
        assert_close(*(np.asarray(a)[defined] for a in (found, right)), 1e-4 if rounds else 1e-9)
    if seed % 50 == 0:
        jax.clear_caches()


@pytest.mark.jax_independent
def test_the_programs_give_fuse_work_of_every_kind():
    with jax.enable_x64(True):
        rows = [row for s in range(90) for row in jaxnorm.explain(versions(s)[1], *arguments(s))]
    taken = {name for row in rows for name in row.fused}
    assert {"add", "pre-bias", "modulation", "residual", "hard_swish"} <= taken
    assert any(name.startswith("gelu") for name in taken)
    for source in ("spellings", "channel_spellings"):
        assert sum(row.where.startswith(source) for row in rows) > 3
    assert sum(bool(row.fused) for row in rows) > len(rows) / 3
    assert any(row.folded for row in rows)
    assert sum(bool(row.left) for row in rows) > len(rows) / 10
