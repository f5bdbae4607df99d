"""Make the axes, and choose marker styles and limits that suit the number of points."""

from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PathCollection

from mtl_ppl.data.columns import Floats
from mtl_ppl.evaluation.drawing import RASTER_FROM

# Keyword arguments for matplotlib.
Style = dict[str, Any]

_WIDTH = 6.4
_MAX_NAMED_ROWS = 70
_MIN_FOR_DECILES = 20


class Size(NamedTuple):
    width: float
    height: float


def axes_for(ax: Axes | None, height: float = 4.4, width: float = _WIDTH) -> Axes:
    """Return the user's axes, or those of a new figure of this size in inches."""
    if ax is None:
        import matplotlib.pyplot as plt  # noqa: PLC0415 (an application may have no use for it)

        _, new_ax = plt.subplots(figsize=(width, height), layout="constrained")
        return new_ax
    require_axes(ax)
    return ax


def require_axes(ax: object) -> None:
    if ax is not None and not isinstance(ax, Axes):
        raise TypeError(
            f"ax must be one matplotlib Axes, as from plt.subplots(), not {type(ax).__name__}."
        )


def size_in_points(ax: Axes) -> Size:
    width, height = np.array(ax.bbox.size) * 72 / ax.figure.dpi
    return Size(width, height)


def dots(count: int) -> Style:
    """Return the style of a scatter, with smaller and fainter dots if there are many."""
    return {
        "s": float(np.clip(200 / np.sqrt(count), 4, 36)),
        "alpha": float(np.clip(25 / np.sqrt(count), 0.3, 1)),
        "rasterized": count > RASTER_FROM,
    }


def scatter(ax: Axes, points: Floats, **style: Any) -> PathCollection:
    return ax.scatter(points[:, 0], points[:, 1], **style)


def fences(values: Floats, factor: float) -> tuple[Floats, Floats]:
    """Return each column's lower and upper bounds for outliers, like Tukey's fences.

    They lie `factor` times the range between the outer deciles beyond those deciles. With few
    values, the quartiles and three times the factor are used.
    """
    if len(values) < _MIN_FOR_DECILES:
        low, high = np.quantile(values, [0.25, 0.75], axis=0)
        factor *= 3
    else:
        low, high = np.quantile(values, [0.1, 0.9], axis=0)
    return low - factor * (high - low), high + factor * (high - low)


def padded(values: Floats, margin: float = 0.07) -> tuple[float, float]:
    """Return axis limits around the values, even if they are all equal up to rounding."""
    low, high = float(values.min()), float(values.max())
    size = max(abs(low), abs(high))
    room = margin * (high - low if high - low > 1e-10 * size else size or 1.0)
    return low - room, high + room


def height_for(rows: int) -> float:
    """Return a height in inches at which each row can be named, or a default for many rows."""
    return max(2.6, 1 + 0.26 * min(rows, 20), 0.125 * rows) if rows <= _MAX_NAMED_ROWS else 4.8
