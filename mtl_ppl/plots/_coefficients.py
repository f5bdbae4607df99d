"""Plot one coefficient of every task, with its interval."""

from collections.abc import Hashable

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes

from mtl_ppl.evaluation.drawing import brief
from mtl_ppl.fit import Fit
from mtl_ppl.plots._canvas import Style, axes_for, dots, height_for, size_in_points
from mtl_ppl.plots._estimates import (
    choose_terms,
    interval,
    percent,
)
from mtl_ppl.plots._factor import factor_to_draw
from mtl_ppl.plots._text import label_axes, legend, name_rows, names_of, space_numbers
from mtl_ppl.support.messages import require_level


def coefficients(
    fit: Fit,
    term: Hashable | None = None,
    *,
    group: str | None = None,
    level: float = 0.9,
    ax: Axes | None = None,
) -> Axes:
    """Draw each task's coefficient with its posterior interval, from the largest down.

    The intervals are central, and keep the skew of a mixture or of draws. `MAP()` has none. All
    tasks are drawn, and as many are named as there is room for.

    Args:
        fit: A fit that has coefficients.
        term: A varying term. By default, the one in which tasks differ most.
        group: A further grouping factor, whose effects are drawn in place of the tasks'.
        level: The probability that an interval holds.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.
    """
    factor = factor_to_draw(fit, "coefficients", group)
    require_level(level)
    (chosen,) = choose_terms(factor, term, default=1, most=1)
    mean = factor.coef_mean[:, chosen]
    ends = interval(factor, chosen, level)
    order = np.argsort(-mean, kind="stable")
    rows = np.arange(len(mean))

    ax = axes_for(ax, height_for(len(rows)))
    style = dots(len(rows))
    row_height = size_in_points(ax).height / len(rows)
    style |= {"s": np.clip(row_height**2 / 3, 4, style["s"]), "alpha": 1.0}
    points = ax.scatter(mean[order], rows, color="C0", linewidths=0, zorder=3, **style)
    entries: list[tuple[Artist, str]] = [(points, brief(factor.noun))]
    if ends is not None:
        # Lines closer than their own width would merge into a solid area unless they were faint.
        line_style: Style = {
            "linewidth": np.clip(row_height / 3, 0.5, 2),
            "alpha": np.clip(2 * row_height, 0.03, 0.5),
        }
        lower, upper = ends[:, order]
        lines = ax.hlines(rows, lower, upper, "C0", rasterized=style["rasterized"], **line_style)
        entries.append((lines, f"{percent(level)} interval"))
    average = ax.axvline(factor.average[chosen], color="C1", linewidth=1.2)
    entries.append((average, "average"))
    label_axes(ax, factor.joint.terms.varying[chosen], "")
    space_numbers(ax.xaxis)
    name_rows(ax, names_of(factor.labels[order]), brief(factor.noun))
    legend(ax, entries)
    return ax
