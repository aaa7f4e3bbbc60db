"""Every pool thread runs a kernel that asks the same pool for help. Waiting for it would hang."""

import os

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

import jaxnorm

if hasattr(os, "sched_setaffinity"):
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
jax.config.update("jax_num_cpu_devices", 16)


def loss(x):
    # Independent branches, which XLA runs side by side, between collectives that line devices up.
    for _ in range(2):
        x = sum(jaxnorm.group_norm(x * k, num_groups=k, activation="relu") for k in (1, 2, 4))
        x, _ = jaxnorm.batch_norm(x, axis_name="d")
    return jnp.sin(x[:, :8]).sum()


mesh = jax.sharding.Mesh(jax.devices(), ("d",))
step = jax.jit(jax.shard_map(jax.grad(loss), mesh=mesh, in_specs=P("d"), out_specs=P("d")))
x = np.random.default_rng(0).standard_normal((16, 4096, 32), np.float32)
first = np.asarray(step(x))
assert np.isfinite(first).all() and first.any()
for _ in range(25):
    np.testing.assert_array_equal(step(x), first)
print("finished")
