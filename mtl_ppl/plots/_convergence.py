"""Plot an engine's progress: its objective, its ELBO or its chains' log densities."""

import numpy as np
import pandas as pd
from matplotlib import ticker
from matplotlib.artist import Artist
from matplotlib.axes import Axes

from mtl_ppl.data.columns import Floats
from mtl_ppl.engines.sampling.svi import SVI
from mtl_ppl.fit import Fit
from mtl_ppl.plots._canvas import Style, axes_for, fences, padded, size_in_points
from mtl_ppl.plots._text import caption, label_axes, legend, space_numbers
from mtl_ppl.results.summary import report_of
from mtl_ppl.unsupervised import TopicFit

_MAX_MARKED = 50
_MAX_CHAINS_NAMED = 8


def convergence(fit: Fit | TopicFit, *, ax: Axes | None = None) -> Axes:
    """Draw the engine's progress, under a title that gives its verdict and diagnostics.

    For `EM` and `MAP` that is the objective, with an inset of each step's change on a log scale.
    For `SVI` it is the ELBO estimate and its running mean, and for `NUTS` each chain's log density
    after warm-up, with a tick for each divergence. A healthy run ends flat, and its chains overlap.

    Args:
        fit: The fit of a `Model` or of a topic model.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.
    """
    if not isinstance(fit, Fit | TopicFit):
        raise TypeError(f"convergence takes a Fit or a TopicFit, not {type(fit).__name__}.")
    report = report_of(fit)
    stats = report.outcome.sample_stats
    ax = axes_for(ax, 4.0)
    note = ""
    if "lp" in stats:
        _draw_chains(ax, stats["lp"], stats["diverging"])
    elif isinstance(report.engine, SVI):
        note = _draw_elbo(ax, fit.history)
    else:
        _draw_objective(ax, fit.history)
    space_numbers(ax.xaxis, whole=True)
    ax.yaxis.set_major_formatter(ticker.ScalarFormatter(useOffset=False))
    caption(ax, f"{type(report.engine).__name__}: {report.status}", report.diagnostics, note)
    return ax


def _draw_objective(ax: Axes, history: Floats) -> None:
    steps = np.arange(1, len(history) + 1)
    marker = "o" if len(history) <= _MAX_MARKED else ""
    ax.plot(steps, history, color="C0", marker=marker, markersize=3.5)
    label_axes(ax, "step", "objective")
    change = np.abs(np.diff(history))
    if np.count_nonzero(change) < 2:
        return
    # The objective looks flat long before it stops moving. Under the wide solver it may also fall.
    ends_high = history[-1] >= history.min() + np.ptp(history) / 2
    inset = ax.inset_axes((0.57, 0.1 if ends_high else 0.52, 0.4, 0.38))
    inset.semilogy(steps[1:][change > 0], change[change > 0], color="C1", linewidth=1.0)
    inset.set_title("change per step", fontsize="x-small", pad=3)
    space_numbers(inset.xaxis, whole=True)
    inset.yaxis.set(major_locator=ticker.LogLocator(numticks=4), minor_locator=ticker.NullLocator())
    inset.tick_params(labelsize="x-small", length=2, pad=1)


def _draw_elbo(ax: Axes, history: Floats) -> str:
    """Draw the ELBO estimates, and return a note of any that are too low to show."""
    steps = np.arange(1, len(history) + 1)
    window = max(1, len(history) // 30)
    smooth = pd.Series(history).rolling(window, min_periods=1, center=True).mean().to_numpy()
    (raw,) = ax.plot(steps, history, color="C0", alpha=0.35, linewidth=0.5)
    (mean,) = ax.plot(steps, smooth, color="C0", linewidth=1.8)
    # The first estimates can be so low that the rest would look like a flat line.
    lower_fence, _ = fences(history, 4.0)
    inside = history >= min(lower_fence, smooth[len(smooth) // 10 :].min())
    ax.set_ylim(padded(history[inside]))
    label_axes(ax, "step", "ELBO")
    legend(ax, [(raw, "estimate"), (mean, "running mean")], loc="lower right")
    return "" if inside.all() else f"{np.count_nonzero(~inside):,} below the scale"


def _draw_chains(ax: Axes, log_density: Floats, diverging: np.ndarray) -> None:
    draws = np.arange(1, log_density.shape[1] + 1)
    entries: list[tuple[Artist, str]] = []
    for chain, values in enumerate(log_density):
        (line,) = ax.plot(draws, values, color=f"C{chain}", alpha=0.7, linewidth=0.6)
        if len(log_density) <= _MAX_CHAINS_NAMED:
            entries.append((line, f"chain {chain}"))
    if diverging.any():
        divergent = draws[diverging.any(axis=0)]
        rug: Style = {"marker": "|", "color": "black", "transform": ax.get_xaxis_transform()}
        (ticks,) = ax.plot(divergent, np.full(len(divergent), 0.02), linestyle="none", **rug)
        entries.append((ticks, "divergence"))
    low, high = padded(log_density)
    ax.set_ylim(low, high + 0.15 * (high - low))
    label_axes(ax, "draw", "log density")
    if entries:
        legend(
            ax,
            entries,
            loc="upper center",
            ncols=max(2, int(size_in_points(ax).width / 60)),
            handlelength=1,
            columnspacing=1,
        )
