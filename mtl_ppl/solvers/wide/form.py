"""The Gaussian posterior of the wide solver: a prior in layers, times one site per observation.

Task k has the coefficients θₖ = Σⱼ wₖⱼ bⱼ + eₖ. The shared columns bⱼ are the mean and the basis,
and eₖ is the task's own layer. Given the columns, each eₖ is integrated out. The columns are
treated as independent of one another.

A form is a way to hold the posterior covariance: `dual_form` uses matrices of rows by rows,
`term_form` matrices of terms by terms, and `diagonal_form` a variance per coefficient. The
posterior means are exact in all three, since conjugate gradients find them, with the form's
covariance as the preconditioner.

Symbols: X is the design, W the Gaussian sites' precisions, and v a layer's prior variances. A
layer's posterior covariance is diag(v) - diag(v) C diag(v). We call C the layer's curvature. For a
single layer, it is Xᵀ (X diag(v) Xᵀ + W⁻¹)⁻¹ X.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from mtl_ppl.data.columns import Design, Floats
from mtl_ppl.data.labels import Indices
from mtl_ppl.solvers.wide.layout import TaskLayout

_MAX_STEPS = 5000
# A squared distance from the posterior mean, in standard deviations, that counts as zero.
_NEGLIGIBLE = 1e-18
# The most that may remain of it, per observation. With very precise rows, a start is so far away
# that a small fraction of the distance would still mislead the updates.
_NEAR = 0.1
# If rounding error keeps a solve from its tolerance, this much of it does no harm.
_HARMLESS = 1e-4


class Normal(NamedTuple):
    """The prior's variances, and each task's weights on the shared columns."""

    shared: Float[np.ndarray, "columns terms"]
    own: Float[np.ndarray, "#tasks terms"]
    weights: Float[np.ndarray, "tasks columns"]

    def own_of(self, task: int | Indices) -> Floats:
        """Return the variances of a task's own layer, whether or not all tasks share them."""
        return self.own[task % len(self.own)]


class Means(NamedTuple):
    """The posterior means of the shared columns and of the tasks' own layers."""

    shared: Float[np.ndarray, "columns terms"]
    own: Float[np.ndarray, "tasks terms"]

    def coef(self, weights: Floats) -> Float[np.ndarray, "tasks terms"]:
        return weights @ self.shared + self.own


class Detail(NamedTuple):
    """What an update needs entry by entry. Of the rest, a form may give only the average."""

    shared: bool  # the information about each slope of the shared columns
    own: bool  # and of the own layers
    rows: bool  # the variance of each predictor, whose average is weighted by the precisions


class Assessment(NamedTuple):
    """What the updates of the sites and variances need from the posterior covariance.

    A coefficient's information is its entry on the diagonal of the curvature. It is -2 times the
    derivative of the log evidence in that coefficient's prior variance, if its posterior mean is 0.
    """

    predictor_variance: Float[np.ndarray, " observations"]  # of the linear predictor
    shared_information: Float[np.ndarray, "columns terms"]
    own_information: Float[np.ndarray, "#tasks terms"]  # added up if the tasks share variances
    leverage: Float[np.ndarray, "tasks columns"]  # the curvature in wₖⱼ that bⱼ's variance adds
    log_det: float  # log det(posterior precision) - log det(prior precision)


class Columns(ABC):
    """The posterior covariance of the shared columns."""

    @abstractmethod
    def curvature_times(self, vectors: Float[np.ndarray, "columns terms"]) -> Floats:
        """Multiply each vector by its column's curvature."""

    @property
    @abstractmethod
    def marginal(self) -> Float[np.ndarray, "columns terms"]:
        """The variance of each entry."""

    @abstractmethod
    def cross_covariance(
        self, left: Design, right: Design
    ) -> Float[np.ndarray, "columns left right"]:
        """Return Cov(left · bⱼ, right · bⱼ) for each column bⱼ, given two sets of rows."""

    @abstractmethod
    def variance(self, design: Design) -> Float[np.ndarray, "columns rows"]:
        """Return Var(row · bⱼ) for each column bⱼ and each row of the design."""

    @abstractmethod
    def draw(self, number: int, rng: np.random.Generator) -> Floats:
        """Return posterior draws less their mean, as draws by columns by terms."""


