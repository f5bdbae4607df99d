"""What the wide solver estimates, and how: the scales, the relative variances ρ and the loadings.

The updates are MacKay's, which multiply a variance by `signal / information` (see `LocalStats`).
A prior adds to both. Plain EM updates would converge slowly, because each row says little about
each feature.
"""

from dataclasses import dataclass

import numpy as np

from mtl_ppl.data.columns import Floats
from mtl_ppl.data.table import Mask
from mtl_ppl.optimize.fixed_point import State
from mtl_ppl.priors.sites import COEFFICIENT_SD
from mtl_ppl.solvers.wide import sources
from mtl_ppl.solvers.wide.form import Assessment, Detail, Means, Normal, WideForm, over
from mtl_ppl.solvers.wide.hyperpriors import Hyperpriors, Scale
from mtl_ppl.solvers.wide.layers import LayerPrior, Layers
from mtl_ppl.solvers.wide.layout import widened
from mtl_ppl.solvers.wide.relative import LocalStats, laplace, varied
from mtl_ppl.support.concurrency import cached_property
from mtl_ppl.support.deferred import optimize

LOGISTIC_VARIANCE = np.pi**2 / 3

# The most that one update may change the logarithm of a variance.
_MAX_LOG_STEP = 3.0
# The most that `with_longer_scale_step` may add to the logarithm of a scale.
_MAX_EXTRA_STEP = 0.2
_TINY = 1e-100
_WITH_RELATIVE_VARIANCES = (LayerPrior.LAPLACE, LayerPrior.VARIED)


