"""Forward and backward composed of the passes, with an exchange between devices in the middle."""

from collections.abc import Callable

from jaxnorm._core.options import Executor, Op, Options
from jaxnorm._core.roles import DATA, Arrays
from jaxnorm._plain import collectives, passes


def moments(execute: Executor, options: Options, arrays: Arrays) -> Arrays:
    local = execute("moments", options.replace(peers=None), arrays.only(*DATA))
    return collectives.merge(options.peers, local) if options.peers else local


def forward(execute: Executor, options: Options, arrays: Arrays) -> Arrays:
    arrays, results = passes.added(arrays)
    statistics = options.named("statistics", moments(execute, options, arrays))
    used = collectives.vary_like(arrays, statistics)
    results |= execute("apply", options.replace(peers=None), arrays | used)
    return results | statistics if options.statistics else results


def backward(
    execute: Executor,
    options: Options,
    arrays: Arrays,
    exchange: Callable[[Arrays], Arrays] | None,
) -> Arrays:
    """The gradients of "forward", or with no `exchange` of "apply", which has dmean and dvar too.

    `exchange` turns this device's small gradients into the totals over all that share its
    statistics. Any dmean and dvar among the arrays, which come from the caller's own use of the
    moments, are added to those totals.
    """
    operands = arrays.without("dmean", "dvar")
    sums = execute("backward_reduce", options, operands.without("dtotal"))
    gradients = sums if options.is_row_norm else passes.small_gradients(options, operands, sums)
    if exchange:
        gradients = exchange(gradients)
        totals = plus(gradients.only("dmean", "dvar"), arrays.only("dmean", "dvar"))
        operands |= collectives.vary_like(arrays, totals)
        gradients = gradients.without("dmean", "dvar")
    if arrays.pre_bias is not None:
        channels = passes.ungrouped(options, operands)
        dx_sum = passes.gain(options, channels) * sums.grad_sum
        if exchange:
            slope, shift = passes.correction(channels)
            dx_sum += slope * sums.deviation_sum + shift * passes.unmasked_count(arrays, dx_sum)
        gradients |= Arrays(dpre_bias=passes.sum_like(dx_sum, arrays.pre_bias))
    return gradients | execute("backward_apply", options, operands)


def plus(arrays: Arrays, addends: Arrays) -> Arrays:
    return arrays | addends.map(lambda role, addend: getattr(arrays, role) + addend)


def _backward_among_peers(execute: Executor, options: Options, arrays: Arrays) -> Arrays:
    """Here dmean and dvar are this device's share, so they join the one collective."""

    def exchange(own: Arrays) -> Arrays:
        assert options.peers
        own = plus(own, arrays.only("dmean", "dvar"))
        dmean, dvar = collectives.total(options.peers, own.dmean, own.dvar)
        return own | Arrays(dmean=dmean, dvar=dvar)

    alone = options.replace(peers=None)
    return backward(execute, alone, arrays.without("dmean", "dvar"), exchange)


def in_steps(execute: Executor, op: Op, options: Options, arrays: Arrays) -> Arrays:
    """Any operation, from an executor of the four passes that knows nothing of peers."""
    if op == "moments":
        return moments(execute, options, arrays)
    if op == "forward":
        return forward(execute, options, arrays)
    if op == "backward" and arrays.mean is None:
        arrays |= moments(execute, options, arrays)
    if op == "backward" and options.peers:
        return _backward_among_peers(execute, options, arrays)
    if op == "backward":
        return backward(execute, options, arrays, lambda own: own)
    return execute(op, options, arrays)


def one_pass(op: Op, options: Options, arrays: Arrays) -> Arrays:
    return getattr(passes, op)(options, arrays)


def plain(op: Op, options: Options, arrays: Arrays) -> Arrays:
    """Any operation, in plain JAX."""
    return in_steps(one_pass, op, options, arrays)
