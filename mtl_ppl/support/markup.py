"""Render the summary of a result as text for a terminal, or as HTML for a notebook."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from html import escape
from typing import NamedTuple

import pandas as pd

# Notebooks would otherwise typeset whatever stands between two dollar signs in a name.
_OPENING = '<div class="tex2jax_ignore mathjax_ignore">'


class Summary(NamedTuple):
    """What a result prints: a heading, a table and notes.

    All of it is plain text. It may hold names from the user's data, so the HTML is escaped.
    """

    heading: Sequence[str]  # a title, then any other lines
    table: pd.DataFrame | None = None
    rest: str = ""  # a line under the table that says what it leaves out
    notes: Sequence[str] = ()
    prose: str | None = None  # the name of the table's last column, if it is left-aligned text

    def text(self) -> str:
        lines = []
        if self.table is not None and self.prose is None:
            lines = self.table.to_string().splitlines()
        elif self.table is not None:
            left = self.table.drop(columns=self.prose).to_string().splitlines()
            lines = list(map("{}  {}".format, left, [self.prose, *self.table[self.prose]]))
        if self.rest:
            lines.append(self.rest)
        sections = self.heading, lines, self.notes
        return "\n\n".join("\n".join(map(str.rstrip, section)) for section in sections if section)

    def html(self) -> str:
        title, *lines = map(escape, self.heading)
        table = "" if self.table is None else self.table.to_html(escape=True, border=0)
        above = _paragraph([f"<strong>{title}</strong>", *lines])
        below = _paragraph([escape(line) for line in (self.rest, *self.notes) if line])
        return f"{_OPENING}{above}{table}{below}</div>"


def _paragraph(lines: list[str]) -> str:
    return f'<p style="white-space: pre-wrap">{"<br>".join(lines)}</p>' if lines else ""


class Shown(ABC):
    """A base class for results that print as their `Summary`, in a terminal or a notebook."""

    @abstractmethod
    def _summary(self) -> Summary: ...

    def __repr__(self) -> str:
        return self._summary().text()

    def _repr_html_(self) -> str:
        return self._summary().html()
