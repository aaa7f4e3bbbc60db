"""Where a layer is in its model."""

import inspect
import sys
from types import FrameType
from typing import Any


def callers() -> list[FrameType]:
    """From the innermost on."""
    frames = [inspect.currentframe()]
    while frames[-1]:
        frames.append(frames[-1].f_back)
    return list(filter(None, frames))


def of(layer: Any) -> tuple[str, ...]:
    """The names that lead to a Flax layer which is being called; none if it is the whole model."""
    if scope := getattr(layer, "scope", None):
        return tuple(scope.path)
    if nnx := sys.modules.get("flax.nnx"):
        # An NNX module does not know its path, but the outermost first argument does.
        for frame in reversed(callers()):
            if isinstance(root := next(iter(frame.f_locals.values()), None), nnx.Module):
                for path, node in nnx.iter_graph(root):
                    if node is layer and path:
                        return tuple(map(str, path))
    return ()
