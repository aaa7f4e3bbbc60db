"""Tells which kind of norm some arithmetic is, and in which shape the kernels should get its x."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxnorm._fuse import layouts
from jaxnorm._fuse.layouts import Layout, Run


class Frame(NamedTuple):
    layout: Layout
    features: tuple[int, ...]  # these four as in `Options`
    reduced: tuple[int, ...]
    group: int = 1
    transposed: bool = False

    @property
    def has_channel_statistics(self) -> bool:
        return self.group == 1 and self.features[-1] not in self.reduced

    @property
    def statistics(self) -> Layout:
        return tuple(
            a for i, a in enumerate(self.layout, -len(self.layout)) if i not in self.reduced
        )


class _Axes(NamedTuple):
    """Those of one shape of x. An axis of size 1 is in none of these."""

    layout: Layout
    kept: list[int]
    reduced: list[int]
    grouped: dict[int, Any]  # with the size of a group
    scaled: set[int]


def choose(
    views: Sequence[Layout],
    covered: Sequence[Run],
    scaled: Sequence[Run] | None,
    centered: bool,
    is_frozen: bool = False,
) -> Frame | None:
    """Chooses among `views`, x's shapes in the program's order. The choice affects only speed.

    `covered` are the runs of x that a statistic covers, and `scaled` those along which the scale
    or bias changes, if there is one.
    """
    sorted_axes = (_sorted(layout, covered, scaled or ()) for layout in views)
    options = [axes for axes in sorted_axes if axes]
    for axes in options if centered else ():
        for axis, size in axes.grouped.items():
            # Else it is a layer norm of each attention head, which share their scale.
            outer = axes.layout[axis][0]
            if axes.reduced or layouts.is_within(outer, layouts.joined(scaled or ())):
                return _of_channels(axes, axis, size)
    options = [axes for axes in options if not axes.grouped]
    if not options:
        return None
    # The first shape is a convolution's, and the last is the one that a row's neighbours have.
    axes = min(options, key=lambda axes: len(axes.kept))
    along = [axis for axis in axes.reduced if axis in axes.scaled]
    has_samples = 0 in axes.reduced and len(axes.kept) == 1
    if is_frozen or (centered and has_samples and (not along or axes.scaled & {*axes.kept})):
        return _of_channels(axes, axes.kept[-1], 1) if axes.kept else None
    last = options[-1]
    if centered and len(last.reduced) > 1 and len(own := last.scaled & {*last.reduced}) == 1:
        return _of_channels(last, min(own), layouts.shape_of(last.layout)[min(own)])
    is_bare = scaled is None and (len(last.reduced) == 1 or _is_trailing(last))
    if centered and axes.kept and not along and not is_bare:
        return _of_channels(last, last.kept[-1], 1)
    return _of_rows(next((each for each in options[::-1] if _is_trailing(each)), last))


def _sorted(layout: Layout, covered: Sequence[Run], scaled: Sequence[Run]) -> _Axes | None:
    """None if an axis is neither kept nor reduced, nor the one that is cut into groups."""
    axes = _Axes(layouts.cut(layout, [*covered, *scaled]), [], [], {}, set())
    for i, axis in enumerate(axes.layout):
        flags = [layouts.is_within(run, covered) for run in axis]
        if flags != sorted(flags):
            return None
        if len(set(flags)) == 2:
            (axes.grouped[i],) = layouts.shape_of((axis[flags.index(True) :],))
        elif flags:
            (axes.reduced if flags[0] else axes.kept).append(i)
        if any(layouts.is_within(run, scaled) for run in axis):
            axes.scaled.add(i)
    return axes if len(axes.grouped) <= 1 else None


def _is_trailing(axes: _Axes) -> bool:
    return max(axes.kept, default=-1) < min(axes.reduced, default=len(axes.layout))


def _with_leading(axes: _Axes, leading: Sequence[int]) -> tuple[list[int], Layout]:
    order = [*leading, *(i for i in range(len(axes.layout)) if i not in leading)]
    return order, tuple(axes.layout[i] for i in order)


def _of_channels(axes: _Axes, channels: int, group: int) -> Frame:
    leading = [axis for axis in axes.kept if axis != channels]
    order, layout = _with_leading(axes, leading)
    axis = order.index(channels) - len(order)
    reduced = tuple(i for i in range(len(leading) - len(order), 0) if i != axis)
    return Frame(layout, (axis,), reduced, group)


def _of_rows(axes: _Axes) -> Frame | None:
    if not axes.reduced:
        return None
    leading = sorted({*axes.kept, *range(axes.reduced[0])})
    order, layout = _with_leading(axes, leading)
    reduced = tuple(range(len(leading) - len(order), 0))
    return Frame(layout, reduced, reduced, transposed=not _is_trailing(axes))
