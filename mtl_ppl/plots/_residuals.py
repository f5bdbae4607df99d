"""Plot the fitted rows' quantile residuals."""

from collections.abc import Hashable
from typing import Literal

import numpy as np
import pandas as pd
from matplotlib import ticker
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from scipy import special

from mtl_ppl.data.arrays import ArrayReader
from mtl_ppl.data.columns import ColumnLike, Floats, MatrixLike
from mtl_ppl.data.formula import FormulaReader
from mtl_ppl.data.frames import in_pandas
from mtl_ppl.data.inputs import some_of
from mtl_ppl.data.labels import Indices
from mtl_ppl.data.table import Table
from mtl_ppl.engines.map.engine import MAP
from mtl_ppl.fit import Fit, state_of
from mtl_ppl.plots._bins import effective_size, in_bins, middle_ranks, quantiles, weights_of
from mtl_ppl.plots._canvas import Style, axes_for, dots, padded, require_axes
from mtl_ppl.plots._columns import Positions, column_in_design, plain_reader, response_name
from mtl_ppl.plots._factor import require_fit
from mtl_ppl.plots._text import caption, label_axes, legend, space_numbers
from mtl_ppl.results.intervals import tails_of
from mtl_ppl.results.residuals import DrawnBatch, under_one_draw
from mtl_ppl.results.state import FitState
from mtl_ppl.support.messages import counted, listing, require_choice, require_whole

_LEVELS = np.array([0.1, 0.5, 0.9])
_MAX_DOTS, _MAX_BINS, _MAX_CATEGORIES = 4000, 20, 100
_CHANCE = 0.95  # that a right model's summary lies within its band, at any one place
_LOG_FROM = 30  # the ratio of the largest fitted count to the smallest
_LIMIT = 6.0  # of the scale, unless the quantiles need more

NO_DRAWS = "MAP() has no draws, so the fit looks closer than it is"


def residuals(
    fit: Fit,
    against: Hashable | ColumnLike | MatrixLike | None = None,
    *,
    kind: Literal["scatter", "qq"] = "scatter",
    seed: int = 0,
    ax: Axes | None = None,
) -> Axes:
    """Draw the quantile residuals of `fit.residuals(seed=seed)`, beside a standard normal.

    Three lines join the residuals' 10%, 50% and 90% quantiles in bins. If the model is right, each
    stays in its grey band in about 95% of the bins. Lines that bend together show a missing term.
    Outer lines that lie too far apart show overdispersion.

    Args:
        fit: A fit that has its training rows.
        against: The name of a column, a term or a grouping factor, or else a value for each row
            that was given to the fit. By default it is the fitted values, under the same posterior
            draw as the residuals. Do not pass `fit.predict()`: each row has pulled that toward its
            own response, and so the residuals rise with it even if the model is right.
        kind: "qq" draws the sorted residuals against a standard normal's quantiles.
        seed: For the draw, and for the place of a discrete response within its probability.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.
    """
    require_fit(fit, "residuals")
    require_axes(ax)
    require_choice("kind", kind, ("scatter", "qq"))
    require_whole("seed", seed, 0)
    if kind == "qq" and against is not None:
        raise ValueError("against= has no meaning with kind='qq'. Leave one of them out.")
    state, rng = state_of(fit), np.random.default_rng(seed)
    state.training_rows.require_rows("plots.residuals")
    batches = list(under_one_draw(state.task_index, state.undetermined, state.training_rows, rng))
    values = np.concatenate([batch.residuals(rng) for batch in batches])
    weights = np.concatenate([weights_of(x.table)[_observations(x.table)] for x in batches])
    is_known = ~np.isnan(values)
    note = NO_DRAWS if isinstance(state.engine, MAP) else ""
    if kind == "qq":
        ax = axes_for(ax, 4.6, 5.2)
        _draw_normal_plot(ax, values[is_known], weights[is_known])
        caption(ax, note)
        return ax

    name, column = _fitted(fit, batches) if against is None else _column(state, against)
    positions = Positions.of(column)
    if positions.categories is not None and len(positions.categories) > _MAX_CATEGORIES:
        raise ValueError(
            f"against has {len(positions.categories):,} categories, and at most {_MAX_CATEGORIES} "
            "can be drawn. Merge some, or pass a number for each row, such as its task's size."
        )
    is_known &= np.isfinite(positions.x)
    if not is_known.any():
        raise ValueError("against is missing in every fitted row.")
    x, values, weights = positions.x[is_known], values[is_known], weights[is_known]

    ax = axes_for(ax)
    positions.tick(ax)
    is_count = not (state.classes or state.likelihood.has_units)
    if against is None and is_count and x.max() > max(1, _LOG_FROM * x.min()) and x.min() > 0:
        ax.set_xscale("log")
        ax.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
    notes = _draw_scatter(ax, x, values, weights, positions.categories is not None)
    label_axes(ax, positions.named(name), "quantile residual")
    caption(ax, *notes, note)
    return ax


