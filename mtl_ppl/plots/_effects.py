"""Plot the prediction against one column, for the typical task and for some others."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace
from typing import Any, get_args

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes

from mtl_ppl.data.columns import Floats, MatrixLike, as_dense
from mtl_ppl.data.inputs import some_of
from mtl_ppl.data.labels import Indices, locate
from mtl_ppl.data.table import Grouping, Table
from mtl_ppl.evaluation.drawing import brief
from mtl_ppl.fit import Fit, state_of
from mtl_ppl.kernels.mixtures import NormalMixture
from mtl_ppl.likelihoods.base import RowContext
from mtl_ppl.likelihoods.bernoulli import Bernoulli
from mtl_ppl.likelihoods.binomial import Binomial
from mtl_ppl.likelihoods.softmax import Categorical
from mtl_ppl.plots._canvas import Style, axes_for, require_axes
from mtl_ppl.plots._columns import Positions, response_name
from mtl_ppl.plots._estimates import ROUNDING, percent
from mtl_ppl.plots._factor import require_fit
from mtl_ppl.plots._grid import Grid, grid_of
from mtl_ppl.plots._text import caption, label_axes, legend, names_of, space_numbers
from mtl_ppl.results.intervals import tails_of
from mtl_ppl.results.predictive_draws import Of
from mtl_ppl.results.state import FitState
from mtl_ppl.support.messages import listing, require_choice, require_level

_NUM_CHOSEN, _MAX_NAMED, _MAX_TASKS, _MAX_COMPARED = 5, 10, 200, 5000
# The chosen tasks leave out this share at each end, so that one odd task does not set the scale.
_TAIL = 0.025


def effects(
    fit: Fit,
    term: Hashable | None = None,
    *,
    tasks: Hashable | Iterable[Hashable] | None = None,
    of: Of = "mean",
    level: float = 0.9,
    held: Mapping[Any, Any] | None = None,
    data: MatrixLike | None = None,
    common: MatrixLike | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the prediction against one column: the typical task's with its band, and some tasks'.

    The x axis is the column as the user gave it, and every term that is made from it moves with it.
    A column of categories has points and intervals. A formula's other columns are held at their
    median or commonest value, and those of arrays at their means. The effects of further grouping
    factors are zero. Under `Categorical` each class has a curve. Under `DiscreteChoice` the curve
    is that of an alternative whose only rival has the typical value of every column.

    Args:
        fit: Any fit that has a column.
        term: A column, or a term that is made from one, such as `"log(x)"`. By default, that of the
            largest varying slope in standard units, or else the first.
        tasks: The labels of the tasks to draw, or `[]` for none. By default there are up to five,
            which span the range of the tasks' curves, and under `Categorical` none.
        of: "mean" for the expected response, or "predictor" for the scale of the link. With
            "observation", the band is for a new response of the typical task.
        level: The probability that the band holds at each point. `MAP()` has no band for a mean.
        held: The values of some other columns, as in `{"sex": "F"}`.
        data: Rows from which the range and the typical values are taken, in place of the training
            rows. A loaded fit needs them, unless its file has the rows and each column is a term.
        common: The common columns of `data`, if the tasks were built from arrays.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.
    """
    require_fit(fit, "effects")
    require_axes(ax)
    require_choice("of", of, get_args(Of))
    require_level(level)
    state = state_of(fit)
    grid = grid_of(state, term, {} if held is None else held, data, common)
    table = state.reader.mapped(grid.table)
    classes = state.classes if table.alternatives is not None else ()
    if of == "observation":
        _require_quantity(state, table)
    if len(classes) > _MAX_NAMED:
        raise ValueError(
            f"effects draws up to {_MAX_NAMED} classes, and this fit has {len(classes)}. Use "
            "predict_proba on rows of your own."
        )
    chosen = _named_tasks(state, tasks) if tasks is not None or classes else _spanning(state, table)
    typical, ends, curves = _curves(state, table, chosen, of, level)

    ax = axes_for(ax, 4.4, 7.0)
    positions = Positions.of(grid.values, grid.are_categories)
    positions.tick(ax)
    space_numbers(ax.yaxis)
    labels = state.task_index.labels
    names = [f"{brief(labels.name or 'task', 15)} {name}" for name in names_of(labels[chosen])]
    entries = _draw(ax, positions, typical, ends, curves, names, classes)
    label_axes(ax, positions.named(grid.name), _quantity(state, table, of))
    legend(ax, entries, loc="center left", bbox_to_anchor=(1, 0.5))
    caption(ax, *_notes(grid, ends is not None, of, level))
    return ax


def _require_quantity(state: FitState, table: Table) -> None:
    """Refuse a band for a new response, unless that is a number on the scale of the curve."""
    if isinstance(state.likelihood, Bernoulli | Binomial | Categorical) or table.alternatives:
        raise ValueError(
            f"{state.likelihood} has a curve of probabilities, and a new response is not on that "
            "scale. Use of='mean'."
        )


def _named_tasks(state: FitState, tasks: Hashable | Iterable[Hashable] | None) -> Indices:
    labels = state.task_index.labels
    is_one = not pd.api.types.is_list_like(tasks) or (isinstance(tasks, tuple) and tasks in labels)
    wanted = [] if tasks is None else [tasks] if is_one else list(tasks)  # type: ignore[arg-type]
    if len(wanted) > _MAX_TASKS:
        raise ValueError(f"effects draws up to {_MAX_TASKS} tasks, but was given {len(wanted):,}.")
    given = pd.Index(wanted, tupleize_cols=False)
    if ((places := locate(given, labels)) < 0).any():
        raise ValueError(
            f"The fit has no task {listing(given[places < 0])}. Its tasks are {listing(labels)}."
        )
    return places


