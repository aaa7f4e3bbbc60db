"""`python -m jaxnorm`: describes the installation, and checks its kernels against plain JAX."""

import functools
import importlib.metadata
import itertools
import platform
import sys

import jax
import jax.numpy as jnp
import numpy as np

import jaxnorm
from jaxnorm._core.options import Implementation
from jaxnorm._kernels import loader

# Relative to a result's largest element. In half types the two may round to neighbours.
_TOLERANCES = {"float32": 2e-5, "bfloat16": 2**-7, "float16": 2**-10}


@functools.partial(jax.jit, static_argnums=(2, 3))
def _results(
    x: jax.Array, scale: jax.Array, axis: int, implementation: Implementation
) -> list[jax.Array]:
    """Outputs and gradients of calls that between them reach every kernel operation."""

    def norms(inputs: list[jax.Array], scale: jax.Array) -> list[jax.Array]:
        x, other, third, rows, stream = inputs
        with jaxnorm.default_implementation(implementation):
            _, mean, var = jax.lax.stop_gradient(jaxnorm.moments(third, axis=axis))
            return [
                jaxnorm.batch_norm(x, scale, scale, axis=axis)[0],
                jaxnorm.group_norm(other, scale, num_groups=4, axis=axis, activation="silu"),
                jaxnorm.normalize(third, mean, var, scale, axis=axis),
                jaxnorm.layer_norm(rows, scale, scale),
                *jaxnorm.add_rms_norm(stream, jnp.flip(stream, 0), scale),
            ]

    outputs, pull_back = jax.vjp(norms, [x] * 5, scale)
    return jax.tree.leaves((outputs, pull_back([jnp.flip(x)] * len(outputs))))


def _worst_error(device: jax.Device) -> float:
    """The largest difference from the "xla" implementation, as a multiple of the tolerance."""
    rng, errors = np.random.default_rng(0), []
    for (dtype, tolerance), axis in itertools.product(_TOLERANCES.items(), (1, -1)):
        x = rng.normal(1, 2, (4, 24, 40, 24)).astype(jnp.dtype(dtype))
        operands = jax.device_put((x, rng.normal(1, 0.2, 24).astype(np.float32)), device)
        native, reference = (_results(*operands, axis, name) for name in ("native", "xla"))
        for found, right in zip(native, reference, strict=True):
            found, right = np.asarray(found, np.float64), np.asarray(right, np.float64)
            errors.append(np.abs(found - right).max() / np.abs(right).max() / tolerance)
    return float(np.max(errors))


def _check(name: str, device: jax.Device) -> bool:
    try:
        loader.load(name)
        error = _worst_error(device)
    except (RuntimeError, ValueError) as failure:
        print(f"{name} kernels: FAILED: {failure}")
        return False
    verdict = "ok" if error <= 1 else "MISMATCH"
    print(f"{name} kernels: {verdict} (largest error {error:.2f} of the tolerance)")
    return error <= 1


def main() -> int:
    for package in ("jaxnorm", "jax", "jaxlib", "flax"):
        found = next(iter(importlib.metadata.distributions(name=package)), None)
        print(f"{package}: {found.version if found else 'not installed'}")
    print(f"python: {platform.python_version()} on {platform.platform()}")
    print(f"devices: {', '.join(f'{d} ({d.device_kind})' for d in jax.devices())}")

    passed = _check("cpu", jax.devices("cpu")[0])
    if passed:
        names = loader.instruction_sets()
        print(f"instruction set: {loader.module('cpu').instruction_set()}, of {names}")
    if gpus := loader.cuda_devices():
        return int(not (_check("cuda", gpus[0]) and passed))
    try:
        loader.module("cuda")
        print("cuda kernels: loaded, but JAX sees no GPU. If there is one, install jax[cuda13].")
    except loader.UnavailableError as error:
        print(f"cuda kernels: not loaded: {error}")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
