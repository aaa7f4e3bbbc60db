"""Ghost batch norm, in which each run of consecutive samples has statistics of its own.

To the kernels the runs are only one more leading axis, as a `vmap`'s members are.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxnorm._api import checks
from jaxnorm._api.moments import Moments
from jaxnorm._core.options import Options, Peers
from jaxnorm._core.primitives import inline_jit
from jaxnorm._core.roles import KINDS, Arrays, Kind
from jaxnorm._core.shapes import Shape, expanded
from jaxnorm._core.sharding import merge_axis, split_axis
from jaxnorm._plain import collectives
from jaxnorm._plain.statistics import divisor, pool_along


class Runs(NamedTuple):
    size: int  # of a run's part on one device
    devices: int = 1  # that share a run
    peers: Peers | None = None  # all that share the batch

    @classmethod
    def of(cls, virtual_batch_size: Any, shape: Shape, peers: Peers | None) -> "Runs":
        size, batch = checks.integer(virtual_batch_size, "virtual_batch_size"), shape[0]
        if size > 0 and batch % size == 0:
            return cls(size, 1, peers)
        members = [len(group) for group in _groups(peers)] if peers else [1]
        if size > 0 and size % batch == 0 and not any(n % (size // batch) for n in members):
            return cls(batch, size // batch, peers)
        among = ", or be a multiple of it that divides the batch of all the devices" * bool(peers)
        raise ValueError(
            f"virtual_batch_size must be positive and divide the batch of {batch}{among}, "
            f"got {size}. Pad the batch and pass a mask."
        )

    @property
    def sharing(self) -> Peers | None:
        """The devices that hold parts of this one's run."""
        if not self.peers or self.devices == 1:
            return None
        starts = ((g, i) for g in _groups(self.peers) for i in range(0, len(g), self.devices))
        return Peers(self.peers.names, tuple(g[i : i + self.devices] for g, i in starts))

    def operands(self, options: Options, arrays: Arrays) -> Arrays:
        def split(role: str, array: jax.Array) -> jax.Array:
            if KINDS[role] is Kind.SCALAR:
                return array
            return split_axis(array, 0, 1 if array.shape[0] == 1 else self.size)

        return expanded(options, arrays).map(split)

    def results(self, results: Arrays) -> Arrays:
        return results | results.only("y").map(lambda _, y: merge_axis(y, 0))


def _groups(peers: Peers) -> tuple[tuple[int, ...], ...]:
    return peers.groups or (tuple(range(lax.axis_size(peers.names))),)


@inline_jit(0, 2)
def average(runs: Runs, parts: Moments, unbiased: bool = False) -> Moments:
    """Of the means and of the variances along axis 0. An empty part does not count.

    If `unbiased`, correcting the result by its count gives the average of the corrected variances.
    """
    count, mean, var = parts
    filled, spread = count > 0, count > (1 if unbiased else 0)
    var = var * (count / divisor(count - 1)) if unbiased else var
    terms = [count / runs.devices, filled, jnp.where(filled, mean, 0)]
    terms += [spread, jnp.where(spread, var, 0)]
    sums = [term.sum(0, dtype=count.dtype if term.dtype == bool else None) for term in terms]
    count, means, mean, variances, var = (
        collectives.total(runs.peers, *sums) if runs.peers else sums
    )
    mean, var = mean / divisor(means).astype(mean.dtype), var / divisor(variances)
    if not unbiased:
        return Moments(count, mean, var)
    count = jnp.where(variances > 0, count, jnp.minimum(count, 1))
    return Moments(count, mean, var * (divisor(count - 1) / divisor(count)))


@inline_jit(0)
def pooled(runs: Runs, parts: Moments) -> Moments:
    """The moments of all the parts' values together."""
    whole = pool_along(Arrays(count=parts.count / runs.devices, mean=parts.mean, var=parts.var), 0)
    whole = collectives.merge(runs.peers, whole) if runs.peers else whole
    return Moments(whole.count, whole.mean, whole.var)
