"""Opens the small `jit` functions that hold a root, such as `jnp.std` and `jax.nn.standardize`.

A norm is then whole in one jaxpr, and its neighbours are in sight.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
from jax.extend import core

from jaxnorm._core import internals
from jaxnorm._core.internals import Kind
from jaxnorm._fuse import recogniser, replacement

_MOST_EQUATIONS = 64
_HEAVY = (Kind.PRODUCT, Kind.CONVOLUTION, Kind.NORM, Kind.KERNEL)


def _is_small_norm(eqn: core.JaxprEqn) -> bool:
    if internals.kind(eqn) is not Kind.JIT or eqn.effects:
        return False
    if len(next(internals.bodies(eqn)).eqns) > _MOST_EQUATIONS:
        return False
    eqns = list(internals.all_equations(eqn))
    return (
        len(eqns) <= _MOST_EQUATIONS
        and any(map(recogniser.may_be_root, eqns))
        and not internals.donates(eqn)
        and all(
            internals.shares_context(each, eqn)
            and internals.kind(each) not in _HEAVY
            and (internals.kind(each) is Kind.JIT or not internals.is_rewritable(each))
            for each in eqns
        )
        # Its scopes would be lost, and ours tell where plain JAX was asked for.
        and not any("jaxnorm" in internals.scopes(each) for each in eqns[1:])
    )


def opened(eqns: Iterable[core.JaxprEqn]) -> Iterator[core.JaxprEqn]:
    for eqn in eqns:
        yield from _contents(eqn) if _is_small_norm(eqn) else [eqn]


def _contents(eqn: core.JaxprEqn) -> Iterable[core.JaxprEqn]:
    program = internals.called(eqn)

    def call(value: Callable[[Any], jax.Array]) -> list[jax.Array]:
        return core.jaxpr_as_fun(program)(*map(value, eqn.invars))

    try:
        return opened(replacement.spliced(eqn, call, eqn.invars, eqn.outvars))
    except replacement.UnfitError:
        return [eqn]
