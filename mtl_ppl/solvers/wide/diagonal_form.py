"""The diagonal form: a variance per coefficient, in time proportional to the design's entries.

The thesis (4.1.4) takes the diagonal of XᵀWX as the precision. With more features than rows, that
credits each feature with all of a row's information, and so underestimates the scales. Here a row's
precision is first discounted to W / (1 + W · variance), where the variance is that of the row's
predictor given the other rows. This is approximate message passing, and it is exact in the limit of
many uncorrelated features.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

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
from mtl_ppl.solvers.wide.layout import Powers, TaskLayout, covariance

_MAX_SWEEPS = 50
_TOLERANCE = 1e-4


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

    def draw(self, centres: Floats, rng: np.random.Generator) -> Floats:
        noise = np.sqrt(self.prior.own * self.kept) * rng.standard_normal(centres.shape)
        return self.kept * centres + noise


class _Messages(NamedTuple):
    """The fixed point of message passing between the rows and the coefficients of one layer."""

    cavity_variance: Floats  # the variance of each row's predictor, without that row
    discounted: Floats  # each row's precision, W / (1 + W · cavity_variance)
    coef_precision: Floats  # what the rows add to each coefficient's prior precision
    log_det: float


class DiagonalForm(WideForm):
    columns: DiagonalColumns
    # The cavity variances of the own layers and the shared columns, for the next warm start.
    cavity_variances: tuple[Floats, Floats]

    def __init__(
        self, layout: TaskLayout, prior: Normal, precision: Floats, last: WideForm | None = None
    ) -> None:
        super().__init__(layout, prior, precision)
        shared, own, weights = prior.shared, prior.own, prior.weights
        own_start, shared_start = (
            last.cavity_variances if isinstance(last, DiagonalForm) else (0.0, 0.0)
        )
        own_messages = _pass_messages(own, precision, layout.powers_by_task, own_start)
        self._discounted = own_messages.discounted
        self._kept = 1 / (1 + own * own_messages.coef_precision)
        self._curvature = own_messages.coef_precision * self._kept

        # What a task's own layer can explain by a feature is no evidence about the shared columns.
        available = weights.T**2 @ self._curvature
        passed_fraction = over(available, weights.T**2 @ own_messages.coef_precision)
        row_precision = (layout.as_rows_by_tasks(self._discounted) @ weights**2).T
        powers = layout.powers_by_column(len(shared))
        shared_messages = _pass_messages(
            shared * passed_fraction, row_precision.ravel(), powers, shared_start
        )
        self.columns = DiagonalColumns(shared, passed_fraction * shared_messages.coef_precision)
        self._used_fraction = over(passed_fraction * shared_messages.coef_precision, available)
        # The variance that each column adds to a row's predictor, less what the own layers absorb.
        left = 1 / (1 + row_precision.ravel() * shared_messages.cavity_variance)
        taken = powers.squares.forward(
            self.columns.marginal * passed_fraction * (1 - passed_fraction)
        )
        self._on_rows = (left * (shared_messages.cavity_variance - left * taken)).reshape(
            row_precision.shape
        )
        self._log_det = own_messages.log_det + shared_messages.log_det
        self.cavity_variances = own_messages.cavity_variance, shared_messages.cavity_variance

    def curvature_times(self, vectors: Floats) -> Floats:
        return self._curvature * vectors

    def precision_times(self, index: int, values: Floats) -> Floats:
        _, positions = self.layout.tasks[index]
        return self._discounted[positions, None] * values

    def assess(self, detail: Detail) -> Assessment:
        shared, own, weights = self.prior.shared, self.prior.own, self.prior.weights
        observations = self.layout.observations
        A, W, marginal = self._discounted, self.precision, self.columns.marginal
        products = Products(
            self._on_rows.T, observations.row, observations.task, observations.num_tasks
        )
        of_columns = products.forward(weights**2)
        own_cavity_variance, _ = self.cavity_variances
        variance = A / W * (own_cavity_variance + A / W * of_columns)
        # The columns explain part of each row, and part of each feature.
        by_row = self.layout.powers_by_task.squares.backward(A * np.minimum(A * of_columns, 1.0))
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


def _pass_messages(
    prior: Floats, precision: Floats, powers: Powers, start: Floats | float
) -> _Messages:
    """Pass messages until they converge, from a first guess at each row's cavity variance.

    The terms in fourth powers are Onsager corrections. To first order, they remove from each
    message the part that its own recipient sent.
    """
    squares, fourths = powers.squares, powers.fourths
    variance = prior
    discounted = precision / (1 + precision * start)
    for sweep in range(_MAX_SWEEPS):
        coef_precision = squares.backward(discounted)
        variance = variance if sweep else variance / (1 + prior * coef_precision)
        reaction = fourths.backward(discounted**2)
        coef_precision += variance * reaction
        variance = prior / (1 + prior * coef_precision)
        cavity_variance = squares.forward(variance) + discounted * fourths.forward(variance**2)
        previous = discounted
        discounted = precision / (1 + precision * cavity_variance)
        if sweep and (np.abs(discounted - previous) <= _TOLERANCE * previous).all():
            break
    # The Bethe approximation.
    log_det = np.log1p(precision * cavity_variance).sum() + np.log1p(prior * coef_precision).sum()
    log_det -= np.vdot(variance, coef_precision + variance * reaction / 2)
    return _Messages(cavity_variance, discounted, coef_precision, log_det)
