"""Random stacks of transforms, beside the plain formula. `make soak` runs many more."""

import dataclasses
import functools
import os
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from formulas import assert_close, quickly_compiled
from jax import lax
from jax.sharding import Mesh

import jaxnorm

# Every function here maps (names, x, scale, residual) to a pair shaped like x and like scale.
# `names` are the axes over which x's first axis has been split.


@dataclasses.dataclass(frozen=True)
class Norm:
    kind: str
    activation: str | None

    def ours(self, names, x, scale, residual):
        options = {"residual": residual, "activation": self.activation}
        if self.kind == "batch":
            y, moments = jaxnorm.batch_norm(x, scale, axis_name=names, **options)
            return y, moments.mean + moments.var**2
        moments = jaxnorm.moments(x, axis_name=names)
        if self.kind == "given":
            y = jaxnorm.normalize(x, moments.mean, moments.var, scale, **options)
        else:  # one sample, whose positions are split
            options |= {"residual": residual[None], "pre_bias": scale, "axis_name": names}
            y = jaxnorm.group_norm(x[None], scale, num_groups=2, **options)[0]
        return y, moments.mean + moments.var**2

    def formula(self, names, x, scale, residual):
        def average(x, axes):
            return functools.reduce(lax.pmean, names, x.mean(axes, keepdims=True))

        def moments(x, axes):
            mean = average(x, axes)
            return mean, average((x - mean) ** 2, axes)

        mean, var = moments(x, (0, 1))
        summary = (mean + var**2).reshape(-1)
        if self.kind == "group":
            x = (x + scale).reshape(*x.shape[:2], 2, -1)
            mean, var = moments(x, (0, 1, 3))
        z = ((x - mean) * lax.rsqrt(var + 1e-5)).reshape(residual.shape) * scale + residual
        return getattr(jax.nn, self.activation or "identity")(z), summary


def mixed(members):
    """Gives each member a weight of its own, so that no two cotangents are alike."""
    return sum((0.5 + i) * members[i] for i in range(len(members))) / len(members)


def loss(results):
    return sum(jnp.sin(result).sum() for result in results)


def vmap(draw, f, names, *operands):
    mapped = draw.choice([m for m in np.ndindex(2, 2, 2) if any(m)])
    axes = [draw.choice([0, -1]) if m else None for m in mapped]
    stacks = [
        a if axis is None else jnp.stack([a, 0.5 - a, jnp.sin(a)], axis)
        for a, axis in zip(operands, axes, strict=True)
    ]
    return tuple(map(mixed, jax.vmap(functools.partial(f, names), axes)(*stacks)))


def named_vmap(draw, f, names, x, scale, residual):
    name = f"v{len(names)}"
    own = draw.random() < 0.3
    halves = [a.reshape(2, -1, *a.shape[1:]) for a in (x, residual)]
    y, small = jax.vmap(
        functools.partial(f, (*names, name)), (0, 0 if own else None, 0), axis_name=name
    )(halves[0], jnp.stack([scale, scale**2]) if own else scale, halves[1])
    return y.reshape(x.shape), mixed(small)


def shard_map(draw, f, names, *operands, check_vma=False):
    def on_shard(*operands):
        y, small = f((*names, "d"), *operands)
        return y, small[None]

    mesh, split = Mesh(jax.devices("cpu")[:2], ("d",)), jax.P("d")
    specs = {"in_specs": (split, jax.P(), split), "out_specs": split}
    y, small = jax.shard_map(on_shard, mesh=mesh, check_vma=check_vma, **specs)(*operands)
    return y, mixed(small)


def checked_shard_map(*args):
    return shard_map(*args, check_vma=True)


def of_some(draw, f, names, operands):
    """f as a function of some of its operands, and those."""
    chosen = {i: operands[i] for i in draw.sample(range(3), draw.randint(1, 3))}
    return lambda some: f(names, *(some.get(i, a) for i, a in enumerate(operands))), chosen


def grad(draw, f, names, *operands):
    function, chosen = of_some(draw, f, names, operands)
    gradients = jax.grad(lambda some: loss(function(some)))(chosen)
    dx, dscale, dresidual = (gradients.get(i, a) for i, a in enumerate(operands))
    return dx + dresidual, dscale / 16


def jvp(draw, f, names, *operands):
    function, chosen = of_some(draw, f, names, operands)
    return jax.tree.map(jnp.add, *jax.jvp(function, (chosen,), (jax.tree.map(jnp.cos, chosen),)))


def jit(draw, f, names, *operands):
    return jax.jit(functools.partial(f, names))(*operands)


def remat(draw, f, names, *operands):
    return jax.checkpoint(functools.partial(f, names))(*operands)


def scan(draw, f, names, x, scale, residual):
    y, smalls = lax.scan(lambda x, _: f(names, x, scale, residual), x, length=2)
    return y, mixed(smalls)


def cond(draw, f, names, *operands):
    taken = functools.partial(f, names)
    return lax.cond(lax.iota(int, 1)[0] == 0, taken, lambda *a: taken(*a[::-1]), *operands)


TRANSFORMS = [vmap, vmap, named_vmap, shard_map, grad, jvp, jit, remat, scan, cond]


def stacked(transforms, seed, function):
    def apply(transform, seed, f, *args):  # a fresh generator, since JAX may trace twice
        return transform(random.Random(seed), f, *args)

    for level, transform in enumerate(transforms):
        function = functools.partial(apply, transform, f"{seed} {level}", function)

    def step(*operands):
        results = function((), *operands)
        return loss(results), results

    return quickly_compiled(jax.grad(step, (0, 1, 2), has_aux=True))


FIRST = int(os.environ.get("JAXNORM_SEED", 0))
STACKS = int(os.environ.get("JAXNORM_TRIALS", 400)) // 10  # each compiles for a second or more


@pytest.mark.parametrize("seed", range(FIRST, FIRST + STACKS))
def test_any_stack_matches_the_formula(seed):
    draw = random.Random(seed)
    norm = Norm(
        draw.choice(["batch", "batch", "group", "given"]), draw.choice([None, "silu", "relu"])
    )
    transforms = draw.sample(TRANSFORMS, draw.choice([2, 3]))
    # JAX cannot type a vmap's collectives in a checked shard_map.
    if named_vmap not in transforms and draw.random() < 0.7:
        transforms = [checked_shard_map if each is shard_map else each for each in transforms]
    print(norm, "inside", *(transform.__name__ for transform in transforms))
    implementation = draw.choice([None, None, "native", "xla"])
    # float64, so that third derivatives can be held tightly.
    with jax.enable_x64(True), jaxnorm.default_implementation(implementation):
        rng = np.random.default_rng(seed)
        operands = [rng.normal(0.3, 1, shape) for shape in [(8, 3, 8), (8,), (8, 3, 8)]]
        expected = stacked(transforms, seed, norm.formula)(*operands)
        assert_close(stacked(transforms, seed, norm.ours)(*operands), expected, 1e-9)
    if seed % 20 == 0:
        jax.clear_caches()
