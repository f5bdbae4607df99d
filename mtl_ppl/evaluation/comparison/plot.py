"""The picture of a comparison: a row per term, a dot per task, and a diamond for the population."""

from typing import Any

import numpy as np
import pandas as pd

from mtl_ppl.data.columns import Floats
from mtl_ppl.evaluation.comparison.verdict import LARGE_SHIFT

_MOST_TERMS = 20
RASTER_FROM = 2000
_GOLDEN = (np.sqrt(5) - 1) / 2
# Users' labels are not TeX, whatever they hold.
AS_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}


def draw_comparison(table: pd.DataFrame, population: pd.DataFrame, axes: Any) -> Any:
    """Draw the shifts on the first axes and the sd ratios on the second, and return both."""
    terms = _chosen_terms(table, population)
    if axes is None:
        import matplotlib.pyplot as plt  # noqa: PLC0415 (it is slow to import)

        size = (8.0, 1.6 + 0.4 * len(terms))
        _, axes = plt.subplots(1, 2, figsize=size, sharey=True, layout="constrained")
    if np.shape(axes) != (2,):
        raise ValueError("axes must be a pair of matplotlib axes, as from plt.subplots(1, 2).")
    left, right = axes

    row = terms.get_indexer(table.index.get_level_values("term"))
    task = pd.factorize(table.index.get_level_values("task"))[0]
    # Multiples of the golden ratio spread any number of tasks evenly across a row.
    height = (row + 0.6 * ((0.5 + _GOLDEN * task) % 1 - 0.5))[row >= 0]
    table, shown = table[row >= 0], population.loc[terms]
    crowd = task.max() + 1
    dots = {
        "s": np.clip(150 / np.sqrt(crowd), 3, 25),
        "alpha": np.clip(8 / np.sqrt(crowd), 0.2, 0.8),
        "rasterized": len(table) > RASTER_FROM,
    }

    shifts = table["shift"].to_numpy(), shown["shift"].to_numpy()
    with np.errstate(divide="ignore"):
        doublings = np.log2(table["sd_ratio"].to_numpy()), np.log2(shown["sd_ratio"].to_numpy())
    _panel(left, *shifts, height, 1.5 * LARGE_SHIFT, dots)
    left.axvspan(-LARGE_SHIFT, LARGE_SHIFT, color="0.5", alpha=0.12, linewidth=0, zorder=0)
    left.set_xlabel("shift: a's mean less b's, in b's sd")
    reach = _panel(right, *doublings, height, 0.7, dots)
    ticks = np.log2([2 / 3, 0.8, 1, 1.25, 1.5]) if reach < 1.05 else _whole_ticks(reach)
    right.set_xticks(ticks, [f"{2**tick:.{2 if tick < 0 else 4}g}" for tick in ticks])
    right.set_xlabel("sd ratio: a's over b's")

    for ax in axes:
        ax.set_yticks(range(len(terms)), [brief(term) for term in terms], **AS_TEXT)
        ax.set_ylim(len(terms) - 0.5, -0.5)
    right.tick_params(labelleft=False)
    if len(terms) < len(population):
        title = f"The {len(terms)} most shifted of {len(population):,} terms"
        left.set_title(title, loc="left", fontsize="medium")
    legend = right.legend(
        loc="lower right", bbox_to_anchor=(1, 1), ncols=3, frameon=False, fontsize="small"
    )
    legend.legend_handles[0].set(alpha=0.8, sizes=[25])
    return axes


def _chosen_terms(table: pd.DataFrame, population: pd.DataFrame) -> pd.Index:
    """Return the terms in their order, or of too many, those with the largest shifts."""
    of_tasks = table["shift"].abs().groupby(level="term", sort=False).max()
    size = np.fmax(of_tasks.reindex(population.index), population["shift"].abs())
    return population.index[np.sort(np.argsort(-size.to_numpy(), kind="stable")[:_MOST_TERMS])]


def _panel(
    ax: Any, tasks: Floats, population: Floats, height: Floats, least: float, dots: dict[str, Any]
) -> float:
    """Draw values around 0, with infinite ones at the edges, and return how far the axis goes."""
    values, heights = np.append(tasks, population), np.append(height, np.arange(len(population)))
    reach = max(least, 1.1 * np.abs(values[np.isfinite(values)]).max(initial=0.0))
    ax.axvline(0, color="0.4", linewidth=0.8, zorder=1)
    ax.scatter(tasks, height, color="C0", linewidths=0, label="task", **dots)
    diamonds = {"marker": "D", "s": 40, "color": "C1", "edgecolors": "black", "zorder": 3}
    ax.scatter(population, np.arange(len(population)), label="population", **diamonds)
    for sign, marker in ((-1, "<"), (1, ">")):
        if len(beyond := heights[values == sign * np.inf]):
            edge = np.full(len(beyond), 0.97 * sign * reach)
            ax.scatter(edge, beyond, marker=marker, color="C3", label="off the scale")
    ax.set_xlim(-reach, reach)
    return reach


def _whole_ticks(reach: float) -> Floats:
    step = np.ceil(np.floor(reach) / 3)
    return step * np.arange(-(reach // step), reach // step + 1)


def brief(name: Any, most: int = 30) -> str:
    """Return a name on one line. A long one keeps both ends, since either may tell it apart."""
    text = " ".join(str(name).splitlines())
    tail = most // 3
    return text if len(text) <= most else f"{text[: most - tail - 1]}…{text[-tail:]}"
