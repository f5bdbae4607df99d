"""The plot of a comparison: a row per term, a dot per task, and a diamond for the population."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd

from mtl_ppl.data.columns import Floats
from mtl_ppl.evaluation.comparison.marginals import LARGE_SHIFT
from mtl_ppl.evaluation.drawing import AS_TEXT, RASTER_FROM, brief, require_axes_pair

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from mtl_ppl.evaluation.drawing import AxesPair

_MAX_TERMS = 20
_GOLDEN_RATIO = (np.sqrt(5) - 1) / 2


class _Dots(NamedTuple):
    """How the tasks' dots are drawn, which is the same in both panels."""

    heights: Floats
    size: float
    alpha: float
    label: str


def draw_comparison(
    table: pd.DataFrame,
    groups: Mapping[str, pd.DataFrame],
    population: pd.DataFrame,
    axes: AxesPair | None,
) -> AxesPair:
    """Draw the shifts on the first axes and the sd ratios on the second, and return both."""
    for name, own in groups.items():
        own_terms = {term: f"{term} | {name}" for term in own.index.unique("term")}
        rows = own.rename(own_terms, level="term").rename_axis(table.index.names)
        table = pd.concat([table, rows])
        population = population.reindex(population.index.append(rows.index.unique("term")))
    terms = _terms_to_show(table, population)
    if axes is None:
        import matplotlib.pyplot as plt  # noqa: PLC0415 (it is slow to import)

        figure = plt.figure(figsize=(8.0, 1.6 + 0.4 * len(terms)), layout="constrained")
        axes = figure.subplots(1, 2, sharey=True, squeeze=False).ravel()
    left, right = require_axes_pair(axes)

    row = terms.get_indexer(table.index.get_level_values("term"))
    task, _ = pd.factorize(table.index.get_level_values("task"))
    num_tasks = task.max() + 1
    # Multiples of the golden ratio spread any number of tasks evenly across a row.
    jitter = 0.6 * ((0.5 + _GOLDEN_RATIO * task) % 1 - 0.5)
    dots = _Dots(
        heights=(row + jitter)[row >= 0],
        size=np.clip(150 / np.sqrt(num_tasks), 3, 25),
        alpha=np.clip(8 / np.sqrt(num_tasks), 0.2, 0.8),
        label="task or level" if groups else "task",
    )
    shown_tasks, shown_population = table[row >= 0], population.loc[terms]
    _draw_shifts(left, shown_tasks["shift"].to_numpy(), shown_population["shift"].to_numpy(), dots)
    _draw_sd_ratios(
        right, shown_tasks["sd_ratio"].to_numpy(), shown_population["sd_ratio"].to_numpy(), dots
    )

    for ax in (left, right):
        ax.set_yticks(range(len(terms)), [brief(term) for term in terms], **AS_TEXT)
        ax.set_ylim(len(terms) - 0.5, -0.5)
    right.tick_params(labelleft=False)
    if len(terms) < len(population):
        title = f"The {len(terms)} most shifted of {len(population):,} terms"
        left.set_title(title, loc="left", fontsize="medium")
    legend = right.legend(
        loc="lower right", bbox_to_anchor=(1, 1), ncols=3, frameon=False, fontsize="small"
    )
    # Among many tasks the dots are too small and faint to be seen in the legend.
    task_handle = legend.legend_handles[0]
    assert task_handle is not None
    task_handle.set(alpha=0.8, sizes=[25])
    return axes


def _terms_to_show(table: pd.DataFrame, population: pd.DataFrame) -> pd.Index:
    """Return the terms in their order. Of too many, keep those with the largest shifts."""
    among_tasks = table["shift"].abs().groupby(level="term", sort=False).max()
    largest = np.fmax(among_tasks.reindex(population.index), population["shift"].abs())
    return population.index[np.sort(np.argsort(-largest.to_numpy(), kind="stable")[:_MAX_TERMS])]


def _draw_shifts(ax: Axes, tasks: Floats, population: Floats, dots: _Dots) -> None:
    _draw_panel(ax, tasks, population, dots, min_limit=1.5 * LARGE_SHIFT)
    ax.axvspan(-LARGE_SHIFT, LARGE_SHIFT, color="0.5", alpha=0.12, linewidth=0, zorder=0)
    ax.set_xlabel("shift: a's mean less b's, in b's sd")


def _draw_sd_ratios(ax: Axes, tasks: Floats, population: Floats, dots: _Dots) -> None:
    """Draw the ratios on a scale of powers of two."""
    with np.errstate(divide="ignore"):
        log_tasks, log_population = np.log2(tasks), np.log2(population)
    limit = _draw_panel(ax, log_tasks, log_population, dots, min_limit=0.7)
    ticks = np.log2([2 / 3, 0.8, 1, 1.25, 1.5]) if limit < 1.05 else _whole_ticks(limit)
    ax.set_xticks(ticks, [f"{2**tick:.{2 if tick < 0 else 4}g}" for tick in ticks])
    ax.set_xlabel("sd ratio: a's over b's")


def _draw_panel(
    ax: Axes, tasks: Floats, population: Floats, dots: _Dots, min_limit: float
) -> float:
    """Draw values around 0, with infinite ones at the edges, and return the axis's upper limit."""
    rows = np.arange(len(population))
    values = np.append(tasks, population)
    heights = np.append(dots.heights, rows)
    limit = max(min_limit, 1.1 * np.abs(values[np.isfinite(values)]).max(initial=0.0))
    ax.axvline(0, color="0.4", linewidth=0.8, zorder=1)
    ax.scatter(
        tasks,
        dots.heights,
        s=dots.size,
        alpha=dots.alpha,
        color="C0",
        linewidths=0,
        label=dots.label,
        rasterized=len(tasks) > RASTER_FROM,
    )
    ax.scatter(
        population,
        rows,
        s=40,
        marker="D",
        color="C1",
        edgecolors="black",
        label="population",
        zorder=3,
    )
    for sign, marker in ((-1, "<"), (1, ">")):
        if len(off_scale := heights[values == sign * np.inf]):
            edge = np.full(len(off_scale), 0.97 * sign * limit)
            ax.scatter(edge, off_scale, marker=marker, color="C3", label="off the scale")
    ax.set_xlim(-limit, limit)
    return limit


def _whole_ticks(limit: float) -> Floats:
    """Return evenly spaced whole numbers within the limit, at most three on each side of 0."""
    step = np.ceil(np.floor(limit) / 3)
    return step * np.arange(-(limit // step), limit // step + 1)
