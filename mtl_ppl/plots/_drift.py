"""Plot coefficients against time."""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib import patheffects, ticker
from matplotlib.axes import Axes

from mtl_ppl.data.columns import Floats
from mtl_ppl.data.inputs import some_of
from mtl_ppl.data.labels import Indices, kind_of, locate
from mtl_ppl.data.panel import time_column
from mtl_ppl.evaluation.drawing import brief
from mtl_ppl.fit import Fit, state_of
from mtl_ppl.plots._canvas import Style, axes_for
from mtl_ppl.plots._estimates import (
    Terms,
    choose_terms,
    interval,
    percent,
)
from mtl_ppl.plots._factor import Factor, factor_to_draw, factors_of, require_fit
from mtl_ppl.plots._movement import most_moving_term
from mtl_ppl.plots._text import (
    caption,
    label_axes,
    legend,
    name_columns,
    names_of,
    space_dates,
    space_numbers,
)
from mtl_ppl.support.messages import listing, require_level

_MAX_TERMS = 10
_MAX_MARKED = 70
# With more units than the first, their bands would blur. With more than the second, their lines
# share a colour.
_MAX_BANDED, _MAX_TOLD_APART = 3, 10
_MAX_UNITS_DRAWN, _MAX_PERIODS = 30, 60
_SMOOTHED_FROM = 200  # times, under a prior that ignores them


