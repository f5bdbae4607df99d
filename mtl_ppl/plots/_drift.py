"""Plot coefficients against time."""

import numpy as np
import pandas as pd
from matplotlib import dates, ticker
from matplotlib.axes import Axes

from mtl_ppl.data.columns import Floats
from mtl_ppl.data.labels import kind_of
from mtl_ppl.evaluation.drawing import brief
from mtl_ppl.fit import Fit, state_of
from mtl_ppl.plots._canvas import Style, axes_for, size_in_points
from mtl_ppl.plots._estimates import (
    Terms,
    choose_terms,
    interval,
    percent,
    require_coefficients,
    require_level,
)
from mtl_ppl.plots._text import (
    caption,
    label_axes,
    legend,
    name_columns,
    names_of,
    space_numbers,
)
from mtl_ppl.support.messages import listing

_MAX_TERMS = 10
_MAX_MARKED = 70


def drift(fit: Fit, terms: Terms = None, *, level: float = 0.9, ax: Axes | None = None) -> Axes:
    """Draw coefficients against time, with a band of their posterior intervals.

    The task labels are the times, as for `Evolving`: numbers, dates or ordered categories. Under
    a prior that ignores time, the plot shows whether `Evolving` is worth a try.

    Args:
        fit: A fit that has coefficients, and whose tasks are times.
        terms: Up to ten varying terms. They share one scale, so the default is only the one that
            moves most.
        level: The probability that the band holds at each time. `MAP()` has no band.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Raises:
        ValueError: If the task labels are not times.
    """
    require_coefficients(fit, "drift")
    require_level(level)
    state = state_of(fit)
    labels = state.task_index.labels
    context = state.task_index.context
    clock = context.facts(labels, ["time"]).clock
    if clock is None:
        raise ValueError(
            "drift needs task labels that are numbers, dates or ordered categories, but these are "
            f"{listing(labels, 3)}. Use coefficients, or convert the labels and refit."
        )
    chosen = choose_terms(state, terms, default=1, most=_MAX_TERMS)
    order = np.argsort(clock.time)
    names = [state.reader.terms.varying[term] for term in chosen]
    bands = [interval(state, term, level) for term in chosen]

    ax = axes_for(ax, 4.0, 7.0)
    time, unit = _time_axis(ax, labels[order], clock.time[order], context.levels is not None)
    style: Style = {"marker": "o", "markersize": 3.5, "linewidth": 1.5}
    if len(time) > _MAX_MARKED:
        style = {"linewidth": 1.0}
    lines = []
    for index, (term, ends) in enumerate(zip(chosen, bands, strict=True)):
        lines += ax.plot(time, state.posterior.coef_mean[order, term], color=f"C{index}", **style)
        if ends is not None:
            ax.fill_between(time, *ends[:, order], color=f"C{index}", alpha=0.25, linewidth=0)
    label_axes(ax, unit, names[0] if len(names) == 1 else "coefficient")
    if len(names) > 1:
        legend(ax, zip(lines, map(brief, names), strict=True))
    if any(ends is not None for ends in bands):
        caption(ax, f"Posterior mean and {percent(level)} interval")
    return ax


def _time_axis(
    ax: Axes, labels: pd.Index, time: Floats, are_levels: bool
) -> tuple[np.ndarray, str]:
    """Set the ticks for these ascending times, and return their x values and the axis's name."""
    if are_levels:
        name_columns(ax, time, names_of(labels))
        return time, "time"
    if isinstance(labels, pd.CategoricalIndex):
        labels = labels.astype(labels.categories.dtype)
    kind = kind_of(labels)
    if kind.startswith("dates") or isinstance(labels, pd.PeriodIndex):
        zone = getattr(labels, "tz", None)
        max_ticks = max(7, int(size_in_points(ax).width / 45))
        locator = dates.AutoDateLocator(zone, minticks=3, maxticks=max_ticks)
        ax.xaxis.set_major_locator(locator)
        ax.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator, zone))
        return pd.to_datetime(time, unit="D").round("ms").to_numpy(), "time"
    space_numbers(ax.xaxis, whole=bool((time % 1 == 0).all()))
    # Years would otherwise be written as an offset from 2,000.
    ax.xaxis.set_major_formatter(ticker.ScalarFormatter(useOffset=False))
    return time, "days" if kind.startswith("timedelta") else "time"
