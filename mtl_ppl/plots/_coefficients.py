"""One coefficient of every task, with its interval."""

from collections.abc import Hashable

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes

from mtl_ppl.fit import Fit, state_of
from mtl_ppl.plots._canvas import Style, axes_for, dots, height_for, size_in_points
from mtl_ppl.plots._estimates import (
    choose_terms,
    interval,
    percent,
    require_coefficients,
    require_level,
)
from mtl_ppl.plots._text import label_axes, legend, name_rows, names_of, space_numbers


def coefficients(
    fit: Fit, term: Hashable | None = None, *, level: float = 0.9, ax: Axes | None = None
) -> Axes:
    """Draw each task's coefficient with its posterior interval, from the largest down.

    The intervals are central, and keep the skew of a mixture or of draws. `MAP()` has none. All
    tasks are drawn, and as many are named as there is room for.

    Args:
        fit: A fit that has coefficients.
        term: A varying term. By default, the one in which tasks differ most.
        level: The probability that an interval holds.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.
    """
    require_coefficients(fit, "coefficients")
    require_level(level)
    (chosen,) = choose_terms(fit, term, 1, 1)
    mean, ends = state_of(fit).posterior.coef_mean[:, chosen], interval(fit, chosen, level)
    order, rows = np.argsort(-mean, kind="stable"), np.arange(len(mean))

    ax = axes_for(ax, height_for(len(rows)))
    style, pitch = dots(len(rows)), size_in_points(ax)[1] / len(rows)
    style |= {"s": np.clip(pitch**2 / 3, 4, style["s"]), "alpha": 1.0}
    points = ax.scatter(mean[order], rows, color="C0", linewidths=0, zorder=3, **style)
    entries: list[tuple[Artist, str]] = [(points, "task")]
    if ends is not None:
        # Lines closer than their own width would be one solid block, unless they were faint.
        ink: Style = {
            "linewidth": np.clip(pitch / 3, 0.5, 2),
            "alpha": np.clip(2 * pitch, 0.03, 0.5),
        }
        lower, upper = ends[:, order]
        lines = ax.hlines(rows, lower, upper, "C0", rasterized=style["rasterized"], **ink)
        entries.append((lines, f"{percent(level)} interval"))
    average = ax.axvline(state_of(fit).posterior.population.mean[chosen], color="C1", linewidth=1.2)
    entries.append((average, "average"))
    label_axes(ax, state_of(fit).reader.terms.varying[chosen], "")
    space_numbers(ax.xaxis)
    name_rows(ax, names_of(state_of(fit).task_index.labels[order]), "task")
    legend(ax, entries)
    return ax
