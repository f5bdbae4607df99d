"""The directions in which tasks differ."""

import numpy as np
from matplotlib.axes import Axes

from mtl_ppl.data.columns import Floats
from mtl_ppl.data.labels import Indices
from mtl_ppl.evaluation.comparison.plot import brief
from mtl_ppl.fit import Fit, state_of
from mtl_ppl.plots._canvas import Style, axes_for, height_for, size_in_points
from mtl_ppl.plots._estimates import in_standard_units, require_coefficients, sites_named
from mtl_ppl.plots._text import caption, label_axes, name_columns, name_rows, points_of
from mtl_ppl.support.messages import require_whole

_MOST_WRITTEN = 30


def basis(fit: Fit, n: int = 20, *, ax: Axes | None = None) -> Axes:
    """Draw the shared `basis` as a heat map of terms by sources.

    Entries are in standard units, so that terms can be compared; a custom prior's are as it wrote
    them. A `Mixture`'s bases stand side by side. The order and signs of sources mean nothing.

    Args:
        fit: A fit whose prior has a basis, such as `Subspace` or `SparseSources`.
        n: The most terms to draw. If there are more, each source has its largest.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes. The colour bar is an inset of them.

    Raises:
        ValueError: If the prior has no basis.
    """
    require_coefficients(fit, "basis")
    require_whole("n", n, 1)
    terms, posterior = state_of(fit).reader.terms.varying, state_of(fit).posterior
    bases = {
        name: entries
        for name in sites_named(posterior.reported, "basis")
        if (entries := basis_of(fit, name)) is not None
    }
    if not bases:
        raise ValueError(
            "This fit has no shared basis with a row per varying term. Fit a prior that has one, "
            "such as Subspace(rank) or SparseSources(rank), or use task_map or relevance."
        )
    entries = np.hstack(list(bases.values()))
    sources = [
        f"{name.removesuffix('basis')}{source}" if len(bases) > 1 else str(source)
        for name, own in bases.items()
        for source in range(own.shape[1])
    ]
    shown = np.arange(len(terms)) if len(terms) <= n else _largest_of_each(np.abs(entries), n)

    ax = axes_for(ax, height_for(len(shown)), float(np.clip(4.4 + 0.3 * len(sources), 5, 9)))
    reach = np.abs(entries).max() or 1.0
    colours: Style = {"cmap": "RdBu_r", "vmin": -reach, "vmax": reach, "interpolation": "nearest"}
    image = ax.imshow(entries[shown], aspect="auto", origin="upper", **colours)
    is_standard = all(posterior.dims[name][0] == "feature" for name in bases)
    label = "in standard units" if is_standard else "entry"
    ax.figure.colorbar(image, cax=ax.inset_axes((1.03, 0, 0.04, 1)), label=label)
    ax.grid(False)
    _write_entries(ax, entries[shown], reach)
    label_axes(ax, "member.source" if len(bases) > 1 else "source", "")
    name_columns(ax, np.arange(len(sources), dtype=float), sources)
    name_rows(ax, [brief(terms[row]) for row in shown], "term")
    if len(shown) < len(terms):
        caption(ax, f"The sources' {len(shown):,} largest of {len(terms):,} terms")
    return ax


def basis_of(fit: Fit, name: str) -> Floats | None:
    """Return a shared site as terms by sources, or None if there is none of that shape."""
    posterior, size = state_of(fit).posterior, len(state_of(fit).reader.terms.varying)
    entries = np.asarray(posterior.reported.get(name, ()))
    if entries.ndim not in (1, 2) or len(entries) != size:
        return None
    entries = entries.reshape(size, -1)
    return in_standard_units(fit, entries.T).T if posterior.dims[name][0] == "feature" else entries


def _write_entries(ax: Axes, entries: Floats, reach: float) -> None:
    """Write each value in its cell, if they are few enough to be read."""
    width = size_in_points(ax)[0] / entries.shape[1]
    if entries.size > _MOST_WRITTEN or width < 4 * points_of("small"):
        return
    for (row, column), value in np.ndenumerate(entries):
        colour = "white" if abs(value) > 0.6 * reach else "black"
        text = f"{value:z.{max(0, 1 - int(np.floor(np.log10(reach))))}f}".replace("-", "−")
        ax.text(column, row, text, color=colour, fontsize="small", ha="center", va="center")


def _largest_of_each(sizes: Floats, n: int) -> Indices:
    """Return the `n` rows that the sources pick in turns, grouped by their largest source."""
    # A source that the fit has switched off would spend its turns on noise.
    live = sizes[:, sizes.max(axis=0) >= 0.05 * sizes.max()]
    turn, peak = (-live).argsort(axis=0).argsort(axis=0).min(axis=1), sizes.max(axis=1)
    rows = np.lexsort((-peak, turn))[:n]
    return rows[np.lexsort((-peak[rows], sizes[rows].argmax(axis=1)))]
