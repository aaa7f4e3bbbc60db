"""Wrote this folder's files, with the first release whose programs hold no instruction set or tier.

Never run it again. JAX_TRACEBACK_IN_LOCATIONS_LIMIT=0 python make.py
"""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxnorm


def loss(x, residual, scale, rows, mask):
    """Calls every target. On a GPU the first norm's backward writes over its dy."""
    y, _ = jaxnorm.batch_norm(x, scale, scale, activation="relu")
    y = y @ (jnp.eye(16) + jnp.eye(16, k=1))
    y = jaxnorm.group_norm(y, rows, rows, num_groups=4, pre_bias=rows, mask=mask, activation="silu")
    batch = jaxnorm.moments(y, mask=mask)
    y = jaxnorm.normalize(y, batch.mean, batch.var, scale, residual=residual, activation="relu")
    y, total = jaxnorm.add_layer_norm(y, residual, scale, rows)
    return jnp.sum(jaxnorm.rms_norm(y, scale, residual=total, activation="silu") * residual)


def main():
    folder, random = Path(__file__).parent, np.random.default_rng(0)
    shapes = {"x": (2, 20, 16), "residual": (2, 20, 16), "scale": (16,), "rows": (2, 16)}
    inputs = {name: random.normal(size=s).astype(np.float32) for name, s in shapes.items()}
    inputs["mask"] = random.random((2, 20, 1)) < 0.8
    step = jax.jit(jax.value_and_grad(loss, (0, 1, 2, 3)))
    allowed = jaxnorm.export_checks()
    with jaxnorm.default_implementation("native"):
        for platform in ("cpu", "cuda"):
            export = jax.export.export(step, platforms=[platform], disabled_checks=allowed)
            (folder / f"step.{platform}.bin").write_bytes(export(*inputs.values()).serialize())
    with jaxnorm.default_implementation("xla"):
        results = jax.tree.leaves(step(*inputs.values()))
    np.savez(folder / "arrays.npz", **inputs, **{f"result{i}": v for i, v in enumerate(results)})


if __name__ == "__main__":
    main()
