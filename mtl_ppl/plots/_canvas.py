"""The axes to draw on, and the ink and limits that suit the number of marks."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PathCollection

from mtl_ppl.data.columns import Floats
from mtl_ppl.evaluation.comparison.plot import RASTER_FROM

Style = dict[str, Any]

_WIDTH = 6.4
_MOST_ROWS = 70
_FEWEST_FOR_DECILES = 20


def axes_for(ax: Axes | None, height: float = 4.4, width: float = _WIDTH) -> Axes:
    """Return the user's axes, or those of a new figure of so many inches."""
    if ax is None:
        import matplotlib.pyplot as plt  # noqa: PLC0415 (an application may have no use for it)

        return plt.subplots(figsize=(width, height), layout="constrained")[1]
    if not isinstance(ax, Axes):
        raise TypeError(
            f"ax must be one matplotlib Axes, as from plt.subplots(), not {type(ax).__name__}."
        )
    return ax


def size_in_points(ax: Axes) -> Floats:
    """Return the width and height of the axes."""
    return np.array(ax.bbox.size) * 72 / ax.figure.dpi


def dots(count: int) -> Style:
    """Return the style of a scatter, whose dots get smaller and fainter in a crowd."""
    return {
        "s": float(np.clip(200 / np.sqrt(count), 4, 36)),
        "alpha": float(np.clip(25 / np.sqrt(count), 0.3, 1)),
        "rasterized": count > RASTER_FROM,
    }


def scatter(ax: Axes, points: Floats, **style: Any) -> PathCollection:
    return ax.scatter(points[:, 0], points[:, 1], **style)


def fences(values: Floats, reach: float) -> tuple[Floats, Floats]:
    """Return bounds that lie `reach` times the width of the values' bulk beyond it, per column."""
    if len(values) < _FEWEST_FOR_DECILES:
        (low, high), reach = np.quantile(values, [0.25, 0.75], axis=0), 3 * reach
    else:
        low, high = np.quantile(values, [0.1, 0.9], axis=0)
    return low - reach * (high - low), high + reach * (high - low)


def padded(values: Floats, margin: float = 0.07) -> tuple[float, float]:
    """Return limits around the values, which may differ by rounding alone."""
    low, high = float(values.min()), float(values.max())
    size = max(abs(low), abs(high))
    room = margin * (high - low if high - low > 1e-10 * size else size or 1.0)
    return low - room, high + room


def height_for(rows: int) -> float:
    """Return the inches in which every row can be named, or the usual ones if that is too tall."""
    return max(2.6, 1 + 0.26 * min(rows, 20), 0.125 * rows) if rows <= _MOST_ROWS else 4.8
