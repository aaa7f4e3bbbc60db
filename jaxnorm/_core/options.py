"""Everything about a call but its arrays."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from jaxnorm._core.activations import Activation
from jaxnorm._core.roles import Arrays

# In the order of Op in xla_ffi/call.h.
Op = Literal["forward", "backward", "moments", "apply", "backward_reduce", "backward_apply"]
Implementation = Literal["native", "xla"]


class Peers(NamedTuple):
    """The devices, or `vmap` lanes, that pool their statistics with this one."""

    names: tuple[Hashable, ...]
    groups: tuple[tuple[int, ...], ...] | None = None

    @property
    def mesh_names(self) -> tuple[Hashable, ...]:
        """The names that are not a `vmap`'s."""
        manual = jax.sharding.get_abstract_mesh().manual_axes
        return tuple(name for name in self.names if name in manual)


class Card(NamedTuple):
    """What the choice of a route depends on in a GPU."""

    architecture: int  # 90 for compute capability 9.0
    compiler: tuple[int, ...] = (0, 10)  # the version of JAX, whose XLA it is


@dataclasses.dataclass(frozen=True)
class Backend:
    """A set of FFI targets, one for each operation."""

    platform: str
    prefix: str = "jaxnorm_"
    # (operation's ordinal, x's item size, *Shape of xla_ffi/call.h) -> bytes
    workspace_bytes: Callable[..., int] | None = None
    card: Card | None = None  # None on a CPU


@dataclasses.dataclass(frozen=True, repr=False)
class Options:
    features: tuple[int, ...]  # the axes of scale and bias
    reduced: tuple[int, ...]  # the axes that one statistic covers whole
    dtype: np.dtype  # of y
    group: int = 1  # channels that share a statistic
    centered: bool = True  # False for RMS norm, whose mean is zero
    few_positions: bool = False  # so few in a group norm that the row kernels are faster
    transposed: bool = False  # x's axes were moved only to make rows of them
    statistics: bool = True  # the forward returns them; on rows the backward can do without
    epsilon: float = 0.0  # unless the arrays hold one
    activation: Activation | None = None
    peers: Peers | None = None
    implementation: Implementation | None = None
    returns_x: bool = False  # as the total, whose gradient the backward then adds to dx
    # Names for a checkpoint's policy, each with what the backward keeps: "x" or "statistics".
    saved_as: tuple[tuple[str, str], ...] = ()
    signs: bool = False  # the forward also returns the activation's signs
    dresidual: np.dtype | None = None  # the backward also returns it, in this type

    @property
    def axis(self) -> int:
        """That of the channels, which groups divide."""
        return self.features[-1]

    @property
    def is_row_norm(self) -> bool:
        """Layer or RMS norm, whose statistics cover the features."""
        return self.axis in self.reduced

    def uses_row_kernels(self, op: Op) -> bool:
        return self.is_row_norm or (self.few_positions and op in ("forward", "backward"))

    def named(self, kept: str, arrays: Arrays) -> Arrays:
        for name in (name for what, name in self.saved_as if what == kept):
            arrays = checkpoint_name(arrays, name)
        return arrays

    def replace(self, **changes: Any) -> "Options":
        return dataclasses.replace(self, **changes)

    def __repr__(self) -> str:
        """Only what is set, since a jaxpr prints it in every norm's equation."""
        fields = ((f, getattr(self, f.name)) for f in dataclasses.fields(self))
        return ", ".join(f"{f.name}={value}" for f, value in fields if value is not f.default)


# Carries out one operation: in plain JAX, on a kernel, or on every device of a mesh.
Executor = Callable[[Op, Options, Arrays], Arrays]
