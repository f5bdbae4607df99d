"""A Gaussian prior in layers times a Gaussian site on each cell: what both forms have in common.

Task k has the coefficients θₖ = Σⱼ wₖⱼ bⱼ + eₖ. The shared columns bⱼ are the mean and the basis.
Given them, each eₖ is integrated out; the columns are taken to be independent of one another.
The posterior means are exact in any case, since conjugate gradients find them.

Symbols: X is the design, W the sites' precisions, and v a layer's prior variances. A layer's
posterior covariance is diag(v) - diag(v) C diag(v), where C is its curvature: XᵀWX, less what
the layer itself absorbs.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from mtl_ppl.data.columns import Design, Floats
from mtl_ppl.data.labels import Indices
from mtl_ppl.solvers.wide.layout import TaskLayout

_MOST_STEPS = 1000
# In squared posterior standard deviations, a distance from the mean that is none.
_NEGLIGIBLE = 1e-18


class Normal(NamedTuple):
    """The prior's variances, and each task's weights on the shared columns."""

    shared: Float[np.ndarray, "columns terms"]
    own: Float[np.ndarray, "#tasks terms"]
    weights: Float[np.ndarray, "tasks columns"]

    def own_of(self, task: int | Indices) -> Floats:
        return self.own[task % len(self.own)]


class Means(NamedTuple):
    shared: Float[np.ndarray, "columns terms"]
    own: Float[np.ndarray, "tasks terms"]

    def coef(self, weights: Floats) -> Float[np.ndarray, "tasks terms"]:
        return weights @ self.shared + self.own


class Detail(NamedTuple):
    """Which layers have a variance per slope to learn, and not only a scale."""

    shared: bool
    own: bool


class Assessment(NamedTuple):
    """Information is twice the fall of the log evidence with a prior variance, at a mean of 0."""

    cell_variance: Float[np.ndarray, " cells"]
    shared_information: Float[np.ndarray, "columns terms"]
    own_information: Float[np.ndarray, "#tasks terms"]  # added up if the tasks share variances
    leverage: Float[np.ndarray, "tasks columns"]  # the curvature in wₖⱼ that bⱼ's variance adds
    log_det: float  # of the posterior precision over the prior's


class Columns(ABC):
    """The posterior covariance of the shared columns."""

    @abstractmethod
    def curve(self, vectors: Float[np.ndarray, "columns terms"]) -> Floats:
        """Multiply each by its column's curvature."""

    @property
    @abstractmethod
    def marginal(self) -> Float[np.ndarray, "columns terms"]:
        """The variance of each entry."""

    @abstractmethod
    def between(self, left: Design, right: Design) -> Float[np.ndarray, "columns left right"]:
        """Return the covariance of each column's products with two sets of rows."""

    @abstractmethod
    def variance(self, design: Design) -> Float[np.ndarray, "columns rows"]:
        """Return the diagonal of `between(design, design)`."""

    @abstractmethod
    def draw(self, number: int, rng: np.random.Generator) -> Floats:
        """Return departures from the mean: draws by columns by terms."""


@dataclass(frozen=True, eq=False)
class Spread(ABC):
    """The posterior covariance that a form found, which is all that a fit keeps of the form."""

    prior: Normal
    columns: Columns

    @abstractmethod
    def variance(
        self, design: Design, row: Indices, task: Indices, columns: Columns, weights: Floats
    ) -> Floats:
        """Return the variance of new cells' predictors, with these columns and weights."""

    @abstractmethod
    def draw(self, centres: Floats, rng: np.random.Generator) -> Floats:
        """Return departures of θ from its mean, given those of its prior mean, draws first."""

    def without_rows(self) -> "Spread":
        """Return the same covariance, in terms that are not the rows themselves."""
        return self


class WideForm(ABC):
    columns: Columns
    solved: bool = True  # whether the last `solve` reached its tolerance

    def __init__(
        self, layout: TaskLayout, prior: Normal, precision: Floats, last: "WideForm | None" = None
    ) -> None:
        """`last` is the form of a nearby prior and sites, if there is one to start from."""
        self.layout, self.prior, self.precision = layout, prior, precision

    @abstractmethod
    def curve(self, vectors: Float[np.ndarray, "tasks terms"]) -> Floats:
        """Multiply each by the curvature of its task's own layer."""

    @abstractmethod
    def weigh(self, index: int, values: Float[np.ndarray, "cells any"]) -> Floats:
        """Multiply by the sites' precision with e integrated out, for one of `layout.tasks`."""

    @abstractmethod
    def assess(self, detail: Detail) -> Assessment: ...

    @abstractmethod
    def spread(self) -> Spread: ...

    def solve(self, shift: Floats, start: Means | None, tolerance: float) -> Means:
        """Return the posterior means, with the start's distance from them cut by `tolerance`.

        A vector here is the means over their prior variances, which may be zero.
        """
        (shared, own, weights), products = self.prior, self.layout.products
        count = len(shared)

        def means(vector: Floats) -> Means:
            return Means(shared * vector[:count], own * vector[count:])

        def product(left: Floats, right: Means) -> float:
            return float(np.vdot(left[:count], right.shared) + np.vdot(left[count:], right.own))

        def pull(at: Means, shift: Floats | float) -> Floats:
            by_task = products.backward(shift - self.precision * products.forward(at.coef(weights)))
            return np.vstack([weights.T @ by_task, by_task])

        def precondition(residual: Floats) -> Floats:
            absorbed = self.curve(own * residual[count:])
            result = np.empty_like(residual)
            np.subtract(residual[count:], absorbed, out=result[count:])
            result[:count] = residual[:count] - weights.T @ absorbed
            if count:
                result[:count] -= self.columns.curve(shared * result[:count])
                result[count:] -= self.curve(weights @ (shared * result[:count]))
            return result

        point = np.zeros((count + len(weights), own.shape[1]))
        if start is not None:
            point = np.vstack([over(start.shared, shared), over(start.own, own)])
        residual = pull(means(point), shift) - point
        direction = precondition(residual)
        size = product(residual, means(direction))
        enough = max(tolerance**2 * size, _NEGLIGIBLE)
        for _ in range(_MOST_STEPS):
            if size <= enough:
                break
            moved = means(direction)
            response = direction - pull(moved, 0.0)
            step = size / product(response, moved)
            point += step * direction
            residual -= step * response
            fresh, previous = precondition(residual), size
            size = product(residual, means(fresh))
            direction *= size / previous
            direction += fresh
        self.solved = size <= enough
        return means(point)


def over(values: Floats, variances: Floats) -> Floats:
    """Divide by variances, with zero where those are."""
    return values / np.where(variances > 0, variances, np.inf)
