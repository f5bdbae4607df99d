"""Which tasks are alike."""

from typing import Any, NamedTuple

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from mtl_ppl.data.columns import Floats
from mtl_ppl.data.labels import Indices
from mtl_ppl.data.table import Mask
from mtl_ppl.fit import Fit, state_of
from mtl_ppl.plots._basis import basis_of
from mtl_ppl.plots._canvas import axes_for, dots, padded, scatter
from mtl_ppl.plots._estimates import ROUNDING, departures, percent, require_fit, sites_named
from mtl_ppl.plots._tags import MOST_TAGGED, tag
from mtl_ppl.plots._text import caption, label_axes, legend, name_rows, names_of, space_numbers
from mtl_ppl.posteriors.base import GramPosterior
from mtl_ppl.support.messages import counted, listing

_SURE = 0.8
# Sparse sources leave some tasks with none, and a basis can switch a source off.
_IDLE = 1e-6
# Shapes tell the groups apart where colours cannot. The eighth default colour is the others' grey.
_MARKERS = "os^DvPX"


class _Layout(NamedTuple):
    places: Floats  # tasks by one axis or two
    names: list[Any]
    is_metric: bool = False  # whether both axes are in one unit


class _Groups(NamedTuple):
    of_task: Indices  # -1 for a task that is in none
    is_sure: Mask
    noun: str


def task_map(fit: Fit, by: str | None = None, *, ax: Axes | None = None) -> Axes:
    """Draw a point per task, with like tasks close together, coloured by cluster or source.

    By `membership`, a task is placed by its coefficients, or under `ProcessClusters` by its
    function. It has its likeliest cluster's colour, and is hollow if that is under 80% likely. By
    `sources` it is placed by those, and has the colour of the one that moves it most. More than
    two dimensions are reduced to their principal components, in standard units.

    Args:
        fit: Any fit. If it has neither clusters nor sources, the map has one colour.
        by: The name in `fit.local` of a membership or of sources, such as `"1.sources"` in a
            `Mixture`. By default, the membership if there is one.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.
    """
    require_fit(fit, "task_map")
    local, labels = state_of(fit).posterior.local, state_of(fit).task_index.labels
    choices = [name for name in sites_named(local, "membership") if local[name].ndim == 2]
    choices += sites_named(local, "sources")
    if by is not None and by not in choices:
        known = f"one of {listing(choices)}" if choices else "None for a fit with no groups"
        raise ValueError(f"by must be {known}, not {by!r}.")
    by = by or next(iter(choices), "")
    if by.endswith("sources"):
        layout, groups = _by_source(fit, by)
    else:
        layout = _by_coefficients(fit)
        shares = local[by] if by else np.ones((len(labels), 1))
        groups = _Groups(shares.argmax(axis=1), shares.max(axis=1) >= _SURE, "cluster" * bool(by))

    ax, (places, names, is_metric) = axes_for(ax, 4.8), layout
    ax.set_xlim(padded(places[:, 0]))
    space_numbers(ax.xaxis)
    if len(names) == 1:
        order = np.argsort(-places[:, 0], kind="stable")
        places = np.column_stack([places, order.argsort()])
        label_axes(ax, names[0], "")
        name_rows(ax, names_of(labels[order]), "task")
    else:
        label_axes(ax, *names)
        # Stretching a minor component to fill the axes would make its noise look like structure.
        least = 0.3 * np.ptp(places[:, 0])
        ax.set_ylim(padded(np.append(places[:, 1], [-least, least] if is_metric else [])))
        if len(labels) <= MOST_TAGGED:
            tag(ax, places, names_of(labels))
    entries = _draw_groups(ax, places, groups)
    if groups.noun:
        legend(ax, entries, title=groups.noun, title_fontsize="small")
    if np.abs(departures(fit)).max() < ROUNDING:
        caption(ax, "All tasks are the same")
    return ax


def _by_source(fit: Fit, site: str) -> tuple[_Layout, _Groups]:
    sources = state_of(fit).posterior.local[site].reshape(len(state_of(fit).task_index.labels), -1)
    rank, scope = sources.shape[1], site.removesuffix("sources")
    entries, moves = basis_of(fit, f"{scope}basis"), sources
    if entries is not None and entries.shape[1] == rank:
        moves = sources * np.linalg.norm(entries, axis=0)
    layout = _Layout(sources, [f"{scope}source {source}" for source in range(rank)])
    noun = "strongest source" if rank > 1 else ""
    sizes = np.abs(moves)
    strongest = np.where(sizes.max(axis=1) > _IDLE * sizes.max(), sizes.argmax(axis=1), -1)
    groups = _Groups(strongest if noun else 0 * strongest, np.ones(len(moves), bool), noun)
    return layout if rank <= 2 else _principal(moves), groups


def _by_coefficients(fit: Fit) -> _Layout:
    posterior, terms = state_of(fit).posterior, state_of(fit).reader.terms
    if terms.mapped:
        assert isinstance(posterior, GramPosterior)
        # The distance between two functions is then their root mean square gap over the rows.
        values, vectors = np.linalg.eigh(posterior.sufficient_stats.tasks.square.mean(axis=(0, 1)))
        return _principal(departures(fit) @ vectors * np.sqrt(values.clip(0) / values.sum()))
    if len(terms.varying) <= 2:
        return _Layout(posterior.coef_mean, list(terms.varying))
    return _principal(departures(fit))


def _principal(values: Floats) -> _Layout:
    """Return the first two principal components, each with its largest score positive."""
    left, lengths, _ = np.linalg.svd(values - values.mean(axis=0), full_matrices=False)
    lengths = np.where(lengths > ROUNDING * np.sqrt(len(values)), lengths, 0.0)
    scores, shares = (left * lengths)[:, :2], lengths[:2] ** 2 / ((lengths**2).sum() or 1.0)
    scores *= np.where(scores.max(axis=0) >= -scores.min(axis=0), 1, -1)
    names = [f"component {i} ({share:.0%} of variance)" for i, share in enumerate(shares, 1)]
    return _Layout(scores, names, True)


def _draw_groups(ax: Axes, places: Floats, groups: _Groups) -> list[tuple[Artist, str]]:
    """Draw the largest groups in colours and the rest in grey, and return the legend's entries."""
    found, counts = np.unique(groups.of_task[groups.of_task >= 0], return_counts=True)
    largest, others = np.split(found[np.argsort(-counts, kind="stable")], [len(_MARKERS)])
    kinds = [
        (groups.of_task == group, str(group), f"C{index}", _MARKERS[index])
        for index, group in enumerate(np.sort(largest))
    ]
    if len(others):
        kinds.append((np.isin(groups.of_task, others), f"{len(others)} more", "0.6", "o"))
    if (groups.of_task < 0).any():
        kinds.append((groups.of_task < 0, "none", "0.2", "*"))
    style = dots(len(places))
    entries: list[tuple[Artist, str]] = []
    for own, name, colour, marker in kinds:
        faces = [colour if is_sure else "white" for is_sure in groups.is_sure[own]]
        ink = {"facecolors": faces, "edgecolors": colour, "linewidths": style["s"] ** 0.5 / 6}
        scatter(ax, places[own], marker=marker, label=name, **ink, **style)
        key = Line2D([], [], color=colour, marker=marker, linestyle="none")
        entries.append((key, f"{name}: {counted(own.sum(), 'task')}"))
    if not groups.is_sure.all():
        key = Line2D([], [], color="0.3", marker="o", fillstyle="none", linestyle="none")
        entries.append((key, f"under {percent(_SURE)} sure"))
    return entries
