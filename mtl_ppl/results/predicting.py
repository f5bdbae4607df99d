"""The methods of `Fit` that predict rows."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Literal, TypeAlias, get_args

import numpy as np
import pandas as pd

from mtl_ppl.data.columns import ColumnLike, Floats, MatrixLike
from mtl_ppl.data.labels import Indices, locate
from mtl_ppl.data.table import Given, Purpose, Table
from mtl_ppl.data.weights import check_new_weights
from mtl_ppl.kernels.mixtures import NormalMixture
from mtl_ppl.likelihoods.base import RowContext
from mtl_ppl.results.choices import Statistic
from mtl_ppl.results.contrast import Averages, contrast
from mtl_ppl.results.predictive_draws import Of
from mtl_ppl.results.residuals import quantile_residuals
from mtl_ppl.results.sources import At, NewTasks
from mtl_ppl.results.state import FitState
from mtl_ppl.results.task_index.base import Asked
from mtl_ppl.support.limits import require_memory
from mtl_ppl.support.messages import counted, listing, require_choice, require_level, require_whole

# The label of each row under each further grouping factor, for tasks that were built from arrays.
GroupLabels: TypeAlias = Mapping[str, ColumnLike] | pd.DataFrame

_OF_A_SIDE = "data", "task", "groups", "common", "offset", "trials", "choice_set"


class Predicting:
    """What a fit says of rows: new ones, or with no data those that it has seen."""

    _state: FitState

    def predict(
        self,
        data: MatrixLike | None = None,
        *,
        at: At = "task",
        task: ColumnLike | None = None,
        groups: GroupLabels | None = None,
        common: MatrixLike | None = None,
        offset: ColumnLike | None = None,
        choice_set: ColumnLike | None = None,
        covariates: MatrixLike | None = None,
        new_tasks: NewTasks = "warn",
    ) -> Floats:
        """Return each row's predictive mean: for `Bernoulli`, the positive class's probability.

        For `DiscreteChoice` it is the row's probability within its set, and for `Categorical` with
        three or more classes it is `predict_proba`. With no data, these are the fitted values.
        """
        arguments = Given.of(
            data, task=task, groups=groups, common=common, offset=offset, choice_set=choice_set
        )
        tables = self._read(arguments, at, covariates)
        return self._per_row(tables, at, covariates, new_tasks, self._mean)

    def predict_proba(
        self,
        data: MatrixLike | None = None,
        *,
        at: At = "task",
        task: ColumnLike | None = None,
        groups: GroupLabels | None = None,
        common: MatrixLike | None = None,
        offset: ColumnLike | None = None,
        covariates: MatrixLike | None = None,
        new_tasks: NewTasks = "warn",
    ) -> Floats:
        """Return the probability of each class, on the last axis, the positive class last."""
        state = self._state
        if not state.classes:
            raise ValueError(f"{state.likelihood} has no classes; use predict.")
        arguments = Given.of(data, task=task, groups=groups, common=common, offset=offset)
        tables = self._read(arguments, at, covariates)
        if tables[0].alternatives is not None:
            return self._per_row(tables, at, covariates, new_tasks, self._mean)

        def probabilities(eta: NormalMixture, context: RowContext, _: Indices) -> Floats:
            return state.likelihood.class_probabilities(eta, context, len(state.classes))

        return np.moveaxis(self._per_row(tables, at, covariates, new_tasks, probabilities), 0, -1)

    def predict_interval(
        self,
        data: MatrixLike | None = None,
        level: float = 0.9,
        of: Literal["observation", "mean"] = "observation",
        *,
        at: At = "task",
        task: ColumnLike | None = None,
        groups: GroupLabels | None = None,
        common: MatrixLike | None = None,
        offset: ColumnLike | None = None,
        weights: ColumnLike | None = None,
        trials: ColumnLike | None = None,
        choice_set: ColumnLike | None = None,
        covariates: MatrixLike | None = None,
        new_tasks: NewTasks = "warn",
    ) -> pd.DataFrame:
        """Return the `lower`, `median` and `upper` of a central interval for each row.

        The interval is for a new observation, or with `of="mean"` for its expected value. For
        multi-output tasks, each of the three is a frame of rows by tasks, and for `Categorical` one
        of rows by classes. With precision weights, a new observation has the weight in their
        column, or in `weights=`.
        """
        require_level(level)
        if of not in ("observation", "mean"):
            raise ValueError(f"of must be 'observation' or 'mean', not {of!r}.")
        state = self._state
        arguments = Given.of(
            data,
            task=task,
            groups=groups,
            common=common,
            offset=offset,
            weights=weights,
            trials=trials,
            choice_set=choice_set,
        )
        tables = self._read(arguments, at, covariates)
        table = tables[0]
        check_new_weights(arguments, table, needed=of == "observation")
        cuts = {"lower": (1 - level) / 2, "median": 0.5, "upper": (1 + level) / 2}
        likelihood = state.likelihood
        quantile = likelihood.mean_quantile if of == "mean" else likelihood.predictive_quantile

        def quantiles(eta: NormalMixture, context: RowContext, _: Indices) -> Floats:
            return np.stack([quantile(eta, context, probability) for probability in cuts.values()])

        values = self._per_row(tables, at, covariates, new_tasks, quantiles, asked="interval")
        index = data.index if isinstance(data, pd.DataFrame | pd.Series) else None
        if values.ndim == 2:
            return pd.DataFrame(values.T, index, list(cuts))
        outputs = table.labels if len(tables) == 1 else state.task_index.labels
        levels = [outputs] * (table.kept.ndim - 1)
        levels += [list(state.classes)] * (table.alternatives is not None)
        columns = pd.MultiIndex.from_product([list(cuts), *levels])
        return pd.DataFrame(values.swapaxes(0, 1).reshape(-1, len(columns)), index, columns)

    def predict_draws(
        self,
        data: MatrixLike | None = None,
        n: int = 1000,
        of: Of = "mean",
        at: At = "task",
        seed: int = 0,
        *,
        task: ColumnLike | None = None,
        groups: GroupLabels | None = None,
        common: MatrixLike | None = None,
        offset: ColumnLike | None = None,
        weights: ColumnLike | None = None,
        trials: ColumnLike | None = None,
        choice_set: ColumnLike | None = None,
        covariates: MatrixLike | None = None,
        new_tasks: NewTasks = "warn",
    ) -> Floats:
        """Return `n` joint posterior draws of the rows: a first axis of draws, then as `predict`.

        All the rows of a draw have the same coefficients, so any function of several rows, such as
        a total or the best of them, has its posterior too. `of` is "mean" for the expected
        response, "predictor" for the linear predictor, or "observation" for a new response. Under
        `DiscreteChoice` and `Categorical`, a new response is 1 for the chosen row or class, and 0
        for the others.
        """
        require_whole("n", n, 1)
        require_whole("seed", seed, 0)
        require_choice("of", of, get_args(Of))
        arguments = Given.of(
            data,
            task=task,
            groups=groups,
            common=common,
            offset=offset,
            weights=weights,
            trials=trials,
            choice_set=choice_set,
        )
        given = self._read(arguments, at, covariates)
        check_new_weights(arguments, given[0], needed=of == "observation")
        size = sum(max(table.kept.size, table.num_predictors) for table in given)
        require_memory(
            2 * n * size,
            f"Keeping {counted(n, 'draw')} of {counted(size, 'prediction')}",
            "Ask for fewer draws or rows, or use contrast for an average over rows.",
        )
        prediction, rng = self._state.prediction(at, covariates), np.random.default_rng(seed)
        with prediction.checking(self._for(given, at, covariates), new_tasks) as tables:
            pieces = [
                self._joined(given, [x.laid_out(own) for x, own in zip(tables, batch, strict=True)])
                for batch in prediction.draws(tables, of, n, rng)
            ]
        return np.concatenate(pieces)

    def log_predictive(
        self,
        data: MatrixLike,
        y: MatrixLike | ColumnLike | None = None,
        *,
        at: At = "task",
        task: ColumnLike | None = None,
        groups: GroupLabels | None = None,
        common: MatrixLike | None = None,
        offset: ColumnLike | None = None,
        weights: ColumnLike | None = None,
        trials: ColumnLike | None = None,
        choice_set: ColumnLike | None = None,
        covariates: MatrixLike | None = None,
        new_tasks: NewTasks = "warn",
    ) -> Floats:
        """Return the log predictive density of each row's response, as that of one row.

        Only precision weights change it. They are taken from their column, or from `weights=`.
        The log probability of a choice stands at its chosen row, and its other rows have 0.
        """
        state = self._state
        arguments = Given.of(
            data,
            y,
            task=task,
            groups=groups,
            common=common,
            offset=offset,
            weights=weights,
            trials=trials,
            choice_set=choice_set,
        )
        (table,) = self._read(arguments, at, covariates, Purpose.SCORE)
        check_new_weights(arguments, table, needed=True)
        response = state.coded_response(table)

        def log_density(eta: NormalMixture, context: RowContext, rows: Indices) -> Floats:
            return state.likelihood.log_predictive(eta, context, response[rows])

        # A class keeps the probability that `predict_proba` gives it.
        asked: Asked = "average" if state.classes else "density"
        values = self._per_row([table], at, covariates, new_tasks, log_density, asked)
        if table.alternatives is not None and not state.classes:
            values[table.alternatives.place[~table.alternatives.is_chosen(response)]] = 0.0
        return values

    def contrast(
        self,
        a: MatrixLike | Mapping[str, object],
        b: MatrixLike | Mapping[str, object],
        of: Of = "mean",
        at: At = "task",
        by: str | Sequence[Hashable] | ColumnLike | None = None,
        level: float = 0.9,
        *,
        weights: ColumnLike | None = None,
        seed: int = 0,
        task: ColumnLike | None = None,
        groups: GroupLabels | None = None,
        common: MatrixLike | None = None,
        offset: ColumnLike | None = None,
        choice_set: ColumnLike | None = None,
        covariates: MatrixLike | None = None,
        new_tasks: NewTasks = "warn",
    ) -> pd.DataFrame:
        """Return the average over rows of a's prediction less b's, with the columns of `summary`.

        A treatment effect is `contrast(frame.assign(treated=1), frame.assign(treated=0))`. Under
        `Categorical` there is a row for each class.

        Args:
            a: Some rows, as `predict` takes them. With arrays, it may also be a dictionary of the
                arguments that differ from b's, as in `{"data": X, "common": treated}`.
            b: As many rows, in the same order. A row that is incomplete in either is left out.
            of: "mean" for the scale of the response, or "predictor" for that of the link, as for a
                log odds ratio. With "observation" the interval allows for the noise of new rows.
            at: Whom the rows are predicted for. With "new", the interval is for the contrast in one
                new task, and so includes the variation between tasks.
            by: Gives a row for each of its values. It names one or more columns of `a`, or has a
                value for each row. For arrays it may be "task".
            level: The probability in the central interval.
            weights: The rows' weights in the average, or the name of their column in `a`.
            seed: For the draws that the interval is taken from.
        """
        require_choice("of", of, get_args(Of))
        require_level(level)
        require_whole("seed", seed, 0)
        state = self._state
        for_both = Given(
            None, task=task, groups=groups, common=common, offset=offset, choice_set=choice_set
        )
        sides = [_side(name, rows, for_both) for name, rows in {"a": a, "b": b}.items()]
        given = [self._read(side, at, covariates)[0] for side in sides]
        averages = Averages.of(sides[0], given, by, weights, state.classes)
        prediction, rng = state.prediction(at, covariates), np.random.default_rng(seed)
        with prediction.checking(self._for(given, at, covariates), new_tasks) as tables:
            return contrast(prediction, tables, averages, of, level, state.chains, rng)

    def residuals(
        self, kind: Literal["quantile", "response"] = "quantile", seed: int = 0
    ) -> Floats:
        """Return a residual for each fitted row, laid out as `predict()` lays out its prediction.

        Args:
            kind: "quantile" residuals are standard normal if the model is right, under every
                likelihood. They are taken from one posterior draw, and so depend on the seed.
                "response" gives the response less `predict()`: under `Binomial` for the share of
                successes, and under `Categorical` for each class.
            seed: For that draw, and for the place of a discrete response within its probability.
        """
        require_choice("kind", kind, ("quantile", "response"))
        require_whole("seed", seed, 0)
        state = self._state
        rows = state.training_rows
        rows.require_rows("residuals")
        if kind == "response":
            return self._joined(rows.tables, rows.responses(state.likelihood)) - self.predict()
        rng = np.random.default_rng(seed)
        each = quantile_residuals(state.task_index, state.undetermined, rows, rng)
        return self._joined(rows.tables, each, has_classes=False)

    def _mean(self, eta: NormalMixture, context: RowContext, _: Indices) -> Floats:
        return self._state.likelihood.predictive_mean(eta, context)

    def _read(
        self, arguments: Given, at: At, covariates: object, purpose: Purpose = Purpose.PREDICT
    ) -> list[Table]:
        """Return the table of the given rows, or with no data that of each batch of fitted ones."""
        require_choice("at", at, get_args(At))
        state = self._state
        if arguments.data is not None or purpose is not Purpose.PREDICT:
            labelled = arguments._replace(has_labels=_reads_labels(at, covariates))
            return [state.reader.read(labelled, purpose)]
        arguments.refuse(*_OF_A_SIDE, "weights", because="no data was given")
        state.training_rows.require_rows("A prediction with no data")
        return [replace(table, y=None) for table in state.training_rows.tables]

    @staticmethod
    def _for(tables: Sequence[Table], at: At, covariates: object) -> list[Table]:
        return [x if _reads_labels(at, covariates) else x.of_one_task() for x in tables]

    def _per_row(
        self,
        given: Sequence[Table],
        at: At,
        covariates: object,
        new_tasks: NewTasks,
        statistic: Statistic,
        asked: Asked = "average",
    ) -> Floats:
        each = [
            self._state.per_row(table, covariates, new_tasks, statistic, asked, at)
            for table in self._for(given, at, covariates)
        ]
        return self._joined(given, each)

    def _joined(
        self, tables: Sequence[Table], results: Sequence[Floats], has_classes: bool = True
    ) -> Floats:
        """Join the results of several batches of rows. Outputs then follow the fit's tasks."""
        if len(tables) == 1:
            return results[0]
        state, sets = self._state, tables[0].alternatives
        axis = -tables[0].kept.ndim - bool(has_classes and sets and sets.num_classes)
        if tables[0].kept.ndim == 2:
            results = [
                _by_output(values, axis + 1, table.labels, state.task_index.labels)
                for table, values in zip(tables, results, strict=True)
            ]
        return np.concatenate(results, axis)


def _reads_labels(at: At, covariates: object) -> bool:
    """Whether rows need their labels. Those of new tasks say which covariates they have."""
    return at == "task" or covariates is not None


def _side(name: str, rows: object, for_both: Given) -> Given:
    """Return the arguments of one side of a contrast."""
    own = dict(rows) if isinstance(rows, Mapping) else {"data": rows}
    if own.get("data") is None or not own.keys() <= set(_OF_A_SIDE):
        raise TypeError(
            f"{name} must be rows as predict takes them, such as frame.assign(dose=1), or a "
            f"dictionary with 'data' and any of {listing(_OF_A_SIDE[1:], 10)}."
        )
    return Given.of(**for_both._asdict() | own)


def _by_output(values: Floats, axis: int, labels: pd.Index, outputs: pd.Index) -> Floats:
    position = locate(outputs, labels)
    is_absent = np.expand_dims(position < 0, tuple(range(1, -axis)))
    return np.where(is_absent, np.nan, values.take(position, axis))