def _observations(table: Table) -> Indices:
    """Return the observation of each residual. A choice has one for each alternative."""
    if table.alternatives and not table.alternatives.num_classes:
        return table.alternatives.observation
    return np.arange(len(table.task))


def _places(table: Table) -> Indices:
    """Return each residual's place in the flattened input."""
    if table.alternatives and not table.alternatives.num_classes:
        return table.alternatives.place
    return np.flatnonzero(table.kept)


def _fitted(fit: Fit, batches: list[DrawnBatch]) -> tuple[str, pd.Series]:
    """Return the name and the values of what the residuals are drawn against by default."""
    state, sets = state_of(fit), batches[0].table.alternatives
    means, whose = np.concatenate([batch.mean for batch in batches]), ", in one posterior draw"
    if isinstance(state.engine, MAP):
        # A mode leans toward each row as a posterior mean does, and the typical task's hardly does.
        typical = state.prediction("typical", None)
        with typical.checking([x.table.of_one_task() for x in batches], "prior") as tables:
            found = [_in_table_order(table, typical.mean(table)) for table in tables]
        means, whose = np.concatenate(found), ", for the typical task"
    if sets is not None and sets.num_classes:
        position = means.reshape(-1, sets.num_classes) @ np.arange(sets.num_classes)
        return f"expected position among the classes{whose}", pd.Series(position)
    return f"fitted {response_name(state)}{whose}", pd.Series(means)


def _in_table_order(table: Table, laid_out: Floats) -> Floats:
    sets = table.alternatives
    return laid_out[table.kept] if sets is None else laid_out.ravel()[sets.place]


