"""`explain`, and its report."""

import dataclasses
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend import core

from jaxnorm._api import notes
from jaxnorm._core import config, internals
from jaxnorm._core.internals import Kind
from jaxnorm._fuse import escapes, frameworks
from jaxnorm._fuse.rewrite import Goal, rewritten
from jaxnorm._fuse.table import Table
from jaxnorm._fuse.tracing import Trace
from jaxnorm._fuse.transform import checked_callable
from jaxnorm._kernels import loader


@dataclasses.dataclass(frozen=True)
class Row:
    """One norm.

    Attributes:
      where: the module's path, or the file and line of the call.
      shape, dtype: of its input, as one member of a `vmap` or one device of a `shard_map` sees it.
      kernels: whether it runs on jaxnorm's kernels, and not in plain JAX.
      reason: why it does not, or None.
      fused: what it takes in: "cast", "add", "pre-bias", "modulation", "residual", an activation,
        or "the gradient of the add" where only that can be fused.
      left: a neighbour that stays outside and why, or None.
      gain: what `fuse` would add, where it is missing; "kernels" for a norm that is not ours.
      folded: whether it has become part of the convolution or dense layer before it.
      not_folded: why it has not, if it is of a kind that can; or None.
      recomputed: whether `save_memory` has the backward compute its output again.
    """

    where: str
    shape: tuple[int, ...]
    dtype: str
    kernels: bool
    reason: str | None
    fused: tuple[str, ...]
    left: str | None
    gain: tuple[str, ...]
    folded: bool = False
    not_folded: str | None = None
    recomputed: bool = False


@dataclasses.dataclass(frozen=True)
class Miss:
    """Something that looks like a norm, and that `fuse` leaves as it is.

    Attributes:
      where: the layer's path, or the file and line.
      shape, dtype: of the array that it scales.
      reason: why it is left.
    """

    where: str
    shape: tuple[int, ...]
    dtype: str
    reason: str


_LOOKS_FOR = (
    "fuse looks for jaxnorm's and Flax's norm layers, and for any code that divides an array by "
    "the root of its variance or mean square, or of a stored variance, plus an epsilon."
)


def _input(row: Row | Miss) -> str:
    return f"{row.dtype}[{','.join(map(str, row.shape))}]"


def _runs_on(row: Row) -> str:
    return (
        "kernels" if row.kernels else str(row.reason) if row.folded else f"plain JAX: {row.reason}"
    )


class Report(Table, Sequence[Row]):
    """A `Row` for each norm, in the program's order. It prints as a table.

    Attributes:
      missed: a `Miss` for each thing that looks like a norm and is left as it is.
    """

    def __init__(self, rows: Sequence[Row], missed: Sequence[Miss]) -> None:
        self.rows, self.missed = tuple(rows), list(missed)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> Any:
        return self.rows[index]

    def _table(self) -> list[Sequence[str]]:
        """The heading and the rows, without the columns that are empty."""
        columns = {
            "norm": [row.where for row in self],
            "input": list(map(_input, self)),
            "runs on": list(map(_runs_on, self)),
            "fused": [", ".join(row.fused) for row in self],
            "fuse would add": [", ".join(row.gain) for row in self],
            "left": [row.left or "" for row in self],
            "not folded": [row.not_folded or "" for row in self],
            "output": ["recomputed" * row.recomputed for row in self],
        }
        for miss in self.missed:
            cells = {"norm": miss.where, "input": _input(miss), "runs on": f"missed: {miss.reason}"}
            columns = {name: [*column, cells.get(name, "")] for name, column in columns.items()}
        return list(
            zip(*([name, *cells] for name, cells in columns.items() if any(cells)), strict=True)
        )

    def _summary(self) -> str:
        kernels, fused = sum(row.kernels for row in self), sum(bool(row.fused) for row in self)
        summary = f"Norms: {len(self)}. On the kernels: {kernels}. With neighbours fused: {fused}."
        if folded := sum(row.folded for row in self):
            summary += f" Folded: {folded}."
        if self.missed:
            summary += f" Missed: {len(self.missed)}."
        if not self.rows:
            summary += f" {_LOOKS_FOR}"
        gains = sum(bool(row.gain) for row in self)
        return f"{summary} Would gain from jaxnorm.fuse: {gains}." if gains else summary


