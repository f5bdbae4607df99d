"""The diagonal form: a variance per coefficient, in time proportional to the design's entries.

The thesis (4.1.4) takes the diagonal of XᵀWX as the precision. With more features than rows, that
credits each feature with all of a row's information, and so underestimates the scales. Here a row's
precision is first discounted to W / (1 + W · variance), where the variance is that of the row's
predictor given the other rows. See `message_passing`. That is exact in the limit of many
uncorrelated features, and for indicators of one factor.
"""

from dataclasses import dataclass, replace

import numpy as np

from mtl_ppl.data.columns import Design, Floats
from mtl_ppl.data.labels import Indices
from mtl_ppl.kernels.products import Products
from mtl_ppl.solvers.wide.form import (
    Assessment,
    Columns,
    Detail,
    Normal,
    PosteriorCovariance,
    WideForm,
    over,
)
from mtl_ppl.solvers.wide.layout import TaskLayout, covariance
from mtl_ppl.solvers.wide.message_passing import Messages, pass_messages
from mtl_ppl.support.concurrency import cached_property


@dataclass(frozen=True, eq=False)
class DiagonalColumns(Columns):
    """The shared columns' covariance, with all entries independent."""

    prior: Floats  # the variances, as columns by terms
    precision: Floats  # what the data adds to the prior precision

    @cached_property
    def curvature(self) -> Floats:
        return self.precision / (1 + self.prior * self.precision)

    @cached_property
    def marginal(self) -> Floats:
        return self.prior / (1 + self.prior * self.precision)

    def curvature_times(self, vectors: Floats) -> Floats:
        return self.curvature * vectors

    def cross_covariance(self, left: Design, right: Design) -> Floats:
        variances = [covariance(left, v, right) for v in self.marginal]
        return np.reshape(variances, (len(variances), left.shape[0], right.shape[0]))

    def variance(self, design: Design) -> Floats:
        return self.marginal @ (design**2).T

    def draw(self, number: int, rng: np.random.Generator) -> Floats:
        return np.sqrt(self.marginal) * rng.standard_normal((number, *self.marginal.shape))


@dataclass(frozen=True, eq=False)
class DiagonalCovariance(PosteriorCovariance):
    kept: Floats  # each own coefficient's posterior variance over its prior variance

    def variance(
        self, design: Design, row: Indices, task: Indices, columns: Columns, weights: Floats
    ) -> Floats:
        present, place = np.unique(task, return_inverse=True)
        kept = self.kept[present]
        shared = weights[present] ** 2 @ columns.marginal
        variances = kept * (self.prior.own_of(present) + kept * shared)
        return Products(design**2, row, place, len(present)).forward(variances)

    def of_tasks(self, tasks: Indices) -> "DiagonalCovariance":
        return replace(self, prior=self._prior_of(tasks), kept=self.kept[tasks])

    def draw(self, centres: Floats, rng: np.random.Generator) -> Floats:
        noise = np.sqrt(self.prior.own * self.kept) * rng.standard_normal(centres.shape)
        return self.kept * centres + noise


class DiagonalForm(WideForm):
    columns: DiagonalColumns
    # Those of the own layers and of the shared columns, for the next warm start.
    messages: tuple[Messages, Messages]

    def __init__(
        self, layout: TaskLayout, prior: Normal, precision: Floats, last: WideForm | None = None
    ) -> None:
        super().__init__(layout, prior, precision)
        shared, own, weights = prior.shared, prior.own, prior.weights
        own_start, shared_start = last.messages if isinstance(last, DiagonalForm) else (None, None)
        own_messages = pass_messages(own, precision, layout.by_task, own_start)
        self._discounted = own_messages.discounted
        self._kept = 1 / (1 + own * own_messages.coef_precision)
        self._curvature = own_messages.coef_precision * self._kept

        # What a task's own layer can explain by a feature is no evidence about the shared columns.
        available = weights.T**2 @ self._curvature
        if_independent = weights.T**2 @ layout.by_task.squares.backward(self._discounted)
        passed_fraction = np.minimum(over(available, if_independent), 1.0)
        row_precision = (layout.as_rows_by_tasks(self._discounted) @ weights**2).T
        by_column = layout.by_column(len(shared))
        shared_messages = pass_messages(
            shared * passed_fraction, row_precision.ravel(), by_column, shared_start
        )
        self.columns = DiagonalColumns(shared, passed_fraction * shared_messages.coef_precision)
        self._used_fraction = over(passed_fraction * shared_messages.coef_precision, available)
        # The variance that each column adds to a row's predictor, less what the own layers absorb.
        left = 1 / (1 + row_precision.ravel() * shared_messages.cavity_variance)
        taken = by_column.squares.forward(
            self.columns.marginal * passed_fraction * (1 - passed_fraction)
        )
        self._on_rows = (left * (shared_messages.cavity_variance - left * taken)).reshape(
            row_precision.shape
        )
        self._log_det = own_messages.log_det + shared_messages.log_det
        self.column_log_dets = np.log1p(shared * self.columns.precision).sum(axis=1)
        self.messages = own_messages, shared_messages

    def curvature_times(self, vectors: Floats) -> Floats:
        return self._curvature * vectors

    def curvature_along(self, directions: Floats) -> Floats:
        result = np.zeros((len(self.prior.weights), len(directions), len(directions)))
        on_rows = self.layout.observations.design @ directions.T
        for task, positions in self.layout.tasks:
            values = on_rows[self.layout.observations.row[positions]]
            result[task] = values.T * self._discounted[positions] @ values
        return result

    def assess(self, detail: Detail) -> Assessment:
        shared, own, weights = self.prior.shared, self.prior.own, self.prior.weights
        observations = self.layout.observations
        A, W, marginal = self._discounted, self.precision, self.columns.marginal
        products = Products(
            self._on_rows.T, observations.row, observations.task, observations.num_tasks
        )
        of_columns = products.forward(weights**2)
        own_messages, _ = self.messages
        variance = A / W * (own_messages.cavity_variance + A / W * of_columns)
        # The columns explain part of each row, and part of each feature.
        by_row = self.layout.by_task.squares.backward(A * np.minimum(A * of_columns, 1.0))
        by_feature = self._curvature * (weights**2 @ (marginal * self._used_fraction**2))
        explained = self._curvature * by_feature + self._kept**2 * by_row
        # Each degree of freedom that the columns fit is one fewer for the noise or the own layers.
        column_df = (shared * self.columns.curvature).sum(axis=1)
        remaining_df = max(column_df.sum() - (A**2 / W) @ of_columns, 0.0)
        explained *= remaining_df / ((own * explained).sum() + 1e-300)
        information = np.maximum(self._curvature - explained, 0.0)
        leverage = self._curvature @ marginal.T
        leverage *= over(column_df, (weights**2 * leverage).sum(axis=0))
        if len(own) == 1:
            information = information.sum(axis=0, keepdims=True)
        return Assessment(
            predictor_variance=variance,
            shared_information=self.columns.curvature,
            own_information=information,
            leverage=leverage,
            log_det=self._log_det,
        )

    def spread(self) -> PosteriorCovariance:
        return DiagonalCovariance(self.prior, self.columns, self._kept)
