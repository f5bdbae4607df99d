"""The wide solver's posterior under `EM()`.

The variances and sources are point estimates. Given them, the coefficients are Gaussian.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import sparse

from mtl_ppl.core.joint import Joint
from mtl_ppl.data.columns import Design, Floats
from mtl_ppl.data.labels import Indices
from mtl_ppl.data.sparse_rows import SparseRows
from mtl_ppl.data.table import Mask
from mtl_ppl.kernels.products import Products
from mtl_ppl.likelihoods.gaussian import NoiseParams
from mtl_ppl.posteriors.joint_draws import SharedDraws, repeated
from mtl_ppl.posteriors.marginals import Estimate
from mtl_ppl.solvers.wide.adapt import OriginalFit, adapt_tasks
from mtl_ppl.solvers.wide.diagonal_form import DiagonalCovariance
from mtl_ppl.solvers.wide.form import Means, PosteriorCovariance
from mtl_ppl.solvers.wide.layers import LayerPrior
from mtl_ppl.solvers.wide.layout import groups, in_use
from mtl_ppl.solvers.wide.posterior import WidePosterior
from mtl_ppl.solvers.wide.reporting import columns_by_name
from mtl_ppl.support.concurrency import cached_property
from mtl_ppl.support.types import Values


class CovarianceIndex(NamedTuple):
    """Which covariance holds each task's own layer: the fit's, or that of a later `adapt`."""

    spreads: tuple[PosteriorCovariance, ...]
    spread: Indices  # for each task, an index into `spreads`
    place: Indices  # for each task, its position among the tasks of that covariance

    @classmethod
    def all_in(cls, spread: PosteriorCovariance) -> "CovarianceIndex":
        num_tasks = len(spread.prior.weights)
        return cls((spread,), np.zeros(num_tasks, dtype=np.intp), np.arange(num_tasks))


@dataclass(frozen=True, eq=False)
class WideGaussian(WidePosterior):
    """The original fit, and each task's current posterior, which `adapt` may have replaced."""

    original: OriginalFit
    own: Floats  # the posterior means of the own layers, tasks by terms
    weights: Floats  # tasks by shared columns
    covariance_index: CovarianceIndex
    used: Mask  # the terms that are not zero in every row

    @classmethod
    def of(
        cls, joint: Joint, observations: SparseRows, fitted: OriginalFit, reported: Values
    ) -> "WideGaussian":
        """Return the posterior at the end of a fit."""
        params = None
        if joint.likelihood.exact:
            params = NoiseParams(np.array([reported["noise_sd"]]), np.array([joint.units.response]))
        return cls(
            joint=joint,
            observations=observations,
            params=params,
            reported=reported,
            original=fitted,
            own=fitted.own,
            weights=fitted.spread.prior.weights,
            covariance_index=CovarianceIndex.all_in(fitted.spread),
            used=in_use(fitted.coordinates.design(observations.design)),
        )

    @cached_property
    def mean(self) -> Floats:
        """The coefficients' posterior means, tasks by terms, in the solver's coordinates."""
        return Means(self.original.shared, self.own).coef(self.weights)

    @property
    def coef_mean(self) -> Floats:
        return self._to_data(self.mean)[:, : len(self.joint.terms.varying)]

    def _to_data(self, coefficients: Floats) -> Floats:
        standard = self.original.coordinates.to_standard(coefficients)
        units = self.joint.units.coefficients
        return units.between_classes(units.to_data(standard))

    def _between_classes(self, variance: Floats) -> Floats:
        """Return the variances less any classes' average. Classes are taken to be independent."""
        if (count := self.joint.terms.num_classes) == 1:
            return variance
        own = variance.reshape(*variance.shape[:-1], -1, count)
        return (own + (own.mean(axis=-1, keepdims=True) - 2 * own) / count).reshape(variance.shape)

    @cached_property
    def coef(self) -> Estimate:
        # A coefficient in the data's units is the linear predictor of one row of the Jacobian.
        rows = self._jacobian[: len(self.joint.terms.varying)]
        num_tasks = len(self.own)
        prior_variance = self.weights**2 @ self.original.spread.prior.shared
        for index, spread in enumerate(self.covariance_index.spreads):
            tasks = self.covariance_index.spread == index
            prior_variance[tasks] += spread.prior.own_of(self.covariance_index.place[tasks])
        # A term that is zero in every row keeps its prior variance.
        variance = prior_variance @ (rows**2).T
        (informed,) = np.nonzero(abs(rows) @ self.used.astype(float))
        row, task = np.divmod(np.arange(len(informed) * num_tasks), num_tasks)
        variance[:, informed] = self._variance(rows[informed], row, task).reshape(-1, num_tasks).T
        return Estimate(self.coef_mean, np.sqrt(self._between_classes(variance)))

    @cached_property
    def _jacobian(self) -> Design:
        """The derivative of the coefficients in the data's units by the solver's."""
        units = self.joint.units.coefficients
        pivot, centres = units.sparse_products(units.pivot, units.centre * units.gain)
        return self.original.coordinates.design(
            sparse.diags_array(units.gain, format="csr") - pivot @ centres
        )

    @cached_property
    def population(self) -> Estimate:
        fitted = self.original
        mean, variance = np.zeros((2, len(self.joint.terms.names)))
        if len(fitted.shared):
            columns = fitted.spread.columns
            mean = self._to_data(fitted.shared[0])
            variance = self._jacobian**2 @ columns.marginal[0]
            (mixed,) = np.nonzero(np.diff(self._jacobian.indptr) > 1)
            variance[mixed] = columns.variance(self._jacobian[mixed])[0]
            variance = self._between_classes(variance)
        if fitted.layers.mean is None:
            # The prior has no mean, so the average of the fitted tasks is reported.
            coef = self._as_fitted().coef
            num_varying = len(self.joint.terms.varying)
            mean[:num_varying] = coef.mean.mean(axis=0)
            variance[:num_varying] = (coef.sd**2).sum(axis=0) / len(fitted.own) ** 2
        return Estimate(mean, np.sqrt(np.maximum(variance, 0.0)))

    def _as_fitted(self) -> "WideGaussian":
        """Return the posterior before any rows were added."""
        own, spread = self.original.own, self.original.spread
        if self.own is own:
            return self
        return replace(
            self,
            own=own,
            weights=spread.prior.weights,
            covariance_index=CovarianceIndex.all_in(spread),
        )

    @property
    def local(self) -> Values:
        rank = self.original.layers.rank
        return {"sources": self.weights[:, -rank:]} if rank else {}

    @property
    def evidence_relation(self) -> str:
        layers = self.original.layers
        is_normal = LayerPrior.LAPLACE not in (layers.mean, layers.own, layers.basis)
        if (
            self.joint.likelihood.exact
            and not isinstance(self.original.spread, DiagonalCovariance)
            and is_normal
        ):
            return ">=" if layers.rank else "="
        return "~"

    def _variance(self, design: Design, row: Indices, task: Indices) -> Floats:
        """Return the posterior variance of each observation's predictor, for known tasks."""
        result = np.empty(len(row))
        columns = self.original.spread.columns
        for index, chosen in groups(self.covariance_index.spread[task]):
            spread = self.covariance_index.spreads[index]
            tasks = self.covariance_index.spread == index
            weights = np.zeros((len(spread.prior.weights), self.weights.shape[1]))
            weights[self.covariance_index.place[tasks]] = self.weights[tasks]
            position = self.covariance_index.place[task[chosen]]
            result[chosen] = spread.variance(design, row[chosen], position, columns, weights)
        return result

    def variance_share(self, task: Indices) -> Floats:
        # Held-out rows say nothing of how far a new task lies from the others.
        is_new = (task < 0) & bool(self.original.layers.own or self.original.layers.rank)
        return np.where(is_new, 1.0, self.original.variance_share)

    def predictor(self, design: Design, row: Indices, task: Indices) -> tuple[Floats, Floats]:
        mean, variance = np.empty((2, len(row)))
        known = task >= 0
        coordinates = self.original.coordinates
        columns = coordinates.design(design)
        mean[known] = Products(columns, row[known], task[known], len(self.own)).forward(self.mean)
        mean[known] += (design @ coordinates.location)[row[known]]
        variance[known] = self._variance(columns, row[known], task[known])
        if not known.all():
            mean[~known], variance[~known] = self.original.predict_new_task(design[row[~known]])
        return mean, variance

    def _draw_known(self, tasks: Indices, deviations: Floats, rng: np.random.Generator) -> Floats:
        """Draw some tasks, given draws of the shared columns less their mean."""
        coef = np.empty((len(deviations), len(tasks), self.mean.shape[1]))
        for index, chosen in groups(self.covariance_index.spread[tasks]):
            own = tasks[chosen]
            spread = self.covariance_index.spreads[index].of_tasks(self.covariance_index.place[own])
            coef[:, chosen] = self.mean[own] + spread.draw(self.weights[own] @ deviations, rng)
        return coef

    def draw_coefficients(self, position: Indices, number: int, rng: np.random.Generator) -> Floats:
        fitted, is_new = self.original, position < 0
        deviations = fitted.spread.columns.draw(number, rng)
        coef = np.empty((number, len(position), self.mean.shape[1]))
        coef[:, ~is_new] = self._draw_known(position[~is_new], deviations, rng)
        coef[:, is_new] = fitted.draw_new_tasks(int(is_new.sum()), deviations, rng)
        return fitted.coordinates.to_standard(coef)

    @property
    def draws_shared_quantities(self) -> bool:
        return bool(self.original.layers.rank)

    def draw_shared(self, number: int, rng: np.random.Generator) -> SharedDraws:
        fitted, population = self.original, None
        columns = fitted.shared + fitted.spread.columns.draw(number, rng)
        if fitted.layers.mean is not None:
            population = fitted.coordinates.to_standard(columns[:, 0])
        quantities = repeated(number, self.reported) | columns_by_name(self.joint, fitted, columns)
        return SharedDraws(quantities, population, self.draw_params(number), np.zeros(number, int))

    def draws(self, number: int, rng: np.random.Generator) -> Values:
        fitted = self.original
        deviations = fitted.spread.columns.draw(number, rng)
        coef = self._draw_known(np.arange(len(self.mean)), deviations, rng)
        coef = self._to_data(coef)[:, :, : len(self.joint.terms.varying)]
        points = self.local | self.reported
        points = {name: np.broadcast_to(x, (number, *np.shape(x))) for name, x in points.items()}
        columns = columns_by_name(self.joint, fitted, fitted.shared + deviations)
        return {"coef": coef} | points | columns

    def adapted(
        self, observations: SparseRows, source: Indices, touched: Indices
    ) -> "WideGaussian":
        new = adapt_tasks(self.original, observations, touched)

        def merged(of_old_tasks: np.ndarray, of_touched: np.ndarray | int) -> np.ndarray:
            result = of_old_tasks[source]
            result[touched] = of_touched
            return result

        spreads = (*self.covariance_index.spreads, new.form.spread())
        # A covariance is dropped once all of its tasks have been adapted again.
        needed, spread = np.unique(
            merged(self.covariance_index.spread, len(spreads) - 1), return_inverse=True
        )
        return replace(
            self,
            observations=observations,
            own=merged(self.own, new.own),
            weights=merged(self.weights, new.weights),
            covariance_index=CovarianceIndex(
                spreads=tuple(spreads[index] for index in needed),
                spread=spread,
                place=merged(self.covariance_index.place, np.arange(len(touched))),
            ),
            used=self.used | in_use(self.original.coordinates.design(observations.design)),
        )