def _occurrences(
    jaxpr: core.Jaxpr, calls: tuple[int, ...] = (), inside: str | None = None
) -> Iterator[tuple[Any, int, str | None]]:
    """For each equation of a norm: the calls that lead to it, its note, and what hides it.

    The notes alone would not do: JAX traces a `scan` twice at times, and a `jit` once for all.
    """
    for eqn in jaxpr.eqns:
        if internals.is_in_backward(eqn):
            continue
        if (index := notes.index_of(eqn)) is not None:
            yield calls, index, inside
            continue
        kind = internals.kind(eqn)
        path = (*calls, id(eqn)) if kind is Kind.JIT else calls
        for body in internals.bodies(eqn):
            if internals.is_rewritable(eqn):
                yield from _occurrences(body, path, inside)
                continue
            # Only to find the norms that are written out in it.
            found = rewritten(body, Goal(config.requested(None), on_gpu=False))
            has_rule = kind in (Kind.CUSTOM_JVP, Kind.CUSTOM_VJP)
            why = "which has a custom derivative" if has_rule else "which jaxnorm does not know"
            yield from _occurrences(found, path, inside or f"{internals.name(eqn)}, {why}")


def _platform_obstacle() -> str | None:
    platform = loader.default_platform()
    if platform != "cpu" and not (platform == "gpu" and loader.cuda_devices()):
        return f"there are no kernels for this {platform.upper()}"
    try:
        loader.load("cpu" if platform == "cpu" else "cuda")
    except loader.UnavailableError as error:
        return str(error)
    return None


def _row(
    note: notes.Note, inside: str | None, has_kernel: bool, platform_obstacle: str | None
) -> Row:
    reason, taken, left = note.obstacle or platform_obstacle, note.taken or (), note.left
    if inside and note.foreign == notes.WRITTEN_OUT:
        return Row(
            note.where, note.shape, note.dtype, False, f"it is inside {inside}", (), None, ()
        )
    if reason:
        taken, left = (), None
    elif inside:
        taken, left = (), f"not fused: it is inside {inside}"
    elif note.taken is None and note.given is not None:
        left = "not fused: its gradient is taken before fuse can see it"
    given = note.given or ()
    fused, gain = ((*given, *taken), ()) if note.under_fuse else (given, taken)
    is_folded = bool(note.folded and not inside)
    if note.is_given and not (reason or has_kernel):
        reason = "its statistics are given, so it takes the kernels only under a gradient"
    if not note.under_fuse:
        if note.foreign:
            reason, gain = note.foreign, gain if reason else ("kernels", *gain)
        gain += ("folding",) * is_folded
        return Row(note.where, note.shape, note.dtype, not reason, reason, fused, left, gain)
    reason = f"folded into {note.folded}" if is_folded else reason
    row = Row(note.where, note.shape, note.dtype, not reason, reason, fused, left, gain, is_folded)
    return dataclasses.replace(row, not_folded=note.not_folded, recomputed=note.recomputed)


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Says of each norm in `fn(*args, **kwargs)` where it runs, and what is fused into it.

    It traces `fn` and runs nothing, so a `jax.ShapeDtypeStruct` can stand for any array, and NNX
    modules among the arguments keep their state. Without `fuse`, it says what that would gain.

    Raises:
      TypeError: `fn` is not callable.
    """
    checked_callable(fn)
    if inspect.ismethod(fn):  # so that an NNX module is among the leaves
        fn = jax.tree_util.Partial(fn.__func__, fn.__self__)
    leaves, structure = jax.tree.flatten((fn, args, kwargs))
    abstract = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, jax.ShapeDtypeStruct)}

    def run(values: dict[int, jax.Array]) -> Any:
        # Rebuilt within the trace, NNX modules are copies that may be updated there.
        fn, args, kwargs = jax.tree.unflatten(
            structure, [values.get(*each) for each in enumerate(leaves)]
        )
        return fn(*args, **kwargs)

    collected = notes.Notes()
    holders = escapes.holders(fn, args, kwargs, frameworks.hidden_state())
    with notes.collecting(collected):
        trace = Trace(fn, run, (args, kwargs), abstract)
        if trace.has_escapes:  # such as a Keras model's variables, which would hold tracers
            for holder in holders:
                holder.restore(holder.contents)
        # For the norms that no fuse has seen, the rewriting notes what one would do.
        fused = {i: dataclasses.replace(n) for i, n in enumerate(collected) if n.under_fuse}
        goal = Goal(config.requested(None), bool(loader.is_for_gpu(trace.program.consts)))
        program = rewritten(trace.program, goal)
        found = dict.fromkeys(_occurrences(program.jaxpr))
    obstacle = _platform_obstacle()
    eqns = (each for eqn in program.jaxpr.eqns for each in internals.all_equations(eqn))
    called = {notes.index_of(eqn) for eqn in eqns if internals.kind(eqn) is Kind.KERNEL}
    seen = [(fused.get(i, collected[i]), inside, i in called) for _, i, inside in found]
    return Report(
        [_row(*each, obstacle) for each in seen if not each[0].missed],
        [Miss(note.where, note.shape, note.dtype, note.missed) for note, *_ in seen if note.missed],
    )