def drift(
    fit: Fit,
    terms: Terms = None,
    *,
    group: str | None = None,
    level: float = 0.9,
    ax: Axes | None = None,
) -> Axes:
    """Draw coefficients against time, with a band of their posterior intervals.

    The task labels are the times, as for `Evolving`: numbers, dates or ordered categories. Under
    a prior that ignores time, the plot shows whether `Evolving` is worth a try. A panel, whose
    tasks are such as `store:week`, has a line for each unit, with bands for up to three units. With
    more than ten units it has their median and middle 80%, and lines for up to 30 of them.

    Args:
        fit: A fit that has coefficients, and whose tasks are times.
        terms: Up to ten varying terms. They share one scale, so the default is only the one that
            moves most with time, within units if there are any. Differences that do not last from
            one time to the next are not counted, nor are those within the posterior's uncertainty.
        group: The grouping factor whose levels are the times. By default it is the first that has
            a prior in time, or else the task.
        level: The probability that the band holds at each time. `MAP()` has no band.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Raises:
        ValueError: If the task labels are not times.
    """
    require_fit(fit, "drift")
    factor = factor_to_draw(fit, "drift", _first_in_time(fit) if group is None else group)
    require_level(level)
    timeline = _timeline(fit, factor)
    units = timeline.tasks_by_unit()
    if terms is None:
        chosen = [most_moving_term(factor, list(units.values()))]
    else:
        chosen = choose_terms(factor, terms, default=1, most=_MAX_TERMS)
    names = [factor.joint.terms.varying[term] for term in chosen]
    distinct, first, place = np.unique(timeline.time, return_index=True, return_inverse=True)
    is_crowded = len(units) > _MAX_TOLD_APART
    colours_units = len(chosen) == 1 and len(units) > 1 and not is_crowded
    is_smoothed = len(units) == 1 and len(place) > _SMOOTHED_FROM and not _is_in_time(factor)
    labels = list(units)
    shown = {labels[i]: units[labels[i]] for i in some_of(len(units), _MAX_UNITS_DRAWN)}

    ax = axes_for(ax, 4.0, 7.0)
    x, time_unit = _time_axis(ax, timeline.values[first], distinct, timeline.are_levels)
    style: Style = {"marker": "o", "markersize": 3.5, "linewidth": 1.5}
    if is_crowded or is_smoothed:
        style = {"linewidth": 0.6, "alpha": 0.4}
    elif len(place) > _MAX_MARKED:
        style = {"linewidth": 1.0}
    lines, ends = {}, None
    for index, (term, name) in enumerate(zip(chosen, names, strict=True)):
        ends = None if len(units) > _MAX_BANDED else interval(factor, term, level)
        for number, (unit, tasks) in enumerate(shown.items()):
            colour, time = f"C{number if colours_units else index}", x[place[tasks]]
            # A line through one point would not show.
            own = style | {"marker": "."} if len(tasks) == 1 else style
            (line,) = ax.plot(time, factor.coef_mean[tasks, term], color=colour, **own)
            lines[unit if colours_units else name] = line
            if ends is not None:
                ax.fill_between(time, *ends[:, tasks], color=colour, alpha=0.25, linewidth=0)
        if is_crowded:
            _draw_units_together(ax, x, place, factor.coef_mean[:, term], colour)
        elif is_smoothed:
            series = pd.Series(factor.coef_mean[tasks, term])
            smooth = series.rolling(len(series) // 25, min_periods=1, center=True).mean()
            ax.plot(time, smooth, color="0.1" if len(chosen) == 1 else colour, zorder=3)
    label_axes(
        ax,
        timeline.name or (factor.noun if factor.place else time_unit),
        names[0] if len(names) == 1 else "coefficient",
    )
    if len(lines) > 1:
        # A panel's lines leave no corner free.
        beside = {"loc": "center left", "bbox_to_anchor": (1, 0.5)} if len(units) > 1 else {}
        legend(ax, zip(lines.values(), map(brief, lines), strict=True), **beside)
    for_each = "" if timeline.units is None else f" for each {timeline.units.name}"
    note = ""
    if is_crowded:
        some = "each" if len(shown) == len(units) else f"{len(shown)} of them"
        note = f"Median and middle 80% of {len(units):,} units, and a thin line for {some}"
    elif ends is not None:
        note = f"Posterior mean and {percent(level)} interval{for_each}"
    elif for_each:
        note = f"Posterior mean{for_each}"
    caption(ax, note, "the bold line is a running mean" if is_smoothed else "")
    return ax


def _draw_units_together(
    ax: Axes, x: np.ndarray, place: Indices, values: Floats, colour: str
) -> None:
    """Draw the units' quantiles at each time. Times are pooled if they are many or thinly seen."""
    count = int(np.clip(len(place) // _MAX_TOLD_APART, 1, _MAX_PERIODS))
    period = place * min(count, len(x)) // len(x)
    low, median, high = (
        pd.Series(values).groupby(period).quantile(np.array([0.1, 0.5, 0.9])).unstack().T.values
    )
    time = x[pd.Series(place).groupby(period).median().to_numpy(dtype=int)]
    ax.fill_between(time, low, high, color=colour, alpha=0.15, linewidth=0)
    outline = [patheffects.withStroke(linewidth=4.5, foreground="white")]
    ax.plot(time, median, color=colour, linewidth=2.5, zorder=3, path_effects=outline)


class _Timeline(NamedTuple):
    """The time of each task, and in a panel its unit."""

    time: Floats
    values: pd.Index  # the times as the user gave them
    are_levels: bool
    name: str | None = None
    units: pd.Index | None = None

    def tasks_by_unit(self) -> dict[Hashable, Indices]:
        """Return each unit's tasks in the order of time."""
        if self.units is None:
            return {None: np.argsort(self.time)}
        codes, names = pd.factorize(self.units)
        order = np.lexsort((self.time, codes))
        return dict(zip(names, np.split(order, np.bincount(codes).cumsum()[:-1]), strict=True))


def _first_in_time(fit: Fit) -> str | None:
    """Return the name of the first factor whose prior reads the time, if any does."""
    return next((name for name, x in factors_of(fit).items() if _is_in_time(x)), None)


def _is_in_time(factor: Factor) -> bool:
    reads = factor.analysis.reads if factor.analysis else ()
    return "time" in reads or time_column(reads) is not None


def _timeline(fit: Fit, factor: Factor) -> _Timeline:
    labels, context = factor.labels, factor.context
    if not factor.place and context.label_columns is not None:
        # `adapt` tells the context of new tasks only if the prior reads their times.
        for batch in state_of(fit).training_rows.batches[1:]:
            context = context.with_tasks_of(batch.table)
    facts = context.facts(labels, ["time"])
    if facts.clock is not None:
        return _Timeline(facts.clock.time, labels, context.levels is not None)
    panel, columns, analysis = facts.panel, context.label_columns, factor.analysis
    if panel is None or columns is None or not panel.times:
        subject = f"labels of {factor.noun!r}" if factor.place else "task labels"
        other = " If another factor has the times, name it with group=." if fit.groups else ""
        raise ValueError(
            f"drift needs {subject} that are numbers, dates or ordered categories, but these are "
            f"{listing(labels, 3)}. Use coefficients, or convert the labels and refit.{other}"
        )
    if (name := panel.time_for(analysis.reads if analysis else ())) is None:
        raise ValueError(
            f"drift cannot tell which of {listing(panel.times)} is the time. Make the units text, "
            f"or fit Evolving({panel.advice()})."
        )
    column = columns.columns[name]
    return _Timeline(
        time=panel.clock(name).time,
        values=column.values[locate(labels, columns.labels)],
        are_levels=column.levels is not None,
        name=name,
        units=columns.units(labels, name),
    )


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
        space_dates(ax, getattr(labels, "tz", None))
        return pd.to_datetime(time, unit="D").round("ms").to_numpy(), "time"
    space_numbers(ax.xaxis, whole=bool((time % 1 == 0).all()))
    # Years would otherwise be written as an offset from 2,000.
    ax.xaxis.set_major_formatter(ticker.ScalarFormatter(useOffset=False))
    return time, "days" if kind.startswith("timedelta") else "time"
