"""What the reports have in common: they print as tables, in a terminal and in a notebook."""

import abc
import html
from collections.abc import Sequence


class Table(abc.ABC):
    @abc.abstractmethod
    def _table(self) -> Sequence[Sequence[str]]:
        """The heading, and then the rows."""

    @abc.abstractmethod
    def _summary(self) -> str: ...

    def __repr__(self) -> str:
        table = self._table()
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table]
        return "\n".join([*lines, self._summary()])

    def _repr_html_(self) -> str:
        def line(index: int, cells: Sequence[str]) -> str:
            tag = "td" if index else "th"
            opening = f'<{tag} style="text-align: left">'
            return "".join(f"{opening}{html.escape(cell)}</{tag}>" for cell in cells)

        lines = "".join(f"<tr>{line(*each)}</tr>" for each in enumerate(self._table()))
        summary = "<br>".join(map(html.escape, self._summary().splitlines()))
        return f"<table>{lines}</table><p>{summary}</p>"
