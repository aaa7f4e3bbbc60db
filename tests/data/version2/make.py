"""Wrote this folder's files, with the first release that had row kernels. Never run it again.

JAX_TRACEBACK_IN_LOCATIONS_LIMIT=0 python make.py
"""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxnorm


def loss(x, residual, scale, rows, mask):
    """Calls every target on rows, with every operand that a target takes there."""
    y, total = jaxnorm.add_layer_norm(x, residual, scale, rows, mask=mask)
    y = jaxnorm.rms_norm(y, rows, scale, residual=total, activation="silu")
    y = jaxnorm.group_norm(y.reshape(-1, 2, 16), scale, num_groups=4).reshape(x.shape)

    # Along a named axis a direction is two calls.
    @jax.shard_map(mesh=jax.make_mesh((1,), ("d",)), in_specs=jax.P(), out_specs=jax.P())
    def split(y, residual, scale, mask):
        y = jax.lax.pcast(y, "d", to="varying")
        options = {"mask": mask, "residual": residual, "activation": "silu", "axis_name": "d"}
        return jax.lax.psum(sum(jaxnorm.add_layer_norm(y, y * y, scale, scale, **options)), "d")

    return jnp.sum(split(y, residual, scale, mask) * residual)


def main():
    folder, random = Path(__file__).parent, np.random.default_rng(0)
    shapes = {"x": (2, 20, 16), "residual": (2, 20, 16), "scale": (16,), "rows": (2, 16)}
    inputs = {name: random.normal(size=s).astype(np.float32) for name, s in shapes.items()}
    inputs["mask"] = random.random(shapes["x"]) < 0.8
    step = jax.jit(jax.value_and_grad(loss, (0, 1, 2, 3)))
    ops = ("forward", "backward", "moments", "apply", "backward_reduce", "backward_apply")
    allowed = [jax.export.DisabledSafetyCheck.custom_call(f"jaxnorm_{op}") for op in ops]
    with jaxnorm.default_implementation("native"):
        for platform in ("cpu", "cuda"):
            export = jax.export.export(step, platforms=[platform], disabled_checks=allowed)
            (folder / f"step.{platform}.bin").write_bytes(export(*inputs.values()).serialize())
    with jaxnorm.default_implementation("xla"):
        results = jax.tree.leaves(step(*inputs.values()))
    np.savez(folder / "arrays.npz", **inputs, **{f"result{i}": v for i, v in enumerate(results)})


if __name__ == "__main__":
    main()
