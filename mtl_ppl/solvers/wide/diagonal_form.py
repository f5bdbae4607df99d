"""The diagonal form: a variance per coefficient, in time proportional to the design's entries.

The thesis (4.1.4) takes the diagonal of XᵀWX as the precision. With more features than rows, that
lets every feature learn all that a row says, and so underestimates the scales. Here a row's
precision is first discounted by what the features together leave unknown, W / (1 + W·variance),
as in approximate message passing. That is exact in the limit of many uncorrelated features.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from mtl_ppl.data.columns import Design, Floats
from mtl_ppl.data.labels import Indices
from mtl_ppl.kernels.products import Products
from mtl_ppl.solvers.wide.form import Assessment, Columns, Detail, Normal, Spread, WideForm, over
from mtl_ppl.solvers.wide.layout import Powers, TaskLayout, covariance

_MOST_SWEEPS = 50
_TOLERANCE = 1e-4


@dataclass(frozen=True, eq=False)
class DiagonalColumns(Columns):
    prior: Floats
    precision: Floats

    @cached_property
    def curvature(self) -> Floats:
        return self.precision / (1 + self.prior * self.precision)

    @cached_property
    def marginal(self) -> Floats:
        return self.prior / (1 + self.prior * self.precision)

    def curve(self, vectors: Floats) -> Floats:
        return self.curvature * vectors

    def between(self, left: Design, right: Design) -> Floats:
        each = [covariance(left, v, right) for v in self.marginal]
        return np.reshape(each, (len(each), left.shape[0], right.shape[0]))

    def variance(self, design: Design) -> Floats:
        return self.marginal @ (design**2).T

    def draw(self, number: int, rng: np.random.Generator) -> Floats:
        return np.sqrt(self.marginal) * rng.standard_normal((number, *self.marginal.shape))


@dataclass(frozen=True, eq=False)
class DiagonalSpread(Spread):
    kept: Floats  # by each task's own layer, of a change in its prior mean

    def variance(
        self, design: Design, row: Indices, task: Indices, columns: Columns, weights: Floats
    ) -> Floats:
        present, place = np.unique(task, return_inverse=True)
        kept, shared = self.kept[present], weights[present] ** 2 @ columns.marginal
        each = kept * (self.prior.own_of(present) + kept * shared)
        return Products(design**2, row, place, len(present)).forward(each)

    def draw(self, centres: Floats, rng: np.random.Generator) -> Floats:
        noise = np.sqrt(self.prior.own * self.kept) * rng.standard_normal(centres.shape)
        return self.kept * centres + noise


class _Messages(NamedTuple):
    """What rows and features tell one another."""

    unknown: Any  # the variance of each row's predictor, without that row
    discounted: Floats  # each row's precision
    gathered: Floats  # each coefficient's precision
    log_det: float


class DiagonalForm(WideForm):
    columns: DiagonalColumns

    def __init__(
        self, layout: TaskLayout, prior: Normal, precision: Floats, last: WideForm | None = None
    ) -> None:
        super().__init__(layout, prior, precision)
        (shared, own, weights), count = prior, len(prior.shared)
        before = last._unknown if isinstance(last, DiagonalForm) else (0.0, 0.0)
        mine = _exchange(own, precision, layout.powers_by_task, before[0])
        self._of_cells = mine.discounted
        self._kept = 1 / (1 + own * mine.gathered)  # of a change in the prior mean
        self._curvature = mine.gathered * self._kept

        # A feature that a task's own layer pins down says less of the columns.
        offered = weights.T**2 @ self._curvature
        passed = over(offered, weights.T**2 @ mine.gathered)
        seen = (layout.by_row(self._of_cells) @ weights**2).T
        powers = layout.powers_by_column(count)
        ours = _exchange(shared * passed, seen.ravel(), powers, before[1])
        self.columns = DiagonalColumns(shared, passed * ours.gathered)
        self._reached = over(passed * ours.gathered, offered)
        # Of a column's variance on a row, the own layers take up as much as they pass on.
        left = 1 / (1 + seen.ravel() * ours.unknown)
        taken = powers.squares.forward(self.columns.marginal * passed * (1 - passed))
        self._on_rows = (left * (ours.unknown - left * taken)).reshape(seen.shape)
        self._log_det = mine.log_det + ours.log_det
        self._unknown: tuple[Floats, Floats] = mine.unknown, ours.unknown

    def curve(self, vectors: Floats) -> Floats:
        return self._curvature * vectors

    def weigh(self, index: int, values: Floats) -> Floats:
        return self._of_cells[self.layout.tasks[index][1], None] * values

    def assess(self, detail: Detail) -> Assessment:
        (shared, own, weights), cells = self.prior, self.layout.cells
        A, W, marginal = self._of_cells, self.precision, self.columns.marginal
        of_columns = Products(self._on_rows.T, cells.row, cells.task, cells.num_tasks).forward(
            weights**2
        )
        variance = A / W * (self._unknown[0] + A / W * of_columns)
        # The columns explain part of each row, and part of each feature.
        by_row = self.layout.powers_by_task.squares.backward(A * np.minimum(A * of_columns, 1.0))
        by_feature = self._curvature * (weights**2 @ (marginal * self._reached**2))
        explained = self._curvature * by_feature + self._kept**2 * by_row
        # Each degree of freedom that the columns fit is one fewer for the noise or the own layers.
        learned = (shared * self.columns.curvature).sum(axis=1)
        due = max(learned.sum() - (A**2 / W) @ of_columns, 0.0)
        explained *= due / ((own * explained).sum() + 1e-300)
        information = np.maximum(self._curvature - explained, 0.0)
        leverage = self._curvature @ marginal.T
        leverage *= over(learned, (weights**2 * leverage).sum(axis=0))
        if len(own) == 1:
            information = information.sum(axis=0, keepdims=True)
        return Assessment(variance, self.columns.curvature, information, leverage, self._log_det)

    def spread(self) -> Spread:
        return DiagonalSpread(self.prior, self.columns, self._kept)


def _exchange(prior: Floats, precision: Floats, powers: Powers, unknown: Any) -> _Messages:
    """Pass messages until they settle, from a guess at each row's `unknown`.

    The fourth powers take each message's own echo out of its reply, to first order.
    """
    (squares, fourths), variance = powers, prior
    discounted = precision / (1 + precision * unknown)
    for sweep in range(_MOST_SWEEPS):
        gathered = squares.backward(discounted)
        variance = variance if sweep else variance / (1 + prior * gathered)
        echo = fourths.backward(discounted**2)
        gathered += variance * echo
        variance = prior / (1 + prior * gathered)
        unknown = squares.forward(variance) + discounted * fourths.forward(variance**2)
        discounted, previous = precision / (1 + precision * unknown), discounted
        if sweep and (np.abs(discounted - previous) <= _TOLERANCE * previous).all():
            break
    # The Bethe approximation.
    log_det = np.log1p(precision * unknown).sum() + np.log1p(prior * gathered).sum()
    log_det -= np.vdot(variance, gathered + variance * echo / 2)
    return _Messages(unknown, discounted, gathered, log_det)
