"""EM's posterior on wide data: the variances and sources at a point, and the rest Gaussian."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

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
from mtl_ppl.priors.base import Values
from mtl_ppl.solvers.wide.adapt import Frozen, revisit
from mtl_ppl.solvers.wide.dual_covariance import RowSpread
from mtl_ppl.solvers.wide.ep_sites import KEYS, EPSites
from mtl_ppl.solvers.wide.form import Means, Spread, WideForm
from mtl_ppl.solvers.wide.hyperpriors import DF
from mtl_ppl.solvers.wide.layers import LayerPrior
from mtl_ppl.solvers.wide.layout import groups, in_use
from mtl_ppl.solvers.wide.posterior import WidePosterior
from mtl_ppl.solvers.wide.variances import Variances


class Homes(NamedTuple):
    """Where each task's own layer is held: the fit's spread, or that of a later `adapt`."""

    spreads: tuple[Spread, ...]
    spread: Indices
    place: Indices  # among that spread's tasks

    @classmethod
    def all_in(cls, spread: Spread) -> "Homes":
        count = len(spread.prior.weights)
        return cls((spread,), np.zeros(count, dtype=np.intp), np.arange(count))


@dataclass(frozen=True, eq=False)
class WideGaussian(WidePosterior):
    frozen: Frozen
    own: Floats  # the means, tasks by terms
    weights: Floats
    homes: Homes
    used: Mask  # the terms that some row has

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
        scales = {name: np.exp(state[name]) for name in variances.hyperpriors.starts}
        state = {name: x for name, x in state.items() if name not in KEYS}
        variances = replace(variances, hyperpriors=replace(variances.hyperpriors, learned={}))
        seen = form.spread(), sites, float(sites.precision.mean())
        frozen, cells = Frozen(joint.likelihood, variances, state, *seen, *means), form.layout.cells
        unit, params = joint.units.response, None
        if "noise_sd" in scales:
            scales["noise_sd"] *= unit
            params = NoiseParams(np.array([scales["noise_sd"]]), np.array([unit]))
        reported = describe(joint, frozen, means.shared) | scales
        tasks = means.own, form.prior.weights, Homes.all_in(frozen.spread)
        return cls(joint, cells, params, reported, frozen, *tasks, in_use(cells.design))

    @cached_property
    def mean(self) -> Floats:
        """Tasks by terms, in standard units."""
        return Means(self.frozen.shared, self.own).coef(self.weights)

    @property
    def coef_mean(self) -> Floats:
        return self.joint.units.coefficients.to_data(self.mean)[:, : len(self.joint.terms.varying)]

    @cached_property
    def coef(self) -> Estimate:
        """A coefficient in the data's units is the predictor of a row of the units' Jacobian."""
        rows, count = self._jacobian[: len(self.joint.terms.varying)], len(self.own)
        squares = self.weights**2 @ self.frozen.spread.prior.shared
        for index, spread in enumerate(self.homes.spreads):
            mine = self.homes.spread == index
            squares[mine] += spread.prior.own_of(self.homes.place[mine])
        variance = squares @ (rows**2).T
        (informed,) = np.nonzero(abs(rows) @ self.used.astype(float))
        row, task = np.divmod(np.arange(len(informed) * count), count)
        variance[:, informed] = self._variance(rows[informed], row, task).reshape(-1, count).T
        return Estimate(self.coef_mean, np.sqrt(variance))

    @cached_property
    def _jacobian(self) -> Design:
        gain, centre, pivot, _ = self.joint.units.coefficients
        shift = sparse.csr_array(pivot[:, None]) @ sparse.csr_array([centre * gain])
        return sparse.diags_array(gain, format="csr") - shift

    @cached_property
    def population(self) -> Estimate:  # type: ignore[override]
        frozen, units = self.frozen, self.joint.units.coefficients
        fitted, size = len(frozen.own), len(self.joint.terms.varying)
        mean, variance = np.zeros((2, len(units.gain)))
        if len(frozen.shared):
            columns, rows = frozen.spread.columns, self._jacobian
            mean, variance = units.to_data(frozen.shared[0]), rows**2 @ columns.marginal[0]
            if (pivot := self.joint.terms.intercept) is not None:
                variance[pivot] = columns.variance(rows[[pivot]])[0, 0]
        if frozen.variances.layers.mean is None:
            average = self._as_fitted()
            mean[:size] = average.coef.mean.mean(axis=0)
            variance[:size] = (average.coef.sd**2).sum(axis=0) / fitted**2
        return Estimate(mean, np.sqrt(np.maximum(variance, 0.0)))

    def _as_fitted(self) -> "WideGaussian":
        """Return the posterior before any rows were added."""
        own, spread = self.frozen.own, self.frozen.spread
        if self.own is own:
            return self
        return replace(self, own=own, weights=spread.prior.weights, homes=Homes.all_in(spread))

    @property
    def local(self) -> Values:
        rank = self.frozen.variances.layers.rank
        return {"sources": self.weights[:, -rank:]} if rank else {}

    @property
    def evidence_relation(self) -> str:
        spread, layers = self.frozen.spread, self.frozen.variances.layers
        normal = LayerPrior.LAPLACE not in (layers.mean, layers.own, layers.basis)
        if self.joint.likelihood.exact and isinstance(spread, RowSpread) and normal:
            return ">=" if layers.rank else "="
        return "≈"

    def _variance(self, design: Design, row: Indices, task: Indices) -> Floats:
        result, columns = np.empty(len(row)), self.frozen.spread.columns
        for index, chosen in groups(self.homes.spread[task]):
            spread, mine = self.homes.spreads[index], self.homes.spread == index
            weights = np.zeros((len(spread.prior.weights), self.weights.shape[1]))
            weights[self.homes.place[mine]] = self.weights[mine]
            place = self.homes.place[task[chosen]]
            result[chosen] = spread.variance(design, row[chosen], place, columns, weights)
        return result

    def predictor(self, design: Design, row: Indices, task: Indices) -> tuple[Floats, Floats]:
        mean, variance, known = *np.empty((2, len(row))), task >= 0
        mean[known] = Products(design, row[known], task[known], len(self.own)).forward(self.mean)
        variance[known] = self._variance(design, row[known], task[known])
        if not known.all():
            mean[~known], variance[~known] = self.frozen.predict_tasks(design[row[~known]])
        return mean, variance

    def draws(self, number: int, rng: np.random.Generator) -> Values:
        frozen = self.frozen
        departures = frozen.spread.columns.draw(number, rng)
        coef = np.empty((number, *self.mean.shape))
        for index, spread in enumerate(self.homes.spreads):
            mine = self.homes.spread == index
            centres = np.zeros((number, len(spread.prior.weights), coef.shape[2]))
            centres[:, self.homes.place[mine]] = self.weights[mine] @ departures
            coef[:, mine] = self.mean[mine] + spread.draw(centres, rng)[:, self.homes.place[mine]]
        coef = self.joint.units.coefficients.to_data(coef)[:, :, : len(self.joint.terms.varying)]
        points = self.local | self.reported
        points = {name: np.broadcast_to(x, (number, *np.shape(x))) for name, x in points.items()}
        return {"coef": coef} | points | locate(self.joint, frozen, frozen.shared + departures)

    def adapted(self, cells: SparseRows, source: Indices, touched: Indices) -> "WideGaussian":
        form, own, weights = revisit(self.frozen, cells, touched)
        spreads, home, place = self.homes

        def merged(old: Any, new: Any) -> Any:
            result = old[source]
            result[touched] = new
            return result

        needed, home = np.unique(merged(home, len(spreads)), return_inverse=True)
        spreads = (*spreads, form.spread())
        spreads = tuple(spreads[index] for index in needed)
        homes = Homes(spreads, home, merged(place, np.arange(len(touched))))
        own, weights = merged(self.own, own), merged(self.weights, weights)
        used = self.used | in_use(cells.design)
        return replace(self, cells=cells, own=own, weights=weights, homes=homes, used=used)

    def without_rows(self) -> "WideGaussian":
        frozen = self.frozen.without_rows()
        spreads = tuple(
            frozen.spread if spread is self.frozen.spread else spread.without_rows()
            for spread in self.homes.spreads
        )
        homes = self.homes._replace(spreads=spreads)
        return replace(self, cells=self.cells.select(slice(0)), frozen=frozen, homes=homes)


def locate(joint: Joint, frozen: Frozen, shared: Floats) -> Values:
    """Return the mean, basis and common coefficients in the data's units, given the columns."""
    layers, units = frozen.variances.layers, joint.units.coefficients
    size = len(joint.terms.varying)
    found: dict[str, Any] = {}
    if layers.mean:
        found["mean"] = units.to_data(shared[..., 0, :])[..., :size]
    if layers.rank:
        found["basis"] = units.differences().to_data(shared[..., -layers.rank :, :])[..., :size].mT
    if joint.terms.common:
        found["common"] = units.to_data(shared[..., 0, :])[..., size:]
    return found


def describe(joint: Joint, frozen: Frozen, shared: Floats) -> Values:
    """Return those, and any variance per feature."""
    layers, found = frozen.variances.layers, locate(joint, frozen, shared)
    if layers.own is LayerPrior.VARIED:
        variance = frozen.spread.prior.own[0] * joint.units.coefficients.gain**2
        found["variance" if layers.mean else "relevance"] = variance[: len(joint.terms.varying)]
        found[DF] = frozen.variances.df
    return found
