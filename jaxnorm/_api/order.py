"""Puts x's axes in the order that the kernels need: first those with statistics of their own.

XLA cancels these transposes against those that it puts around a convolution, and folds them into a
product.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxnorm._core.options import Options
from jaxnorm._core.roles import KINDS, Arrays, Kind
from jaxnorm._core.shapes import expanded


class Order(NamedTuple):
    axes: tuple[int, ...]  # counted from the end

    @classmethod
    def of(cls, options: Options, rank: int) -> "Order":
        covers_features = any(axis in options.reduced for axis in options.features)
        last = options.reduced if covers_features else (*options.reduced, *options.features)
        return cls(tuple(sorted(range(-rank, 0), key=lambda axis: axis in last)))

    @property
    def is_as_given(self) -> bool:
        return list(self.axes) == sorted(self.axes)

    def options(self, options: Options) -> Options:
        def moved(axes: tuple[int, ...]) -> tuple[int, ...]:
            return tuple(i for i, axis in enumerate(self.axes, -len(self.axes)) if axis in axes)

        return options.replace(
            features=moved(options.features),
            reduced=moved(options.reduced),
            transposed=not self.is_as_given,
        )

    def operands(self, options: Options, arrays: Arrays) -> Arrays:
        if self.is_as_given:
            return arrays
        return expanded(options, arrays).map(
            lambda role, a: a if KINDS[role] is Kind.SCALAR else jnp.transpose(a, self.axes)
        )

    def results(self, results: Arrays) -> Arrays:
        """The statistics lack the axes that moved past them."""
        back = tuple(map(int, np.argsort(self.axes)))
        return results | results.only("y", "total").map(lambda _, a: jnp.transpose(a, back))
