"""The picture of a choice: the candidates' scores, beside a Q-Q plot of the tasks."""

from typing import Any

import numpy as np
import pandas as pd

from mtl_ppl.evaluation.comparison.plot import AS_TEXT, brief
from mtl_ppl.evaluation.select.normality import Quantiles

_MOST_NAMED = 3


def draw_choice(board: pd.DataFrame, measure: str, quantiles: Quantiles, axes: Any) -> Any:
    """Draw the leaderboard on the first axes and the Q-Q plot on the second, and return both."""
    if axes is None:
        import matplotlib.pyplot as plt  # noqa: PLC0415 (it is slow to import)

        size = (10.5, max(4.0, 1.2 + 0.24 * len(board)))
        _, axes = plt.subplots(1, 2, figsize=size, width_ratios=(5, 4), layout="constrained")
    if np.shape(axes) != (2,):
        raise ValueError("axes must be a pair of matplotlib axes, as from plt.subplots(1, 2).")
    _draw_scores(axes[0], board, measure)
    _draw_quantiles(axes[1], quantiles)
    return axes


def _draw_scores(ax: Any, board: pd.DataFrame, measure: str) -> None:
    gap, se, chosen = (board[name].to_numpy() for name in ("difference", "se", "chosen"))
    rows = np.arange(len(board))
    # A baseline may be a hundred times further behind than any rival, and would hide the race.
    reach = 3 * np.nanquantile(se - gap, 0.6) or 1.0
    reach = min(reach, 1.05 * np.nanmax(se - gap)) or 1.0
    shown = gap >= -reach
    ax.axvline(0, color="0.4", linewidth=0.8)
    for own, color, label in [
        (shown & ~chosen, "C0", "± 1 standard error"),
        (chosen, "C1", "chosen"),
    ]:
        ax.errorbar(gap[own], rows[own], xerr=se[own], fmt="o", color=color, label=label)
    for row in rows[~shown]:
        text = "failed" if np.isnan(gap[row]) else f"← {gap[row]:.3g}"
        ax.text(0.01, row, text, transform=ax.get_yaxis_transform(), va="center", color="0.4")
    ax.set_yticks(rows, board.index)
    ax.set_ylim(len(board) - 0.5, -0.5)
    ax.set_xlim(-reach, max(0.05 * reach, 1.1 * (gap + se)[shown].max()))
    ax.set_xlabel(f"{measure} per task, less the best")
    ax.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2, frameon=False, fontsize="small")


def _draw_quantiles(ax: Any, quantiles: Quantiles) -> None:
    places, normal, lower, upper = quantiles
    values = places.to_numpy()
    ax.fill_between(normal, lower, upper, color="0.5", alpha=0.2, linewidth=0, label="if Gaussian")
    ax.axline((0, 0), slope=1, color="0.4", linewidth=0.8)
    ax.scatter(normal, values, s=np.clip(150 / np.sqrt(len(values)), 4, 25), label="task", zorder=3)
    beyond = np.where(values > 0, values - upper, lower - values)
    for index in np.argsort(-beyond)[: min(_MOST_NAMED, (beyond > 0.5).sum())]:
        side = -1 if values[index] > 0 else 1
        ax.annotate(
            brief(places.index[index]),
            (normal[index], values[index]),
            (6 * side, 0),
            textcoords="offset points",
            ha="left" if side > 0 else "right",
            va="center",
            fontsize="small",
            **AS_TEXT,
        )
    ax.set(xlabel="normal quantile", ylabel="place along the least Gaussian direction")
    ax.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2, frameon=False, fontsize="small")