@dataclass(frozen=True, eq=False)
class Variances:
    """The map from a state of the iteration to the prior's variances, and the state's update.

    A state holds the logarithm of each scale under the scale's name, log ρ under the name of its
    layer ("mean", "own" or "basis"), and "loadings", which are the sources times the basis's scale.
    """

    layers: Layers
    hyperpriors: Hyperpriors
    slopes: Mask  # the varying terms other than the intercept
    intercept: Mask  # all false unless the intercept varies
    num_tasks: int
    capped: bool  # whether the basis may explain no more variance than the own layers do
    at_mode: bool  # whether the sources are at their mode, where some may be exactly zero
    df: float  # of the prior of any variances per feature

    @cached_property
    def _has_mean_column(self) -> bool:
        """Whether there is a mean of the slopes, a mean of the intercepts, or a common term."""
        has_level = self.intercept.any() and self.layers.intercept_sd is None
        has_common = (~self.slopes & ~self.intercept).any()
        return bool(self.layers.mean or has_level or has_common)

    def detail(self, rows: bool) -> Detail:
        layers, relative = self.layers, _WITH_RELATIVE_VARIANCES
        return Detail(
            shared=layers.mean in relative or layers.basis in relative,
            own=layers.own in relative,
            rows=rows,
        )

    @property
    def _layer_priors(self) -> dict[str, LayerPrior | None]:
        return {"mean": self.layers.mean, "own": self.layers.own, "basis": self.layers.basis}

    def start(self) -> State:
        """Return the first state, with ρ = 1 and no loadings."""
        state: State = {name: np.log(x) for name, x in self.hyperpriors.starts.items()}
        num_rows = {
            "mean": 1,
            "own": self.num_tasks if self.layers.own is LayerPrior.LAPLACE else 1,
            "basis": self.layers.rank,
        }
        for name, layer_prior in self._layer_priors.items():
            if layer_prior in _WITH_RELATIVE_VARIANCES:
                state[name] = np.zeros((num_rows[name], self.slopes.sum()))
        return state | {"loadings": np.zeros((self.num_tasks, self.layers.rank))}

    def with_loadings(self, state: State, means: Means) -> State:
        """Add starting loadings, given the means of a fit that had no basis.

        They are scaled to explain as much variance as the own layers do.
        """
        loadings = sources.first(self.layers, means.own[:, self.slopes])
        ratio = _squared_scale(state, "slope_scale") / (_explained_variance(loadings) + _TINY)
        return state | {"loadings": loadings * np.sqrt(ratio)}

    def basis_variance(self, state: State) -> float:
        """Return the basis's variance: that at which unit sources would explain all that varies.

        If it were learned separately, it would grow without bound while the sources shrank to zero.
        """
        total = _squared_scale(state, "slope_scale") + _explained_variance(state["loadings"])
        return total / max(self.layers.rank, 1)

    def sources(self, state: State) -> Floats:
        return state["loadings"] / np.sqrt(self.basis_variance(state) + _TINY)

    def normal(self, state: State) -> Normal:
        """Return the normal prior of the coefficients at this state."""

        def layer(name: str, variance: float, num_rows: int = 1) -> Floats:
            relative = np.exp(state[name]) if name in state else np.ones((num_rows, 1))
            result = np.zeros((len(relative), len(self.slopes)))
            result[:, self.slopes] = variance * relative
            return result

        fixed_sd = self.layers.intercept_sd
        mean = layer("mean", _squared_scale(state, "mean_scale"))
        mean[:, ~self.slopes] = COEFFICIENT_SD**2
        own = layer("own", _squared_scale(state, "slope_scale"))
        if fixed_sd is None:
            own[:, self.intercept] = _squared_scale(state, "intercept_scale")
        else:
            mean[:, self.intercept] = 0.0
            own[:, self.intercept] = fixed_sd**2
        basis = layer("basis", self.basis_variance(state), self.layers.rank)
        num_means = int(self._has_mean_column)
        return Normal(
            shared=np.vstack([mean[:num_means], basis]),
            own=own,
            weights=np.hstack([np.ones((self.num_tasks, num_means)), self.sources(state)]),
        )

    def feasible(self, state: State) -> State:
        """Clip each scale to its bounds, which an extrapolated state may have left."""
        return state | {
            name: np.clip(state[name], prior.low, prior.high)
            for name, prior in self.hyperpriors.learned.items()
        }

    def without_laplace(self, state: State) -> State:
        """Return the state with ρ = 1 in every Laplace layer."""
        return {
            name: x
            for name, x in state.items()
            if self._layer_priors.get(name) is not LayerPrior.LAPLACE
        }

    def scale(self, state: State) -> float:
        """Return the approximate prior sd of a linear predictor plus logistic noise."""
        slope_variance = (
            _squared_scale(state, "mean_scale")
            + _squared_scale(state, "slope_scale")
            + _explained_variance(state["loadings"])
        )
        return np.sqrt(LOGISTIC_VARIANCE + self.hyperpriors.norm**2 * slope_variance)

    def log_prior(self, state: State) -> float:
        """Return the log prior density of the point estimates, up to a constant."""
        total = sum(
            prior.log_density(state[name]) for name, prior in self.hyperpriors.learned.items()
        )
        if self.layers.own is LayerPrior.VARIED:
            total -= self.df / 2 * (state["own"] + np.expm1(-state["own"])).sum()
        explained = _explained_variance(state["loadings"])
        prior_signal, prior_information = self.hyperpriors.of_loadings(explained)
        total += (prior_signal * np.log(explained + _TINY) - prior_information) / 2
        return total + sources.log_density(self.sources(state), self.layers.exponent)

    def updated(
        self,
        state: State,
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
        num_means = int(self._has_mean_column)
        by_layer = {
            "mean": shared.select(self.slopes, slice(num_means)),
            "own": own.select(self.slopes),
            "basis": shared.select(self.slopes, slice(num_means, None)),
        }
        new = dict(state)
        log_evidence = 0.0
        for name, layer_prior in self._layer_priors.items():
            if layer_prior is LayerPrior.VARIED:
                new[name] = varied(state[name], by_layer[name], self.df)
            elif layer_prior is LayerPrior.LAPLACE:
                update = laplace(state[name], by_layer[name])
                new[name] = update.logs
                by_layer[name] = update.local_stats
                log_evidence += update.log_evidence
                if noise is not None:
                    noise = LocalStats(noise.signal, noise.information - update.freedom)

        by_scale = {
            "mean_scale": by_layer["mean"].total(),
            "slope_scale": by_layer["own"].total(),
            "intercept_scale": own.select(self.intercept).total(),
        }
        if noise is not None:
            by_scale["noise_sd"] = noise
        if state["loadings"].any():
            new["loadings"], extra_signal = self._updated_loadings(
                state, form, means, assessment, by_layer["basis"]
            )
            slope = by_scale["slope_scale"]
            by_scale["slope_scale"] = LocalStats(slope.signal + extra_signal, slope.information)
        for name, scale_prior in self.hyperpriors.learned.items():
            new[name] = _updated_log_scale(state[name], by_scale[name], scale_prior)
        if self.capped and new["loadings"].any():
            new = self._within_cap(new, by_layer["own"], by_layer["basis"])
        return new, log_evidence

    def with_longer_scale_step(self, state: State, new: State, variance: Floats) -> State:
        """Lengthen the step from `state` to `new`, in the direction that rescales all predictors.

        Once the predictors' `variance` exceeds the likelihood's noise, multiplying them all by one
        factor hardly changes the evidence. MacKay's step in that direction is then far too short.
        """
        if not {"mean_scale", "slope_scale"} & self.hyperpriors.learned.keys():
            return new
        factor = 2 * variance.mean() / LOGISTIC_VARIANCE
        step = factor * np.log(self.scale(new) / self.scale(state))
        step = np.clip(step, -_MAX_EXTRA_STEP, _MAX_EXTRA_STEP)
        scales = {name: new[name] + step for name in self.hyperpriors.learned}
        return new | scales | {"loadings": new["loadings"] * np.exp(step)}

    def _updated_loadings(
        self, state: State, form: WideForm, means: Means, assessment: Assessment, basis: LocalStats
    ) -> tuple[Floats, float]:
        """Return new loadings, and the signal that their prior adds to that of `slope_scale`.

        A regression on the basis sets the direction of each column of loadings, and MacKay's update
        sets its length. Symbols: S is the sources, tasks by rank.
        """
        rank, exponent = self.layers.rank, self.layers.exponent
        variance = self.basis_variance(state)
        S = self.sources(state)
        columns = means.shared[-rank:]
        leverage = assessment.leverage[:, -rank:]
        slope = over(means.own, form.prior.own) @ columns.T - leverage * S
        curvature = form.curvature_along(columns) + leverage[:, :, None] * np.eye(rank)
        # Per source, this is minus the derivative of the log prior in the column's log length.
        shrinkage = (S * sources.pull(S, curvature, exponent, self.at_mode)).sum(axis=0)
        squares = (S**2).sum(axis=0)
        prior_signal, prior_information = self.hyperpriors.of_loadings(
            _explained_variance(state["loadings"])
        )
        # Larger loadings raise the basis's variance, which offsets part of that shrinkage.
        signal_rate = shrinkage.sum() / S.size + prior_signal / squares.sum()
        information_rate = prior_information / squares.sum()
        directions = sources.improved(
            S, slope + (signal_rate - information_rate) * S, curvature, exponent, self.at_mode
        )
        signal = basis.signal.sum(axis=1) + signal_rate * squares
        information = basis.information.sum(axis=1) + shrinkage + information_rate * squares
        ratio = np.minimum(over(signal.clip(0), information), np.exp(_MAX_LOG_STEP))
        squared_lengths = ratio * squares * variance
        loadings = directions * np.sqrt(over(squared_lengths, (directions**2).sum(axis=0)))
        return loadings, shrinkage.sum() * _squared_scale(state, "slope_scale") / (variance * rank)

    def _within_cap(self, state: State, own: LocalStats, basis: LocalStats) -> State:
        """If the basis explains more variance than the own layers, rescale both to be equal.

        The one about which the data has less information moves further.
        """
        excess = max(np.log(_explained_variance(state["loadings"])) / 2 - state["slope_scale"], 0.0)
        own_information = own.information.sum() + _TINY
        basis_information = basis.information.sum() + _TINY
        own_fraction = 0.0
        if "slope_scale" in self.hyperpriors.learned:
            own_fraction = basis_information / (own_information + basis_information)
        return state | {
            "slope_scale": state["slope_scale"] + own_fraction * excess,
            "loadings": state["loadings"] * np.exp((own_fraction - 1) * excess),
        }

    def widened(self, state: State, used: Mask, slopes: Mask) -> State:
        """Extend a state over the `used` terms to all terms, of which `slopes` are the slopes."""
        relative = self._layer_priors.keys() & state.keys()
        return state | {name: widened(state[name], used[slopes]) for name in relative}


def _squared_scale(state: State, name: str) -> float:
    """Return the square of a scale, or zero if the model does not have it."""
    return np.exp(2 * state[name]) if name in state else 0.0


def _explained_variance(loadings: Floats) -> float:
    """Return the variance that the basis gives a coefficient, on average over the tasks."""
    return float((loadings**2).sum() / len(loadings))


def _updated_log_scale(log_scale: float, stats: LocalStats, prior: Scale) -> float:
    """Return MacKay's update of a log scale, found numerically to allow for any prior."""
    signal = np.maximum(stats.signal, 0.0)
    information = np.maximum(stats.information, 0.0)

    def loss(new: float) -> Floats:
        step = new - log_scale
        return information * step + signal * np.exp(-2 * step) / 2 - prior.log_density(new)

    bounds = np.clip(log_scale + np.array([-1, 1]) * _MAX_LOG_STEP / 2, prior.low, prior.high)
    return optimize.minimize_scalar(loss, bounds=bounds, options={"xatol": 1e-9}).x
