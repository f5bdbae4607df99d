"""Plot how often things happened against how often the fit said that they would."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from scipy import special

from mtl_ppl.data.columns import ColumnLike, Floats, MatrixLike
from mtl_ppl.data.inputs import some_of
from mtl_ppl.data.labels import Indices
from mtl_ppl.data.table import Given, Purpose, Table
from mtl_ppl.engines.map.engine import MAP
from mtl_ppl.evaluation.drawing import brief
from mtl_ppl.fit import Fit, state_of
from mtl_ppl.kernels.mixtures import NormalMixture
from mtl_ppl.likelihoods.base import RowContext
from mtl_ppl.plots._bins import effective_size, in_bins, weights_of
from mtl_ppl.plots._canvas import axes_for, padded, require_axes
from mtl_ppl.plots._columns import response_name
from mtl_ppl.plots._estimates import percent
from mtl_ppl.plots._factor import require_fit
from mtl_ppl.plots._residuals import NO_DRAWS
from mtl_ppl.plots._text import caption, label_axes, legend, space_numbers
from mtl_ppl.results.predicting import GroupLabels
from mtl_ppl.results.residuals import under_one_draw
from mtl_ppl.results.sources import NewTasks
from mtl_ppl.results.state import FitState
from mtl_ppl.support.messages import counted, require_level, require_whole

_COVERAGES = np.array([0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99])
_MAX_BINS, _MAX_CLASSES = 12, 6
# The most held-out rows whose probabilities are worked out, and whose responses are simulated.
_MAX_PREDICTED, _MAX_SIMULATED = 50_000, 10_000
_NUM_SIMULATIONS = 399


class _Events(NamedTuple):
    """Things that may happen: a row's success or class, or its falling inside an interval."""

    chance: Floats
    share: Floats  # of its trials in which it happened
    weights: Floats  # times the trials
    variances: Floats  # of the weighted share, in units of one trial's variance
    task: Indices

    def select(self, rows: Indices | slice) -> "_Events":
        return _Events._make(field[rows] for field in self)


def calibration(
    fit: Fit,
    data: MatrixLike | None = None,
    y: MatrixLike | ColumnLike | None = None,
    *,
    bins: int | None = None,
    level: float = 0.9,
    seed: int = 0,
    task: ColumnLike | None = None,
    groups: GroupLabels | None = None,
    common: MatrixLike | None = None,
    offset: ColumnLike | None = None,
    weights: ColumnLike | None = None,
    trials: ColumnLike | None = None,
    choice_set: ColumnLike | None = None,
    covariates: MatrixLike | None = None,
    new_tasks: NewTasks = "warn",
    ax: Axes | None = None,
) -> Axes:
    """Draw what was observed against what was predicted. A right model is on the diagonal.

    For successes, classes and choices, the rows are put in bins by their predicted probability, and
    each bin has the share that happened. Up to six classes have a line each, and more are pooled.
    For other responses, the plot has the share of the rows inside their central predictive
    intervals, against the intervals' level. A count on an interval's edge is inside it by chance,
    so that whole numbers do not make the intervals look too wide.

    Args:
        fit: Any fit.
        data: Held-out rows with their responses. They and the keywords from `task` to `new_tasks`
            are as for `log_predictive`, except that weights of every type count. By default the
            fitted rows are used, under one posterior draw, since their posterior means have been
            pulled toward their responses. That checks the likelihood, but not the predictions.
        y: The responses, if the tasks were built from arrays.
        bins: The most bins of probabilities. By default it suits the number of rows.
        level: The probability in each bar, which shows the sampling error of the observed share.
        seed: For the posterior draws.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.
    """
    require_fit(fit, "calibration")
    require_axes(ax)
    require_level(level)
    require_whole("seed", seed, 0)
    if bins is not None:
        require_whole("bins", bins, 1)
    state, rng = state_of(fit), np.random.default_rng(seed)
    arguments = Given.of(data, y, task, common, offset, weights, trials, groups, choice_set)
    if data is None:
        arguments.refuse(*Given._fields[1:-1], because="no data was given")
        if covariates is not None:
            raise ValueError("covariates= has no meaning here: no data was given.")
        if state.training_rows.sizes_left_out:
            raise ValueError(
                "This fit was saved without its training rows. Pass held-out rows as data=."
            )
        table = state.training_rows.tables[0]
    else:
        table = state.reader.read(arguments, Purpose.FIT)
    has_trials = table.trials is not None and not state.likelihood.takes_precision
    has_chances = bool(state.classes or table.alternatives or has_trials)
    if bins is not None and not has_chances:
        raise ValueError(f"bins= is for probabilities, and {state.likelihood} predicts none.")

    if data is None:
        pieces = list(_of_fitted(state, has_chances, rng))
        events = _Events._make(map(np.concatenate, zip(*pieces, strict=True)))
        how = NO_DRAWS if isinstance(state.engine, MAP) else "in one posterior draw"
        notes = [f"Fitted rows, {how}", "pass data= to test predictions"]
    else:
        size, noun = (
            len(table.task),
            "held-out " + ("choice" if table.alternatives and not state.classes else "row"),
        )
        used = some_of(size, _MAX_PREDICTED if has_chances else _MAX_SIMULATED)
        table = table if len(used) == size else table.only(np.isin(np.arange(size), used))
        events = _of_held_out(state, table, has_chances, covariates, new_tasks, rng)
        notes = [f"{len(used):,} of " * (len(used) < size) + counted(size, noun)]

    if not events.weights.any():
        raise ValueError("Every row has zero trials, so there is nothing to draw.")
    series = _by_bin(state, events, bins) if has_chances else {"": _by_coverage(events)}
    ax = axes_for(ax, 4.8, 5.2)
    _draw(ax, series, level, by_task=data is not None)
    if has_chances:
        label_axes(ax, "predicted probability", "observed share")
    else:
        label_axes(ax, "level of the central interval", "share of rows inside it")
    if len(state.classes) > _MAX_CLASSES:
        notes.append(f"{len(state.classes)} classes pooled")
    caption(ax, *notes, f"{percent(level)} bars")
    return ax