def _column(state: FitState, against: object) -> tuple[Hashable, pd.Series]:
    """Return the name of what the user asked for, and its value for each residual."""
    tables, against = state.training_rows.tables, in_pandas(against)
    if isinstance(against, tuple) or not pd.api.types.is_list_like(against):
        pieces = [_named(state, table, against) for table in tables]
        return against, pd.concat(pieces, ignore_index=True)

    sizes, shape = [len(table.kept) for table in tables], np.shape(against)
    outputs = {table.kept.shape[1:] for table in tables}
    if shape[0] != sum(sizes) or (len(shape) > 1 and outputs != {shape[1:]}):
        raise ValueError(
            f"against must have a value for each of the {sum(sizes):,} rows that the fit was "
            f"given, counting any that were dropped or added by adapt, but has shape {shape}."
        )
    column = pd.Series(np.ravel(against) if len(shape) > 1 else against)
    rows, start = [], 0
    for table in tables:
        width = table.kept[0].size
        own = start * width + _places(table)
        rows.append(own if len(shape) > 1 else own // width)
        start += len(table.kept)
    return "" if column.name is None else column.name, column.iloc[np.concatenate(rows)]


def _named(state: FitState, table: Table, name: Hashable) -> pd.Series:
    """Return a column, a term or a grouping factor's labels, for each residual of one batch."""
    reader = plain_reader(state.reader)
    if (column := column_in_design(state, table, name)) is not None:
        return column if table.row is None else column.iloc[table.row]
    if (column := _recorded(state, table, name)) is not None:
        return column
    factors = {table.labels.name: table} | {own: table.by_group(own) for own in table.groups}
    if name in factors:
        own = factors[name]
        labels = pd.Categorical.from_codes(own.task, own.labels.to_flat_index().tolist())
        return pd.Series(labels[_observations(table)])
    columns = reader.input_names if isinstance(reader, FormulaReader) else []
    known = dict.fromkeys([*columns, *reader.terms.names, *factors])
    fault = f"The fit has not kept the whole of {name!r}."
    if name not in known:
        fault = f"The fit has no {name!r}. It has {listing(known, 12)}."
    raise ValueError(f"{fault} Pass the values themselves, as in against=frame[{name!r}].")


def _recorded(state: FitState, table: Table, name: Hashable) -> pd.Series | None:
    """Return a column for each residual, if the reader's record has every row of it."""
    reader = plain_reader(state.reader)
    inputs, is_alone = reader.inputs, len(state.training_rows.batches) == 1
    if not (inputs and inputs.is_whole and name in inputs.sample and is_alone):
        return None
    column = inputs.sample[name]
    row = np.unique(_places(table) // table.kept[0].size, return_inverse=True)[1]
    if len(column) != row.max() + 1:
        return None
    # The record of arrays is made from the design, where each choice's rows are already together.
    return column if isinstance(reader, ArrayReader) else column.iloc[row]


def _draw_scatter(
    ax: Axes, x: Floats, values: Floats, weights: Floats, are_categories: bool
) -> list[str]:
    """Draw the dots, and each bin's quantiles beside a normal's. Return notes for the caption."""
    if are_categories:
        bins = list(pd.Series(x).groupby(x).indices.values())
    else:
        count = int(np.clip(round(0.75 * np.cbrt(effective_size(weights))), 1, _MAX_BINS))
        bins = in_bins(x, weights, count)
    centres = np.array([quantiles(x[rows], weights[rows], np.array(0.5)) for rows in bins])
    found = np.array([quantiles(values[rows], weights[rows], _LEVELS) for rows in bins])
    sizes = np.array([effective_size(weights[rows]) for rows in bins])

    shown = some_of(len(x), _MAX_DOTS)
    jitter = np.random.default_rng(0).uniform(-0.3, 0.3, len(shown)) * are_categories
    style = dots(len(shown))
    style["alpha"] *= 0.55
    ax.scatter(x[shown] + jitter, values[shown], color="C0", linewidths=0, label="rows", **style)
    # Each bin's band reaches as far as its rows do.
    spans = np.array([[x[rows].min(), x[rows].max()] for rows in bins])
    if are_categories or np.ptp(x) == 0:
        spans += [-0.4, 0.4]
    else:
        spans[:-1, 1] = spans[1:, 0] = (spans[:-1, 1] + spans[1:, 0]) / 2
    is_banded = np.tile([True, True, not are_categories], len(bins))
    edges = spans[:, [0, 1, 1]].ravel()
    for level, own in zip(_LEVELS, found.T, strict=True):
        low, high = _normal_range(level, sizes).repeat(3, axis=1)
        band = ax.fill_between(edges, low, high, is_banded, color="0.5", alpha=0.25, linewidth=0)
        ax.axhline(special.ndtri(level), color="0.4", linewidth=0.7)
        line_style = "none" if are_categories else "-" if level == 0.5 else "--"
        marker = "o" if level == 0.5 else "^" if level > 0.5 else "v"
        (line,) = ax.plot(centres, own, color="C3", ls=line_style, marker=marker, markersize=4)
        line.set_label(f"{level:.0%}")

    limit = max(3.0, min(np.abs(values[shown]).max(), _LIMIT), 1.25 * np.abs(found).max())
    ax.set_ylim(-1.05 * limit, 1.3 * limit)  # with room for the legend
    space_numbers(ax.yaxis)
    entries: list[tuple[Artist, str]] = [(line, "10%, 50%, 90%"), (band, "if the model is right")]
    legend(ax, entries, loc="upper center", ncols=2, columnspacing=1.0)
    beyond = int(((values < -1.05 * limit) | (values > 1.3 * limit)).sum())
    return [
        f"Dots for {len(shown):,} of {len(x):,} residuals" if len(shown) < len(x) else "",
        f"{counted(beyond, 'residual')} off the scale" if beyond else "",
    ]


def _normal_range(level: Floats | float, size: Floats | float) -> Floats:
    """Return the lower and upper bounds of a quantile of so many standard normal values."""
    rank = np.clip(level * size + 0.5, 1, size)
    tails = tails_of(_CHANCE)[:, None]
    return special.ndtri(special.betaincinv(rank, size + 1 - rank, tails))


def _draw_normal_plot(ax: Axes, values: Floats, weights: Floats) -> None:
    order = np.argsort(values)
    levels = middle_ranks(weights[order])
    normal, shown = special.ndtri(levels), np.arange(len(values))
    if len(values) > _MAX_DOTS:
        # Even steps along the axis keep every dot of the tails, and thin out the middle.
        steps = np.linspace(normal[0], normal[-1], _MAX_DOTS // 2)
        shown = np.unique(np.searchsorted(normal, steps))
    normal, values = normal[shown], values[order[shown]]
    style: Style = {**dots(len(shown)), "alpha": 1.0}
    points = ax.scatter(normal, values, color="C0", linewidths=0, zorder=3, label="rows", **style)
    low, high = _normal_range(levels[shown], effective_size(weights))
    band = ax.fill_between(normal, low, high, color="0.5", alpha=0.25, linewidth=0)
    ax.axline((0, 0), slope=1, color="0.4", linewidth=0.7)
    ax.set_xlim(padded(normal))
    for axis in (ax.xaxis, ax.yaxis):
        space_numbers(axis)
    label_axes(ax, "standard normal quantile", "quantile residual")
    legend(ax, [(points, "residuals"), (band, "if the model is right")], loc="upper left")
