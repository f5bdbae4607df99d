"""From a state of the iteration to the normal prior of the coefficients, and the state's update.

A state holds the model's scales under their names (see `scales`), and "loadings", which are the
sources times the size of the basis's entries. Each Laplace layer is replaced by a normal one, whose
variances are ρ times its own. The state holds log ρ under the layer's name.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from mtl_ppl.data.columns import Floats
from mtl_ppl.data.table import Mask
from mtl_ppl.optimize.fixed_point import State
from mtl_ppl.solvers.wide import sources
from mtl_ppl.solvers.wide.form import Assessment, Detail, Means, Normal, WideForm, over
from mtl_ppl.solvers.wide.layers import LayerPrior, Layers
from mtl_ppl.solvers.wide.layout import widened
from mtl_ppl.solvers.wide.reading import PriorValues
from mtl_ppl.solvers.wide.relative import LocalStats, laplace
from mtl_ppl.solvers.wide.scales import MAX_LOG_STEP, Evidence, Scales
from mtl_ppl.support.concurrency import cached_property

LOGISTIC_VARIANCE = np.pi**2 / 3

# The most that `with_longer_scale_step` may add to the logarithm of a scale.
_MAX_EXTRA_STEP = 0.2
_TINY = 1e-100
_SIZES = ("mean_scale", "slope_scale", "intercept_scale", "basis_scale")
_NO_STATS = LocalStats(np.zeros(()), np.zeros(()))


class _SourceUpdate(NamedTuple):
    sources: Floats
    of_basis: LocalStats  # for the variance of its entries
    own_signal: float  # what the sources' prior adds to that of the own layers' slopes


@dataclass(frozen=True, eq=False)
class Variances:
    """The masks are over all of the solver's terms, but the layers are over the `used` ones."""

    layers: Layers
    scales: Scales
    slopes: Mask  # the varying terms other than the intercept
    used: Mask
    fixed_mean: Floats  # the share of each varying term's mean variance that no scale changes
    has_mean_column: bool
    num_tasks: int
    norm: float  # the root mean square length of the rows' slopes
    capped: bool  # whether the basis may explain no more variance than the own layers do
    at_mode: bool  # whether the sources are at their mode, where some may be exactly zero

    @cached_property
    def _varying(self) -> Mask:
        """Which of the varying terms are used. Those come first among the used terms."""
        return self.used[: len(self.fixed_mean)]

    @cached_property
    def _laplace_rows(self) -> dict[str, int]:
        """The number of vectors in each Laplace layer."""
        sizes = {"mean": 1, "own": self.num_tasks, "basis": self.layers.rank}
        return {
            name: size
            for name, size in sizes.items()
            if getattr(self.layers, name) is LayerPrior.LAPLACE
        }

    def detail(self, rows: bool) -> Detail:
        layers, by_entry = self.layers, (LayerPrior.LAPLACE, LayerPrior.VARIED)
        shared = layers.mean in by_entry or layers.basis in by_entry
        return Detail(shared=shared, own=layers.own in by_entry, rows=rows)

    def start(self) -> State:
        """Return the first state, with ρ = 1 and no loadings."""
        logs = {
            _key(name): np.zeros((n, self._varying.sum())) for name, n in self._laplace_rows.items()
        }
        loadings = np.zeros((self.num_tasks, self.layers.rank))
        return self.scales.start() | logs | {"loadings": loadings}

    def with_loadings(self, state: State, means: Means) -> State:
        """Add starting loadings, given the means of a fit that had no basis.

        They are scaled to explain as much variance as the own layers do.
        """
        values = self.scales.prior(state)
        own = self._typical(values.own) + _TINY
        loadings = sources.first(self.layers, means.own[:, self.slopes[self.used]])
        loadings *= np.sqrt(own / (_explained_variance(loadings) + _TINY))
        step = np.log(2 * own / self.layers.rank / values.basis.mean()) / 2
        return self.scales.stretched(state, {"basis_scale": step}) | {"loadings": loadings}

    def normal(self, state: State, values: PriorValues) -> Normal:
        """Return the coefficients' normal prior at this state, where the model has `values`."""
        num_varying, num_used = self._varying.sum(), self.used.sum()

        def layer(name: str, variances: Floats, rest: float = 0.0) -> Floats:
            variances = variances[:, self._varying] * np.exp(state.get(_key(name), 0.0))
            return np.pad(variances, ((0, 0), (0, num_used - num_varying)), constant_values=rest)

        num_means = int(self.has_mean_column)
        mean = layer("mean", (values.mean + self.fixed_mean)[None], rest=1.0)
        basis = layer("basis", np.broadcast_to(values.basis, (len(values.own), self.layers.rank)).T)
        return Normal(
            shared=np.vstack([mean[:num_means], basis]),
            own=layer("own", values.own[None]),
            weights=np.hstack([np.ones((self.num_tasks, num_means)), _sources(state, values)]),
        )

    def without_laplace(self, state: State) -> State:
        """Return the state with ρ = 1 in every Laplace layer."""
        return {name: x for name, x in state.items() if name not in map(_key, self._laplace_rows)}

    def own_logs(self, state: State) -> Floats | None:
        """Return log ρ of the own layers, if they are Laplace."""
        return state.get(_key("own"))

    def widened(self, state: State) -> tuple["Variances", State]:
        """Return the same variances and state, but over all the terms."""
        keys = map(_key, self._laplace_rows)
        state = state | {key: widened(state[key], self._varying) for key in keys}
        return replace(self, used=np.ones_like(self.used)), state

    def scale(self, state: State, values: PriorValues) -> float:
        """Return the approximate prior sd of a linear predictor plus logistic noise."""
        slope_variance = self._typical(values.mean) + self._typical(values.own)
        slope_variance += _explained_variance(state["loadings"])
        return np.sqrt(LOGISTIC_VARIANCE + self.norm**2 * slope_variance)

    def _typical(self, variances: Floats) -> float:
        """Return the geometric mean of the slopes' variances."""
        of_slopes = variances[self.slopes[: len(variances)]]
        return float(np.exp(np.log(of_slopes + _TINY).mean())) if len(of_slopes) else 0.0

    def log_prior(self, state: State, values: PriorValues) -> float:
        """Return the log prior density of the point estimates, up to a constant."""
        return values.log_prior + sources.log_density(_sources(state, values), self.layers.exponent)

    def updated(
        self,
        state: State,
        values: PriorValues,
        form: WideForm,
        means: Means,
        assessment: Assessment,
        noise: LocalStats | None,
    ) -> tuple[State, float]:
        """Return the next state, and what Laplace layers add to the log evidence of this one.

        `noise` holds the statistics of `noise_sd`, if the likelihood has one.
        """
        prior = form.prior
        own = LocalStats.of(means.own, prior.own, assessment.own_information)
        if len(prior.own) == 1:
            # The tasks share their variances, and the information is already summed over them.
            own = own._replace(signal=own.signal.sum(axis=0, keepdims=True))
        shared = LocalStats.of(means.shared, prior.shared, assessment.shared_information)
        num_means, varying = int(self.has_mean_column), slice(self._varying.sum())
        by_layer = {
            "mean": shared.select(varying, slice(num_means)),
            "own": own.select(varying),
            "basis": shared.select(varying, slice(num_means, None)),
        }
        new, log_evidence = dict(state), 0.0
        for name in self._laplace_rows:
            update = laplace(state[_key(name)], by_layer[name])
            new[_key(name)], by_layer[name] = update.logs, update.local_stats
            log_evidence += update.log_evidence
            if noise is not None:
                noise = LocalStats(noise.signal, noise.information - update.freedom)

        of_mean, of_own = (self._by_term(by_layer[name]) for name in ("mean", "own"))
        of_basis = _NO_STATS
        if state["loadings"].any():
            moved = self._updated_sources(values, form, means, assessment, by_layer["basis"])
            new["loadings"], of_basis = moved.sources * np.sqrt(values.basis.mean()), moved.of_basis
            # The rows may not tell the own layers from noise, which this would then drive to zero.
            if noise is None:
                slopes = self.slopes[: len(values.own)]
                of_own.signal[slopes] += moved.own_signal / max(slopes.sum(), 1)
        evidence = Evidence(of_mean, of_own, of_basis, noise or _NO_STATS)
        new |= self.scales.updated(state, values, evidence)
        if self.capped and new["loadings"].any():
            new = self._within_cap(new, by_layer["own"], by_layer["basis"])
        return new, log_evidence

    def _by_term(self, stats: LocalStats) -> LocalStats:
        """Return a layer's totals for each varying term, used or not."""
        totals = widened(np.array([each.sum(axis=0) for each in stats]), self._varying)
        return LocalStats._make(totals)

    def with_longer_scale_step(self, scale: float, new: State, variance: Floats) -> State:
        """Lengthen the step to `new` from a state of this `scale`, so as to rescale all predictors.

        Once the predictors' `variance` exceeds the likelihood's noise, multiplying them all by one
        factor hardly changes the evidence. MacKay's step in that direction is then far too short.
        """
        if not self.scales.stretches(("mean_scale", "slope_scale")):
            return new
        factor = 2 * variance.mean() / LOGISTIC_VARIANCE
        step = factor * np.log(self.scale(new, self.scales.prior(new)) / scale)
        step = np.clip(step, -_MAX_EXTRA_STEP, _MAX_EXTRA_STEP)
        new = self.scales.stretched(new, dict.fromkeys(_SIZES, step))
        return new | {"loadings": new["loadings"] * np.exp(step)}

    def _updated_sources(
        self,
        values: PriorValues,
        form: WideForm,
        means: Means,
        assessment: Assessment,
        basis: LocalStats,
    ) -> _SourceUpdate:
        """Return new sources, and what they say of the scales.

        A regression on the basis sets the direction of each column of sources, and MacKay's update
        sets its length. Symbols: S is the sources, tasks by rank.

        Scaling the sources down and the basis up changes no prediction, so as points they would
        shrink for ever. Integrated out, they would have a mean square of 1. The own layers stand in
        for the part of that which is posterior variance: the basis gets the size at which unit
        sources would explain all that varies. The sources' prior is differentiated at that size.
        """
        rank, exponent = self.layers.rank, self.layers.exponent
        S, columns = form.prior.weights[:, -rank:], means.shared[-rank:]
        leverage = assessment.leverage[:, -rank:]
        slope = over(means.own, form.prior.own) @ columns.T - leverage * S
        curvature = form.curvature_along(columns) + leverage[:, :, None] * np.eye(rank)
        squares = (S**2).sum(axis=0)
        of_own = len(S) * self._typical(values.own) / (values.basis.mean() + _TINY)
        # Per source, this is minus the derivative of the log prior in the column's log length.
        shrinkage = (S * sources.pull(S, curvature, exponent, self.at_mode)).sum(axis=0)
        # Larger loadings make the basis larger too, which offsets part of that shrinkage.
        rate = shrinkage.sum() * S.size / (squares.sum() + of_own) ** 2
        directions = sources.improved(S, slope + rate * S, curvature, exponent, self.at_mode)
        signal = basis.signal.sum(axis=1) + rate * squares
        information = basis.information.sum(axis=1) + shrinkage
        ratio = np.minimum(over(signal.clip(0), information), np.exp(MAX_LOG_STEP))
        return _SourceUpdate(
            sources=directions * np.sqrt(over(ratio * squares, (directions**2).sum(axis=0))),
            of_basis=LocalStats(ratio @ squares + of_own, np.array(S.size)),
            own_signal=rate * of_own,
        )

    def _within_cap(self, state: State, own: LocalStats, basis: LocalStats) -> State:
        """If the basis explains more variance than the own layers, rescale both to be equal.

        The one about which the data has less information moves further.
        """
        own_variance = self._typical(self.scales.prior(state).own) + _TINY
        excess = max(np.log(_explained_variance(state["loadings"]) / own_variance) / 2, 0.0)
        own_information = own.information.sum() + _TINY
        basis_information = basis.information.sum() + _TINY
        own_step = 0.0
        if self.scales.stretches(["slope_scale"]):
            own_step = excess * basis_information / (own_information + basis_information)
        steps = {"slope_scale": own_step, "basis_scale": own_step - excess}
        loadings = state["loadings"] * np.exp(own_step - excess)
        return self.scales.stretched(state, steps) | {"loadings": loadings}


def _key(layer: str) -> str:
    """Return the name of a Laplace layer's log ρ in a state, which no site has."""
    return f"{layer} logs"


def _sources(state: State, values: PriorValues) -> Floats:
    return state["loadings"] / np.sqrt(values.basis.mean() + _TINY)


def _explained_variance(loadings: Floats) -> float:
    """Return the variance that the basis gives a coefficient, on average over the tasks."""
    return float((loadings**2).sum() / len(loadings))