def _spanning(state: FitState, table: Table) -> Indices:
    """Return tasks at even ranks along the direction in which their curves differ most."""
    coef = state.posterior.coef_mean
    some = some_of(len(coef), _MAX_COMPARED)
    if not len(some):
        return some
    predictors = as_dense(table.as_compared().design[:, : coef.shape[1]] @ coef[some].T).T
    differences = predictors - predictors.mean(axis=0)
    if np.abs(differences).max() <= ROUNDING * np.abs(predictors).max():
        return some[:0]
    direction = np.linalg.eigh(differences.T @ differences)[1][:, -1]
    order = np.argsort(-differences @ direction * np.copysign(1, direction.sum()), kind="stable")
    ranks = np.linspace(_TAIL, 1 - _TAIL, _NUM_CHOSEN) * (len(some) - 1)
    return some[order[np.unique(ranks.round().astype(int))]]


def _curves(
    state: FitState, table: Table, tasks: Indices, of: Of, level: float
) -> tuple[Floats, Floats | None, list[Floats]]:
    """Return the typical task's curve, the ends of its band, and each task's curve.

    Each is points by classes, with one class unless the likelihood is `Categorical`.
    """
    likelihood, sets = state.likelihood, table.alternatives

    def quantiles(eta: NormalMixture, context: RowContext, _: Indices) -> Floats:
        if of == "predictor":
            return np.stack([eta.quantile(tail) for tail in tails_of(level)])
        quantile = likelihood.mean_quantile if of == "mean" else likelihood.predictive_quantile
        return np.stack([quantile(eta, context, tail) for tail in tails_of(level)])

    def by_class(values: Floats) -> Floats:
        if sets is None:
            return values[..., None]
        return values if sets.num_classes else values[..., ::2, None]

    prediction = state.prediction("typical", None)
    with prediction.checking([table], "prior") as (checked,):
        typical = by_class(prediction.mean(checked, of == "predictor"))
        ends = by_class(prediction.per_row(checked, quantiles, "interval"))
    prediction = state.prediction("task", None)
    each = [_of_task(state, checked, task) for task in tasks]
    curves = [by_class(prediction.mean(own, of == "predictor")) for own in each]
    has_width = (ends[1] - ends[0]).max() > ROUNDING * np.abs(typical).max()
    return typical, ends if has_width else None, curves


def _of_task(state: FitState, table: Table, task: int) -> Table:
    """Return the rows as those of a fitted task, with no effect of any further factor."""
    index, groups = state.task_index, {}
    further = zip(table.groups.items(), index.joints[1:], index.labels_by_factor[1:], strict=True)
    for (name, own), joint, labels in further:
        # At their centres, a factor's columns are all zero in standard units.
        design = np.tile(joint.units.coefficients.column_centres, (len(own.level), 1))
        groups[name] = Grouping(design, own.level, labels[:1])
    return replace(table, labels=index.labels[[task]], groups=groups)


def _draw(
    ax: Axes,
    positions: Positions,
    typical: Floats,
    ends: Floats | None,
    curves: list[Floats],
    names: list[str],
    classes: tuple[Hashable, ...],
) -> list[tuple[Artist, str]]:
    """Draw the curves, and return the legend's entries."""
    are_points = positions.categories is not None
    entries: list[tuple[Artist, str]] = []
    marks: Style = {"marker": "o", "linestyle": "none"} if are_points else {}
    is_named = len(curves) <= _MAX_NAMED and not classes
    for code, name in enumerate(map(brief, classes or ["typical task"])):
        colour = f"C{code}" if classes else "0.1"
        x = positions.x + are_points * 0.5 * ((code + 0.5) / typical.shape[1] - 0.5)
        (line,) = ax.plot(x, typical[:, code], color=colour, lw=2.2, zorder=4, label=name, **marks)
        entries.append((line, name))
        if ends is not None and are_points:
            ax.vlines(x, ends[0, :, code], ends[1, :, code], colour, linewidth=2, zorder=4)
        elif ends is not None:
            ax.fill_between(x, *ends[..., code], color=colour, alpha=0.16, linewidth=0)
        for number, (curve, task) in enumerate(zip(curves, names, strict=True)):
            style: Style = {"color": f"C{number if is_named else code}", "linewidth": 1.1}
            style |= {} if is_named else {"linewidth": 0.7, "alpha": 0.5}
            style |= {"marker": "o", "markersize": 3, "linestyle": ":"} if are_points else {}
            (line,) = ax.plot(x, curve[:, code], label=task, **style)
            entries += [(line, task)] * is_named
    if curves and not is_named:
        entries.append((line, names[0] if len(names) == 1 else f"{len(names)} tasks"))
    return entries


def _quantity(state: FitState, table: Table, of: Of) -> str:
    """Return the name of what the y axis shows."""
    sets, response = table.alternatives, response_name(state)
    chance = "log odds" if of == "predictor" else "probability"
    if sets is not None:
        return f"{chance} of the class" if sets.num_classes else f"{chance} of being chosen"
    if isinstance(state.likelihood, Bernoulli | Categorical):
        return f"{chance} of {response} = {state.classes[1]}"
    if isinstance(state.likelihood, Binomial):
        return f"{chance} of {response}"
    if of == "predictor" and not state.likelihood.mean_is_predictor:
        return f"linear predictor of {response}"
    return response if of == "observation" else f"expected {response}"


def _notes(grid: Grid, has_band: bool, of: Of, level: float) -> list[str]:
    subject = "a new response" if of == "observation" else "the typical task"
    where = "At" if grid.table.alternatives is None else "Against one rival with"
    return [
        f"{where} {grid.held}" if grid.held else "",
        f"no effect of {listing(grid.table.groups)}" if grid.table.groups else "",
        f"{percent(level)} interval for {subject}" if has_band else "",
    ]
