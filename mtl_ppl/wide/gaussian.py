"""EM's posterior on wide data: the variances and sources at a point, and the rest Gaussian."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from mtl_ppl.data.cells import Cells
from mtl_ppl.data.columns import Design, Floats
from mtl_ppl.data.labels import Indices
from mtl_ppl.joint import Joint
from mtl_ppl.kernels.products import Products
from mtl_ppl.layers import Law
from mtl_ppl.likelihoods.gaussian import Noise
from mtl_ppl.posteriors.beliefs import Estimate
from mtl_ppl.prior import Values
from mtl_ppl.wide.adapt import Frozen, revisit
from mtl_ppl.wide.blocks import groups, in_use
from mtl_ppl.wide.form import Form, Means
from mtl_ppl.wide.hyperpriors import DF
from mtl_ppl.wide.iteration import State
from mtl_ppl.wide.posterior import WidePosterior
from mtl_ppl.wide.rows import RowForm
from mtl_ppl.wide.sites import Sites
from mtl_ppl.wide.variances import Variances


class _Homes(NamedTuple):
    """Where each task's own layer is held: the fit's form, or that of a later `adapt`."""

    forms: tuple[Form, ...]
    form: Indices
    place: Indices  # among that form's tasks


@dataclass(frozen=True, eq=False)
class WideGaussian(WidePosterior):
    frozen: Frozen
    own: Floats  # the means, tasks by terms
    weights: Floats
    homes: _Homes

    @classmethod
    def at(
        cls,
        joint: Joint,
        variances: Variances,
        state: State,
        form: Form,
        sites: Sites,
        means: Means,
    ) -> "WideGaussian":
        scales = {name: np.exp(state[name]) for name in variances.hyperpriors.starts}
        frozen = Frozen(joint.likelihood, variances, state, form, sites, means.shared)
        unit, params = joint.units.response, None
        if "noise_sd" in scales:
            scales["noise_sd"] *= unit
            params = Noise(np.array([scales["noise_sd"]]), np.array([unit]))
        count = joint.num_tasks
        homes = _Homes((form,), np.zeros(count, dtype=np.intp), np.arange(count))
        reported = describe(joint, frozen, means.shared) | scales
        return cls(
            joint, form.layout.cells, params, reported, frozen, means.own, form.prior.weights, homes
        )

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
        squares = self.weights**2 @ self.frozen.form.prior.shared
        for index, form in enumerate(self.homes.forms):
            mine = self.homes.form == index
            squares[mine] += form.prior.own_of(self.homes.place[mine])
        variance = squares @ (rows**2).T
        (informed,) = np.nonzero(abs(rows) @ in_use(self.cells.design).astype(float))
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
        fitted, size = frozen.form.layout.cells.num_tasks, len(self.joint.terms.varying)
        mean, variance = np.zeros((2, len(units.gain)))
        if len(frozen.shared):
            columns, rows = frozen.form.columns, self._jacobian
            mean, variance = units.to_data(frozen.shared[0]), rows**2 @ columns.marginal[0]
            if (pivot := self.joint.terms.intercept) is not None:
                variance[pivot] = columns.variance(rows[[pivot]])[0, 0]
        if frozen.variances.layers.mean is None:
            average = self.frozen.first or self
            mean[:size] = average.coef.mean.mean(axis=0)
            variance[:size] = (average.coef.sd**2).sum(axis=0) / fitted**2
        return Estimate(mean, np.sqrt(np.maximum(variance, 0.0)))

    @property
    def local(self) -> Values:
        rank = self.frozen.variances.layers.rank
        return {"sources": self.weights[:, -rank:]} if rank else {}

    @property
    def evidence_relation(self) -> str:
        form, layers = self.frozen.form, self.frozen.variances.layers
        normal = Law.LAPLACE not in (layers.mean, layers.own, layers.basis)
        if self.joint.likelihood.exact and isinstance(form, RowForm) and normal:
            return ">=" if layers.rank else "="
        return "≈"

    def _variance(self, design: Design, row: Indices, task: Indices) -> Floats:
        result, columns = np.empty(len(row)), self.frozen.form.columns
        for index, chosen in groups(self.homes.form[task]):
            form, mine = self.homes.forms[index], self.homes.form == index
            weights = np.zeros((form.layout.cells.num_tasks, self.weights.shape[1]))
            weights[self.homes.place[mine]] = self.weights[mine]
            place = self.homes.place[task[chosen]]
            result[chosen] = form.variance(design, row[chosen], place, columns, weights)
        return result

    def predictor(self, design: Design, row: Indices, task: Indices) -> tuple[Floats, Floats]:
        mean, variance, known = *np.empty((2, len(row))), task >= 0
        mean[known] = Products(design, row[known], task[known], len(self.own)).forward(self.mean)
        variance[known] = self._variance(design, row[known], task[known])
        if not known.all():
            mean[~known], variance[~known] = self.frozen.foresee(design[row[~known]])
        return mean, variance

    def draws(self, number: int, rng: np.random.Generator) -> Values:
        frozen = self.frozen
        departures = frozen.form.columns.draw(number, rng)
        coef = np.empty((number, *self.mean.shape))
        for index, form in enumerate(self.homes.forms):
            mine = self.homes.form == index
            centres = np.zeros((number, form.layout.cells.num_tasks, coef.shape[2]))
            centres[:, self.homes.place[mine]] = self.weights[mine] @ departures
            coef[:, mine] = self.mean[mine] + form.draw(centres, rng)[:, self.homes.place[mine]]
        coef = self.joint.units.coefficients.to_data(coef)[:, :, : len(self.joint.terms.varying)]
        points = self.local | self.reported
        points = {name: np.broadcast_to(x, (number, *np.shape(x))) for name, x in points.items()}
        return {"coef": coef} | points | locate(self.joint, frozen, frozen.shared + departures)

    def adapted(self, cells: Cells, source: Indices, touched: Indices) -> "WideGaussian":
        frozen = self.frozen if self.frozen.first else replace(self.frozen, first=self)
        form, own, weights = revisit(frozen, cells, touched)
        forms, home, place = self.homes

        def merged(old: Any, new: Any) -> Any:
            result = old[source]
            result[touched] = new
            return result

        needed, home = np.unique(merged(home, len(forms)), return_inverse=True)
        forms = tuple((*forms, form)[index] for index in needed)
        homes = _Homes(forms, home, merged(place, np.arange(len(touched))))
        own, weights = merged(self.own, own), merged(self.weights, weights)
        return replace(self, cells=cells, frozen=frozen, own=own, weights=weights, homes=homes)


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
    if layers.own is Law.VARIED:
        variance = frozen.form.prior.own[0] * joint.units.coefficients.gain**2
        found["variance" if layers.mean else "relevance"] = variance[: len(joint.terms.varying)]
        found[DF] = frozen.variances.df
    return found
