"""What `jax.export` needs to know of the kernels."""

import typing

import jax

from jaxnorm._core.options import Backend, Op


def export_checks() -> list[jax.export.DisabledSafetyCheck]:
    """The checks that `jax.export.export` must waive, as `disabled_checks`, to keep the kernels.

    JAX refuses custom calls whose stability it does not know. Ours are stable: every later release
    runs the program, in a process that has imported jaxnorm. For a process that has not, export
    under `default_implementation("xla")`, which needs no waiver.
    """
    waive = jax.export.DisabledSafetyCheck.custom_call
    return [waive(Backend.prefix + op) for op in typing.get_args(Op)]
