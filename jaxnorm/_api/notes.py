"""What is known of each norm while `explain` traces. Nothing is kept at any other time."""

import contextlib
import dataclasses
import pathlib
import re
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend import core

from jaxnorm._api import paths
from jaxnorm._core import internals


@dataclasses.dataclass
class Note:
    where: str
    shape: tuple[int, ...]
    dtype: str
    obstacle: str | None  # why it is plain JAX on any platform
    given: tuple[str, ...] | None  # what the caller fused; None for `moments`, which fuses nothing
    foreign: str | None  # why only `fuse` puts it on the kernels
    under_fuse: bool
    taken: tuple[str, ...] | None = None  # None until a rewriting has seen it
    left: str | None = None
    is_given: bool = False  # its statistics are, so that it takes the kernels only under a gradient
    folded: str | None = None  # into what
    not_folded: str | None = None
    recomputed: bool = False
    missed: str | None = None  # why it is no norm, though it looks like one


class Notes(list[Note]):
    """Equal only to itself, so that `jit` traces everything again for each report."""

    __hash__ = object.__hash__  # type: ignore[assignment]
    __eq__ = object.__eq__


WRITTEN_OUT = "written out by hand"
AFFINE = ("scale", "bias")  # the names of neighbours that would be a layer's own parameters
collecting = jax.make_user_context(None)
_fusing = jax.make_user_context(False)


def fusing() -> contextlib.AbstractContextManager[None]:
    return _fusing(True)


def _where(layer: Any) -> str:
    """The module's path, or else the user's line."""
    keras_path = None if hasattr(layer, "scope") else getattr(layer, "path", None)
    if isinstance(keras_path, str):
        return keras_path
    if layer is not None and (path := paths.of(layer)):
        return "/".join(path)
    libraries = ("jaxnorm", "jax", "flax", "equinox", "keras", "contextlib")
    user = next(
        f for f in paths.callers() if f.f_globals.get("__name__", "").split(".")[0] not in libraries
    )
    return f"{pathlib.Path(user.f_code.co_filename).name}:{user.f_lineno}"


@contextlib.contextmanager
def noted(
    layer: Any,
    x: Any,
    obstacle: str | None,
    given: tuple[str, ...] | None = (),
    is_given: bool = False,
) -> Iterator[None]:
    """Names the equations within after a new note. Only while `collecting`."""
    notes, where = collecting.value, _where(getattr(layer, "original", layer))
    foreign = "Flax's own layer" if getattr(layer, "is_swapped_by_fuse", False) else None
    notes.append(
        Note(
            where, x.shape, str(x.dtype), obstacle, given, foreign, _fusing.value, is_given=is_given
        )
    )
    with jax.named_scope(f"jaxnorm#{len(notes) - 1}"):
        yield


def written_out(
    eqns: list[core.JaxprEqn], shape: tuple[int, ...], dtype: Any, is_given: bool
) -> list[core.JaxprEqn]:
    """Names the equations that stand for a norm's arithmetic after a new note, if `collecting`."""
    if (notes := collecting.value) is None:
        return eqns
    note = Note(_place(eqns[0]), shape, str(dtype), None, (), WRITTEN_OUT, _fusing.value)
    notes.append(dataclasses.replace(note, is_given=is_given))
    return [internals.in_scope(eqn, f"jaxnorm#{len(notes) - 1}") for eqn in eqns]


def missed(root: core.JaxprEqn, x: Any, cause: str) -> core.JaxprEqn:
    """The same for the root of something that only looks like a norm."""
    (root,) = written_out([root], x.shape, x.dtype, False)
    collecting.value[-1].missed = cause
    return root


def _place(eqn: core.JaxprEqn) -> str:
    """The named scopes, which frameworks make of their layers' paths, or else the line."""
    scopes = re.sub(r"\w+\(|\)", "", internals.scopes(eqn)).split("/")
    path = "/".join(each for each in scopes if each and not each.startswith("jaxnorm"))
    line = re.search(r"[^/]*?:\d+", internals.source_line(eqn))
    return path or (line[0] if line else "unknown")


def left_to_flax(layer: Any, cause: str, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    if collecting.value is None:
        return call(*args, **kwargs)
    with noted(layer, args[0] if args else kwargs["x"], f"Flax's own layer: {cause}"):
        return call(*args, **kwargs)


def index_of(eqn: core.JaxprEqn) -> int | None:
    found = re.findall(r"jaxnorm#(\d+)", internals.scopes(eqn))
    return int(found[-1]) if found else None


def _note_of(norm: core.JaxprEqn) -> Note | None:
    index = None if collecting.value is None else index_of(norm)
    return None if index is None else collecting.value[index]


def record_fusion(norm: core.JaxprEqn, taken: tuple[str, ...], left: str | None) -> None:
    if note := _note_of(norm):
        if note.foreign == WRITTEN_OUT:  # they are its own
            taken = tuple(name for name in taken if name not in AFFINE)
        names = ("modulation" if name in AFFINE else name for name in taken)
        note.taken, note.left = tuple(dict.fromkeys((*(note.taken or ()), *names))), left


def record_taken(norm: core.JaxprEqn, name: str) -> None:
    if note := _note_of(norm):
        note.taken = (*(note.taken or ()), name)


def record_left(norm: core.JaxprEqn, left: str | None) -> None:
    if left and (note := _note_of(norm)) and left not in (note.left or ""):
        note.left = f"{note.left}; {left}" if note.left else left


def record_folding(norm: core.JaxprEqn, into: str | None, cause: str | None) -> None:
    if note := _note_of(norm):
        note.folded, note.not_folded = into, cause


def record_recomputation(norm: core.JaxprEqn) -> None:
    if note := _note_of(norm):
        note.recomputed = True