def _of_fitted(state: FitState, has_chances: bool, rng: np.random.Generator) -> Iterator[_Events]:
    count = len(state.classes)
    for batch in under_one_draw(state.task_index, state.undetermined, state.training_rows, rng):
        if not has_chances:
            yield _ranked(batch.table, special.ndtr(batch.residuals(rng)))
            continue
        chances = batch.mean
        if count and batch.table.alternatives is None:
            eta = NormalMixture(batch.predictor[None], *np.zeros((2, 1, len(batch.y))))
            chances = batch.likelihood.class_probabilities(eta, batch.context, count).T.ravel()
        yield _outcomes(batch.table, batch.y, chances, count)


def _of_held_out(
    state: FitState,
    table: Table,
    has_chances: bool,
    covariates: object,
    new_tasks: NewTasks,
    rng: np.random.Generator,
) -> _Events:
    y, likelihood, count = state.coded_response(table), state.likelihood, len(state.classes)
    prediction = state.prediction("task", covariates)

    def of_classes(eta: NormalMixture, context: RowContext, _: Indices) -> Floats:
        return likelihood.class_probabilities(eta, context, count)

    with prediction.checking([replace(table, y=None)], new_tasks) as (checked,):
        if table.alternatives is not None:
            chances = prediction.mean(checked).ravel()[table.alternatives.place]
        elif count:
            chances = prediction.per_row(checked, of_classes)[:, table.kept].T.ravel()
        elif has_chances:
            chances = prediction.mean(checked)[table.kept]
        else:
            # A response's rank among simulated ones, with ties broken at random, is uniform.
            observed, below, tied = likelihood.decode(y), np.zeros(len(y)), np.ones(len(y))
            for (simulated,) in prediction.draws([checked], "observation", _NUM_SIMULATIONS, rng):
                below += (simulated < observed).sum(axis=0)
                tied += (simulated == observed).sum(axis=0)
            return _ranked(table, (below + tied * rng.random(len(y))) / (_NUM_SIMULATIONS + 1))
    return _outcomes(table, y, chances, count)


