"""Titles, legends and ticks. The names in them are the user's: plain text of any length."""

import textwrap
from collections.abc import Hashable, Iterable, Sequence
from datetime import tzinfo
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import dates
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.collections import PathCollection
from matplotlib.font_manager import FontProperties
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from mtl_ppl.data.columns import Floats
from mtl_ppl.evaluation.drawing import AS_TEXT, brief
from mtl_ppl.plots._canvas import Style, size_in_points

# A typical character's width, and a line's height, as multiples of the font size.
CHARACTER_WIDTH = 0.58
LINE_HEIGHT = 1.15

_SMALLEST_FONT = 6.0


def points_of(size: str) -> float:
    """Return a relative font size, such as "small", in points."""
    return FontProperties(size=size).get_size_in_points()


def names_of(labels: pd.Index) -> list[str]:
    # An index writes dates with no more detail than they need.
    return [brief(name) for name in labels.to_flat_index().astype(str)]


def label_axes(ax: Axes, x: Hashable, y: Hashable) -> None:
    """Label both axes, and shorten a label that is longer than its axis."""
    size = size_in_points(ax)
    character_width = CHARACTER_WIDTH * points_of("medium")
    for axis, name, length in [(ax.xaxis, x, size.width), (ax.yaxis, y, size.height)]:
        axis.set_label_text(brief(name, max(45, int(length / character_width))), **AS_TEXT)


def space_numbers(axis: Axis, whole: bool = False) -> None:
    """Tick at 1, 2 or 5 times a power of ten. Quarters have too many digits for narrow axes."""
    axis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=whole, min_n_ticks=1))


def space_dates(ax: Axes, zone: tzinfo | None) -> None:
    """Tick the x axis at round dates, as many as fit."""
    max_ticks = max(7, int(size_in_points(ax).width / 45))
    locator = dates.AutoDateLocator(zone, minticks=3, maxticks=max_ticks)
    ax.xaxis.set_major_locator(locator)
    ax.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator, zone))


def caption(ax: Axes, *notes: str) -> None:
    """Put any notes in the title, as many to a line as fit."""
    width = max(30, int(size_in_points(ax).width / (0.9 * CHARACTER_WIDTH * points_of("small"))))
    lines: list[str] = []
    for note in filter(None, notes):
        if lines and len(joined := f"{lines[-1]}; {note}") <= width:
            lines[-1] = joined
        else:
            lines += textwrap.wrap(note, width)
    if lines:
        ax.set_title("\n".join(lines), fontsize="small", **AS_TEXT)


def legend(ax: Axes, entries: Iterable[tuple[Artist, str]], **options: Any) -> None:
    handles, labels = zip(*entries, strict=True)
    options = {"loc": "best", "fontsize": "small", "edgecolor": "0.9"} | options
    # Before 3.10, matplotlib drops an entry whose label starts with an underscore.
    box = ax.legend(handles, [" "] * len(labels), **options)
    for text, label in zip(box.get_texts(), labels, strict=True):
        text.set(text=label, **AS_TEXT)
    for key in box.legend_handles:
        if isinstance(key, PathCollection):
            key.set(alpha=1.0, sizes=np.maximum(key.get_sizes(), 25))
        elif isinstance(key, Line2D):
            key.set(alpha=1.0, linewidth=max(key.get_linewidth(), 1.2))


def name_rows(ax: Axes, names: Sequence[str], noun: str) -> None:
    """Name the rows 0, 1, … from the top down: all if they can be read, or else evenly spaced."""
    height = size_in_points(ax).height
    size = points_of("small")
    shown = np.arange(len(names))
    room = height / (LINE_HEIGHT * len(names))
    if room >= min(size, _SMALLEST_FONT):
        size = min(size, room)
    else:
        shown = np.linspace(0, len(names) - 1, max(2, int(height / (2.5 * size))), dtype=int)
        noun = f"{noun} ({len(shown)} of {len(names):,} named)"
    ax.set_yticks(shown, [names[int(row)] for row in shown], fontsize=size, **AS_TEXT)
    margin = max(0.5, 0.015 * len(names))
    ax.set_ylim(len(names) - 1 + margin, -margin)
    ax.set_ylabel(noun, **AS_TEXT)


def name_columns(ax: Axes, positions: Floats, names: Sequence[str]) -> None:
    """Name as many of these ascending positions as there is room for, slanting long names."""
    width = size_in_points(ax).width
    size = points_of("small")
    room = size * (CHARACTER_WIDTH * max(map(len, names)) + 1)
    slant: Style = {}
    if room * len(names) > width and room > 4 * size:
        room = 2.5 * size
        slant = {"rotation": 35, "ha": "right", "rotation_mode": "anchor"}
    gap = room / width * (np.ptp(positions) + 1)
    shown = [0]
    for column, position in enumerate(positions):
        if position - positions[shown[-1]] >= gap:
            shown.append(column)
    ax.set_xticks(positions[shown], [names[i] for i in shown], fontsize=size, **slant, **AS_TEXT)
