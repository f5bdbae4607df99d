"""The table of what a fit has learned from all its tasks, which `Fit.summary` returns."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from mtl_ppl.data.labels import Indices
from mtl_ppl.engines.sampling.diagnostics import is_constant
from mtl_ppl.posteriors.joint_draws import SharedDraws
from mtl_ppl.results.intervals import Columns, columns_of, smoothed_ends, tails_of, without_spread
from mtl_ppl.results.labelled import Axes
from mtl_ppl.results.one_task import Normals, population_draws, shared_draws_of
from mtl_ppl.results.spreads import Spread, spreads_of
from mtl_ppl.results.task_index.base import TaskIndex
from mtl_ppl.support.concurrency import cached_property
from mtl_ppl.support.deferred import xr


class Quantity(NamedTuple):
    """A shared quantity, or the standard deviations or correlations that are made from one."""

    name: str
    estimate: xr.DataArray
    draws: xr.DataArray | None  # None if the engine holds it at its estimate
    factor: str | None = None  # if it is an `sd` or a `cor` of this grouping factor's coefficients

    def select(self, places: Mapping[str, Indices]) -> Quantity:
        """Return the entries at these positions along any of these dimensions."""
        own = {dim: x for dim, x in places.items() if dim in self.estimate.dims}
        labelled = {dim: self.estimate[dim].values for dim in self.estimate.dims}
        return self._replace(
            estimate=self.estimate.assign_coords(labelled).isel(own),
            draws=None if self.draws is None else self.draws.isel(own),
        )

    @property
    def is_correlation(self) -> bool:
        return self.estimate.dims[-1:] == (f"{self.name.removesuffix('cor')}pair",)

    @property
    def labels(self) -> list[str]:
        axes = [list(map(str, self.estimate[dim].values)) for dim in self.estimate.dims]
        entries = itertools.product(*axes)
        if self.factor is None:
            return [self.name + _subscript(entry) for entry in entries]
        kind = "cor" if self.is_correlation else "sd"
        return [f"{kind}({terms} | {self.factor}){_subscript(rest)}" for *rest, terms in entries]


@dataclass(frozen=True, eq=False)
class Estimates:
    """The population's coefficients and the shared quantities, with their uncertainty.

    Attributes:
        chains: The number of a Markov chain sampler's chains, whose diagnostics are then given.
        may_draw: If False, JAX is not started, and only the population has intervals.
    """

    index: TaskIndex
    axes: Axes
    chains: int | None
    may_draw: bool = True

    def table(self, level: float) -> pd.DataFrame:
        """Return every row."""
        parts = [self.population(level), *(self.rows_of(x, level) for x in self.quantities)]
        return pd.concat(parts)

    def population(self, level: float) -> pd.DataFrame:
        """Return the rows of `Fit.population`, with intervals."""
        posterior, terms = self.index.posterior, self.axes.terms
        shown = [i for i in terms.display_order if i not in terms.zero_mean]
        mean, sd = posterior.population.mean[shown], posterior.population_sd[shown]
        columns = columns_of(mean, None, level, self.chains)
        columns["lower"], columns["upper"] = mean + special.ndtri(tails_of(level))[:, None] * sd
        if self._population_has_tails:
            draws = population_draws(self.index, self._shared_draws)
            if draws.stratum is None:
                columns = columns_of(mean, draws.coefficients[:, shown], level, self.chains)
            else:
                normals = Normals.of(draws.coefficients, None, draws.stratum)
                each = normals.along(np.eye(len(terms.names))[shown])
                columns["lower"], columns["upper"] = map(each.quantile, tails_of(level))
        columns = without_spread(columns | {"sd": sd}, posterior.is_point)
        return pd.DataFrame(columns, _index([terms.names[i] for i in shown]))

    @property
    def _population_has_tails(self) -> bool:
        """Whether it may be far from normal. An average over the tasks is taken to be normal."""
        posterior = self.index.posterior
        if posterior.kept_shape is not None:
            return self.may_draw and bool(posterior.learns_average or self.index.num_fitted)
        return self.may_draw and posterior.integrates and posterior.learns_average

    def rows_of(self, quantity: Quantity, level: float) -> pd.DataFrame:
        estimate, draws = quantity.estimate.values.astype(float).ravel(), None
        if quantity.draws is not None:
            draws = quantity.draws.values.astype(float).reshape(len(quantity.draws), len(estimate))
            if self.index.posterior.kept_shape is not None:
                estimate = draws.mean(axis=0)
        columns: Columns = columns_of(estimate, draws, level, self.chains)
        if draws is not None and self.index.posterior.integrates:
            bound = 1.0 if quantity.is_correlation or quantity.name == "weights" else np.inf
            columns["lower"], columns["upper"] = smoothed_ends(draws, level).clip(-bound, bound)
        columns = without_spread(columns, draws is None or is_constant(draws))
        return pd.DataFrame(columns, _index(quantity.labels))

    @cached_property
    def quantities(self) -> list[Quantity]:
        """Standard deviations and correlations come first, then single numbers, then the rest."""
        estimates, draws = self._estimates, self._draws
        spreads = spreads_of(self.index, estimates)
        others = [str(name) for name in estimates if name not in {own.site for own in spreads}]
        others = [name for name in others if not self._is_in_population(name)]
        found = [x for spread in spreads for x in self._of_spread(spread)]
        for name in sorted(others, key=lambda name: (estimates[name].ndim > 0, name != "weights")):
            found.append(Quantity(name, estimates[name], draws.get(name)))
        if "variance" in others and self.index.posterior.analysis is None:
            # The wide solver keeps only the diagonal of a large covariance.
            found = [own for own in found if own.name != "variance"]
            sd = Quantity("covariance_sd", estimates["variance"] ** 0.5, None)
            if self.index.posterior.learns_average and "basis" not in estimates:
                sd = sd._replace(name="sd", factor=self.index.names[0])
            found += [] if spreads else [sd]
        order = {name: place for place, name in enumerate(self.index.names)}
        return sorted(found, key=lambda own: order.get(own.factor or "", len(order)))

    def _of_spread(self, spread: Spread) -> Iterator[Quantity]:
        pairs, draws = spread.pairs(self._estimates), self._draws
        drawn = {}
        if spread.site in draws:
            drawn = dict(spread.of(draws, pairs).data_vars)
        for name, estimate in spread.of(self._estimates, pairs).data_vars.items():
            yield Quantity(str(name), estimate, drawn.get(name), spread.factor)

    def _is_in_population(self, name: str) -> bool:
        estimate, posterior = self._estimates[name], self.index.posterior
        if name != "mean" or estimate.dims != ("feature",):
            return name == "common"
        shown = np.delete(np.arange(len(estimate)), self.axes.terms.zero_mean)
        return np.allclose(estimate.values[shown], posterior.population.mean[shown], atol=0)

    @cached_property
    def _estimates(self) -> xr.Dataset:
        return self.axes.dataset(self.index.posterior.all_reported)

    @cached_property
    def _shared_draws(self) -> SharedDraws:
        return shared_draws_of(self.index.posterior)

    @cached_property
    def _draws(self) -> xr.Dataset:
        """Those of the quantities that the engine does not hold at their estimates."""
        posterior = self.index.posterior
        if not (self.may_draw and posterior.draws_shared_quantities):
            return xr.Dataset()
        draws = {
            name: x for name, x in self._shared_draws.quantities.items() if x.strides[0] and x.size
        }
        if posterior.kept_shape is None and posterior.analysis and posterior.analysis.has_atoms:
            # EM has integrated the atoms out, and draws them only along with the tasks.
            draws = {name: x for name, x in draws.items() if not name.endswith("atoms")}
        return self.axes.dataset(draws, ("draw",))


def _index(labels: Sequence[Hashable]) -> pd.Index:
    return pd.Index(labels, dtype=object, tupleize_cols=False)


def _subscript(labels: Sequence[str]) -> str:
    return f"[{', '.join(labels)}]" if labels else ""