def _outcomes(table: Table, y: Floats, chances: Floats, num_classes: int) -> _Events:
    """Return an event for each row, or for each of its classes or alternatives."""
    trials, of_event = np.ones(len(y)), np.arange(len(y))
    if num_classes:
        share = (y[:, None] == np.arange(num_classes)).ravel()
        of_event = of_event.repeat(num_classes)
    elif table.alternatives is not None:
        share, of_event = table.alternatives.is_chosen(y), table.alternatives.observation
    else:
        assert table.trials is not None
        share, trials = y / np.maximum(table.trials, 1), table.trials
    weights = weights_of(table)
    # A frequency is so many more trials, and a sampling weight only magnifies the same ones.
    variances = trials * (weights**2 if table.weight_type == "sampling" else weights)
    return _Events(
        chance=chances,
        share=share.astype(float),
        weights=(weights * trials)[of_event],
        variances=variances[of_event],
        task=table.task[of_event],
    )


def _ranked(table: Table, ranks: Floats) -> _Events:
    """Return rows whose `chance` is the level of the narrowest central interval that holds them."""
    weights = weights_of(table)
    # The copies that a frequency stands for share one rank, so they add nothing to its precision.
    return _Events(np.abs(2 * ranks - 1), np.ones(len(ranks)), weights, weights**2, table.task)


def _by_coverage(rows: _Events) -> Iterator[_Events]:
    for level in _COVERAGES:
        inside = (rows.chance <= level).astype(float)
        yield rows._replace(chance=np.full(len(inside), level), share=inside)


def _by_bin(state: FitState, events: _Events, most: int | None) -> dict[str, Iterator[_Events]]:
    """Return the bins of each line, by its name."""
    count, lines = len(state.classes), {"": events}
    if count <= _MAX_CLASSES:
        # Of two classes, one's line is the other's turned upside down.
        for code, name in list(enumerate(state.classes))[int(count == 2) :]:
            lines[f"{brief(response_name(state))} = {brief(name)}"] = events.select(
                slice(code, None, count)
            )

    def binned(line: _Events) -> Iterator[_Events]:
        line = line.select(np.flatnonzero(line.weights))
        size = min(
            line.weights.sum() ** 2 / line.variances.sum(), 50 * effective_size(line.weights)
        )
        number = most or int(np.clip(np.sqrt(size) / 3, 2, _MAX_BINS))
        return map(line.select, in_bins(line.chance, line.weights, number))

    return {name: binned(line) for name, line in lines.items() if name or len(lines) == 1}


def _point(events: _Events, level: float, by_task: bool) -> list[float]:
    """Return the predicted and the observed share, and Wilson's interval for the second.

    Held-out rows of one task share the error in its coefficients. With `by_task`, the interval is
    widened as far as the tasks differ by more than independent rows would.
    """
    total = events.weights.sum()
    predicted, observed = (events.weights @ x / total for x in (events.chance, events.share))
    size = total**2 / events.variances.sum()
    if by_task and 0 < observed < 1 and (tasks := len(np.unique(events.task))) > 1:
        errors = events.weights * (events.share - events.chance - (observed - predicted)) / total
        variance = (np.bincount(events.task, errors) ** 2).sum() * tasks / (tasks - 1)
        size /= max(1, size * variance / (observed * (1 - observed)))
    added = special.ndtri((1 + level) / 2) ** 2 / size
    centre = (observed + added / 2) / (1 + added)
    half = np.sqrt(max(added * observed * (1 - observed), 0) + added**2 / 4) / (1 + added)
    return [predicted, observed, centre - half, centre + half]


def _draw(ax: Axes, series: dict[str, Iterator[_Events]], level: float, by_task: bool) -> None:
    entries: list[tuple[Artist, str]] = []
    drawn = []
    for index, (name, bins) in enumerate(series.items()):
        points = np.array([_point(events, level, by_task) for events in bins])
        predicted, observed, low, high = points.T
        (line,) = ax.plot(predicted, observed, "o-", color=f"C{index}", markersize=4, linewidth=1)
        line.set_label(name or "rows")
        ax.vlines(predicted, low, high, f"C{index}", linewidth=1.5, alpha=0.6)
        entries += [(line, name)] * bool(name)
        drawn.append(points.ravel())
    limits = padded(np.concatenate(drawn), 0.04)
    (diagonal,) = ax.plot(limits, limits, color="0.4", linewidth=0.7, zorder=1)
    ax.set(xlim=limits, ylim=limits)
    for axis in (ax.xaxis, ax.yaxis):
        space_numbers(axis)
    legend(ax, [*entries, (diagonal, "if the model is right")], loc="upper left")
