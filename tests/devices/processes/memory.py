"""The CPU kernels leak nothing, and their scratch memory is a small fraction of x."""

import pathlib
import re

import jax
import jax.numpy as jnp

import jaxnorm


def resident(field):
    status = pathlib.Path("/proc/self/status").read_text()
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", status)[1])


def compiled_gradient(shape, axis, groups):
    def both_ways(x, scale):
        def norm(x, scale):
            if groups:
                return jaxnorm.group_norm(x, scale, num_groups=groups, axis=axis)
            return jaxnorm.batch_norm(x, scale, axis=axis, activation="relu")[0]

        y, pull_back = jax.vjp(norm, x, scale)
        return y, pull_back(x)

    args = jax.block_until_ready((jnp.ones(shape, jnp.bfloat16), jnp.ones(shape[axis])))
    compiled = jax.jit(both_ways).lower(*args).compile()
    return lambda: jax.block_until_ready(compiled(*args)), args[0].nbytes


for case in [
    ((32768, 1024), -1, None),
    ((1 << 25, 1), -1, None),
    ((4096, 1024, 8), 1, None),
    ((32768, 1024), -1, 2),
    ((2048, 4, 4, 1024), -1, 32),
]:
    step, size = compiled_gradient(*case)
    pathlib.Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = resident("VmRSS")
    results = step()
    scratch = resident("VmHWM") - before - 2 * size
    assert scratch < 0.1 * size, (case, scratch / size)
    del results, step

step, _ = compiled_gradient((8, 512, 32), -1, None)
for _ in range(1000):
    step()
before = resident("VmRSS")
for _ in range(10_000):
    step()
assert resident("VmRSS") - before < 2 << 20, resident("VmRSS") - before
print("flat")