@dataclass(frozen=True, eq=False)
class PosteriorCovariance(ABC):
    """The posterior covariance of all coefficients. A finished fit keeps this, not the form."""

    prior: Normal
    columns: Columns

    @abstractmethod
    def variance(
        self, design: Design, row: Indices, task: Indices, columns: Columns, weights: Floats
    ) -> Floats:
        """Return the posterior variance of the linear predictor of each new observation.

        Observation i has the features `design[row[i]]` and the task `task[i]`. `columns` and
        `weights` are passed in because, after `adapt`, they are still those of the original fit.
        """

    @abstractmethod
    def of_tasks(self, tasks: Indices) -> "PosteriorCovariance":
        """Return the covariance of some of its tasks, in this order."""

    def _prior_of(self, tasks: Indices) -> Normal:
        own = self.prior.own if len(self.prior.own) == 1 else self.prior.own[tasks]
        return self.prior._replace(own=own, weights=self.prior.weights[tasks])

    @abstractmethod
    def draw(self, centres: Floats, rng: np.random.Generator) -> Floats:
        """Return draws of θ less its posterior mean, as draws by tasks by terms.

        `centres` holds matching draws of Σⱼ wₖⱼ bⱼ, less its posterior mean.
        """


class WideForm(ABC):
    """The posterior for one setting of the prior variances and the Gaussian sites."""

    columns: Columns
    column_log_dets: Floats  # each shared column's share of `Assessment.log_det`
    solved: bool = True  # whether the last `solve` reached its tolerance

    def __init__(
        self, layout: TaskLayout, prior: Normal, precision: Floats, last: "WideForm | None" = None
    ) -> None:
        """`last` is the form from the previous step, if any, which serves as a warm start."""
        self.layout = layout
        self.prior = prior
        self.precision = precision

    @abstractmethod
    def curvature_times(self, vectors: Float[np.ndarray, "tasks terms"]) -> Floats:
        """Multiply each vector by the curvature of its task's own layer."""

    @abstractmethod
    def curvature_along(
        self, directions: Float[np.ndarray, "directions terms"]
    ) -> Float[np.ndarray, "tasks directions directions"]:
        """Return D C Dᵀ for each task, where C is its own layer's curvature and D these rows."""

    @abstractmethod
    def assess(self, detail: Detail) -> Assessment:
        """Return the summaries of the covariance that the next update needs."""

    @abstractmethod
    def spread(self) -> PosteriorCovariance:
        """Return the posterior covariance, for a fit to keep."""

    def gain_at_mean(self, means: Means) -> float:
        """Return how much the log evidence rises if the first column is fixed at its mean."""
        first = means.shared[0]
        return float(first @ over(first, self.prior.shared[0]) + self.column_log_dets[0]) / 2

    def solve(self, shift: Floats, start: Means | None, tolerance: float) -> Means:
        """Return the posterior means, by preconditioned conjugate gradients.

        It stops when the distance from the solution is `tolerance` times that of `start`. The
        iterates are the means divided by their prior variances, which remain defined where a
        variance is zero.
        """
        shared, own, weights = self.prior.shared, self.prior.own, self.prior.weights
        products = self.layout.products
        count = len(shared)

        def means(vector: Floats) -> Means:
            return Means(shared * vector[:count], own * vector[count:])

        def inner(left: Floats, right: Means) -> float:
            return float(np.vdot(left[:count], right.shared) + np.vdot(left[count:], right.own))

        def likelihood_gradient(point_means: Means, shift: Floats | float) -> Floats:
            eta = products.forward(point_means.coef(weights))
            by_task = products.backward(shift - self.precision * eta)
            return np.vstack([weights.T @ by_task, by_task])

        def precondition(residual: Floats) -> Floats:
            absorbed = self.curvature_times(own * residual[count:])
            result = np.empty_like(residual)
            np.subtract(residual[count:], absorbed, out=result[count:])
            result[:count] = residual[:count] - weights.T @ absorbed
            if count:
                result[:count] -= self.columns.curvature_times(shared * result[:count])
                result[count:] -= self.curvature_times(weights @ (shared * result[:count]))
            return result

        point = np.zeros((count + len(weights), own.shape[1]))
        if start is not None:
            point = np.vstack([over(start.shared, shared), over(start.own, own)])
        residual = likelihood_gradient(means(point), shift) - point
        direction = precondition(residual)
        distance = inner(residual, means(direction))
        threshold = np.clip(tolerance**2 * distance, _NEGLIGIBLE, _NEAR * len(shift))
        for _ in range(_MAX_STEPS):
            if distance <= threshold:
                break
            moved = means(direction)
            hessian_product = direction - likelihood_gradient(moved, 0.0)
            step = distance / inner(hessian_product, moved)
            point += step * direction
            residual -= step * hessian_product
            preconditioned = precondition(residual)
            previous = distance
            distance = inner(residual, means(preconditioned))
            direction *= distance / previous
            direction += preconditioned
        self.solved = distance <= max(threshold, _HARMLESS)
        return means(point)


def over(values: Floats, variances: Floats) -> Floats:
    """Divide by variances, and return zero where a variance is zero."""
    return values / np.where(variances > 0, variances, np.inf)
