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
from mtl_ppl.optimize.fixed_point import State
from mtl_ppl.posteriors.marginals import Estimate
from mtl_ppl.solvers.wide.adapt import OriginalFit, adapt_tasks
from mtl_ppl.solvers.wide.diagonal_form import DiagonalCovariance
from mtl_ppl.solvers.wide.ep_sites import KEYS, EPSites
from mtl_ppl.solvers.wide.form import Means, PosteriorCovariance, WideForm
from mtl_ppl.solvers.wide.hyperpriors import DF
from mtl_ppl.solvers.wide.layers import LayerPrior
from mtl_ppl.solvers.wide.layout import groups, in_use
from mtl_ppl.solvers.wide.posterior import WidePosterior
from mtl_ppl.solvers.wide.variances import Variances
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
    def at(
        cls,
        joint: Joint,
        variances: Variances,
        state: State,
        form: WideForm,
        sites: EPSites,
        means: Means,
    ) -> "WideGaussian":
        """Return the posterior at the last state of the iteration."""
        scales = {name: np.exp(state[name]) for name in variances.hyperpriors.starts}
        params = None
        if "noise_sd" in scales:
            unit = joint.units.response
            scales["noise_sd"] *= unit
            params = NoiseParams(np.array([scales["noise_sd"]]), np.array([unit]))
        fitted = OriginalFit(
            likelihood=joint.likelihood,
            # The scales' priors are functions, which a file could not hold.
            variances=replace(variances, hyperpriors=replace(variances.hyperpriors, learned={})),
            state={name: x for name, x in state.items() if name not in KEYS},
            spread=form.spread(),
            sites=sites,
            typical_precision=float(sites.precision.mean()),
            shared=means.shared,
            own=means.own,
        )
        observations = form.layout.observations
        return cls(
            joint=joint,
            observations=observations,
            params=params,
            reported=_reported_values(joint, fitted, means.shared) | scales,
            original=fitted,
            own=means.own,
            weights=form.prior.weights,
            covariance_index=CovarianceIndex.all_in(fitted.spread),
            used=in_use(observations.design),
        )

    @cached_property
    def mean(self) -> Floats:
        """The coefficients' posterior means, tasks by terms, in standard units."""
        return Means(self.original.shared, self.own).coef(self.weights)

    @property
    def coef_mean(self) -> Floats:
        return self.joint.units.coefficients.to_data(self.mean)[:, : len(self.joint.terms.varying)]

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
        return Estimate(self.coef_mean, np.sqrt(variance))

    @cached_property
    def _jacobian(self) -> Design:
        """The derivative of the coefficients in the data's units by those in standard units."""
        units = self.joint.units.coefficients
        pivot = sparse.csr_array(units.pivot[:, None])
        centring = pivot @ sparse.csr_array([units.centre * units.gain])
        return sparse.diags_array(units.gain, format="csr") - centring

    @cached_property
    def population(self) -> Estimate:
        fitted = self.original
        units = self.joint.units.coefficients
        mean, variance = np.zeros((2, len(units.gain)))
        if len(fitted.shared):
            columns = fitted.spread.columns
            mean = units.to_data(fitted.shared[0])
            variance = self._jacobian**2 @ columns.marginal[0]
            for intercept in np.flatnonzero(units.pivot):
                variance[intercept] = columns.variance(self._jacobian[[intercept]])[0, 0]
        if fitted.variances.layers.mean is None:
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
        rank = self.original.variances.layers.rank
        return {"sources": self.weights[:, -rank:]} if rank else {}

    @property
    def evidence_relation(self) -> str:
        layers = self.original.variances.layers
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

    def predictor(self, design: Design, row: Indices, task: Indices) -> tuple[Floats, Floats]:
        mean, variance = np.empty((2, len(row)))
        known = task >= 0
        mean[known] = Products(design, row[known], task[known], len(self.own)).forward(self.mean)
        variance[known] = self._variance(design, row[known], task[known])
        if not known.all():
            mean[~known], variance[~known] = self.original.predict_new_task(design[row[~known]])
        return mean, variance

    def draws(self, number: int, rng: np.random.Generator) -> Values:
        fitted = self.original
        deviations = fitted.spread.columns.draw(number, rng)
        coef = np.empty((number, *self.mean.shape))
        for index, spread in enumerate(self.covariance_index.spreads):
            tasks = self.covariance_index.spread == index
            position = self.covariance_index.place[tasks]
            centres = np.zeros((number, len(spread.prior.weights), coef.shape[2]))
            centres[:, position] = self.weights[tasks] @ deviations
            coef[:, tasks] = self.mean[tasks] + spread.draw(centres, rng)[:, position]
        coef = self.joint.units.coefficients.to_data(coef)[:, :, : len(self.joint.terms.varying)]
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
            used=self.used | in_use(observations.design),
        )


def columns_by_name(joint: Joint, fitted: OriginalFit, shared: Floats) -> Values:
    """Split the shared columns into the mean, basis and common coefficients, in data units."""
    layers = fitted.variances.layers
    units = joint.units.coefficients
    num_varying = len(joint.terms.varying)
    values: Values = {}
    if layers.mean:
        values["mean"] = units.to_data(shared[..., 0, :])[..., :num_varying]
    if layers.rank:
        basis = units.differences().to_data(shared[..., -layers.rank :, :])
        values["basis"] = basis[..., :num_varying].mT
    if joint.terms.common:
        values["common"] = units.to_data(shared[..., 0, :])[..., num_varying:]
    return values


def _reported_values(joint: Joint, fitted: OriginalFit, shared: Floats) -> Values:
    """Return the entries of `fit.shared` other than the scales, given the shared columns."""
    layers = fitted.variances.layers
    values = columns_by_name(joint, fitted, shared)
    if layers.own is LayerPrior.VARIED:
        variance = fitted.spread.prior.own[0] * joint.units.coefficients.gain**2
        values["variance" if layers.mean else "relevance"] = variance[: len(joint.terms.varying)]
        values[DF] = fitted.variances.df
    return values
