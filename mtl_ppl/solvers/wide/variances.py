"""What EM learns on wide data: scales, relative variances and loadings, and their updates.

The updates are MacKay's. A variance is multiplied by `signal / information`, where the signal is
the squared posterior means over their variances, and the information is what the prior expects
of that. Priors add to both. Plain EM would crawl, since each row says so little of each feature.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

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
from mtl_ppl.support.deferred import optimize

LOGISTIC_VARIANCE = np.pi**2 / 3

# Of the logarithm of a variance, in one step.
_LONGEST_STEP = 3.0
_STRETCH = 0.2
_TINY = 1e-100
_RELATIVE = (LayerPrior.LAPLACE, LayerPrior.VARIED)


@dataclass(frozen=True, eq=False)
class Variances:
    """A state has the logarithm of each scale and of each layer's ρ, and the loadings.

    The loadings are the sources times the basis's scale.
    """

    layers: Layers
    hyperpriors: Hyperpriors
    slopes: Mask
    intercept: Mask  # if it varies
    num_tasks: int
    capped: bool  # whether the basis may explain no more than the tasks' own parts do
    at_mode: bool  # whether the sources are at their mode, exact zeros and all
    df: float  # of any variances per feature

    @cached_property
    def _has_mean(self) -> bool:
        has_level = self.intercept.any() and self.layers.intercept_sd is None
        return bool(self.layers.mean or has_level or (~self.slopes & ~self.intercept).any())

    @property
    def detail(self) -> Detail:
        mean, own, basis = (
            distribution in _RELATIVE for distribution in self._distributions.values()
        )
        return Detail(mean or basis, own)

    @property
    def _distributions(self) -> dict[str, LayerPrior | None]:
        return {"mean": self.layers.mean, "own": self.layers.own, "basis": self.layers.basis}

    def start(self) -> State:
        state: State = {name: np.log(x) for name, x in self.hyperpriors.starts.items()}
        rows = {"mean": 1, "own": self.num_tasks if self.layers.own is LayerPrior.LAPLACE else 1}
        for name, distribution in self._distributions.items():
            if distribution in _RELATIVE:
                state[name] = np.zeros((rows.get(name, self.layers.rank), self.slopes.sum()))
        return state | {"loadings": np.zeros((self.num_tasks, self.layers.rank))}

    def with_loadings(self, state: State, means: Means) -> State:
        """Return the state with first loadings, as large as the own parts, from a fit with none."""
        loadings = sources.first(self.layers, means.own[:, self.slopes])
        size = self._square(state, "slope_scale") / (_size(loadings) + _TINY)
        return state | {"loadings": loadings * np.sqrt(size)}

    def _square(self, state: State, name: str) -> float:
        return np.exp(2 * state[name]) if name in state else 0.0

    def basis_variance(self, state: State) -> float:
        """Return the variance at which sources of unit variance would explain all that varies.

        Learned on its own it would grow without end, as the sources shrank toward their mode.
        """
        total = self._square(state, "slope_scale") + _size(state["loadings"])
        return total / max(self.layers.rank, 1)

    def sources(self, state: State) -> Floats:
        return state["loadings"] / np.sqrt(self.basis_variance(state) + _TINY)

    def normal(self, state: State) -> Normal:
        def layer(name: str, variance: float, count: int = 1) -> Floats:
            relative = np.exp(state[name]) if name in state else np.ones((count, 1))
            result = np.zeros((len(relative), len(self.slopes)))
            result[:, self.slopes] = variance * relative
            return result

        fixed = self.layers.intercept_sd
        mean = layer("mean", self._square(state, "mean_scale"))
        mean[:, ~self.slopes] = COEFFICIENT_SD**2
        mean[:, self.intercept] *= fixed is None
        own = layer("own", self._square(state, "slope_scale"))
        own[:, self.intercept] = (
            self._square(state, "intercept_scale") if fixed is None else fixed**2
        )
        count = int(self._has_mean)
        shared = np.vstack(
            [mean[:count], layer("basis", self.basis_variance(state), self.layers.rank)]
        )
        return Normal(
            shared, own, np.hstack([np.ones((self.num_tasks, count)), self.sources(state)])
        )

    def feasible(self, state: State) -> State:
        """Return the state with each scale within its bounds, which an extrapolation may leave."""
        learned = self.hyperpriors.learned.items()
        return state | {name: np.clip(state[name], low, high) for name, (_, low, high) in learned}

    def without_laplace(self, state: State) -> State:
        """Return the state with ρ = 1 in every Laplace layer."""
        return {
            name: x
            for name, x in state.items()
            if self._distributions.get(name) is not LayerPrior.LAPLACE
        }

    def scale(self, state: State) -> float:
        """Return about the prior standard deviation of a predictor, with a logistic's noise."""
        slopes = sum(self._square(state, name) for name in ("mean_scale", "slope_scale"))
        return np.sqrt(
            LOGISTIC_VARIANCE + self.hyperpriors.norm**2 * (slopes + _size(state["loadings"]))
        )

    def log_prior(self, state: State) -> float:
        """Return the log density of the point estimates, but for a constant."""
        total = sum(
            prior.log_density(state[name]) for name, prior in self.hyperpriors.learned.items()
        )
        if self.layers.own is LayerPrior.VARIED:
            total -= self.df / 2 * (state["own"] + np.expm1(-state["own"])).sum()
        more, less = self.hyperpriors.of_loadings(size := _size(state["loadings"]))
        total += (more * np.log(size + _TINY) - less) / 2
        return total + sources.log_density(self.sources(state), self.layers.exponent)

    def updated(
        self, state: State, form: WideForm, means: Means, seen: Assessment, noise: LocalStats | None
    ) -> tuple[State, float]:
        """Return the next state, and what the laws of ρ add to the present one's log evidence."""
        (shared, own, _), count = form.prior, int(self._has_mean)
        signal = means.own * over(means.own, own)
        signal = signal if len(own) > 1 else signal.sum(axis=0, keepdims=True)
        of_own = LocalStats(signal, own * seen.own_information)
        of_shared = means.shared * over(means.shared, shared), shared * seen.shared_information
        layers = {
            "mean": LocalStats(*(x[:count, self.slopes] for x in of_shared)),
            "own": LocalStats(*(x[:, self.slopes] for x in of_own)),
            "basis": LocalStats(*(x[count:, self.slopes] for x in of_shared)),
        }
        new, log_evidence = dict(state), 0.0
        for name, distribution in self._distributions.items():
            if distribution is LayerPrior.VARIED:
                new[name] = varied(state[name], layers[name], self.df)
            elif distribution is LayerPrior.LAPLACE:
                new[name], layers[name], gain, freedom = laplace(state[name], layers[name])
                log_evidence += gain
                noise = noise and LocalStats(noise.signal, noise.information - freedom)
        scales = {
            "mean_scale": LocalStats(*map(np.sum, layers["mean"])),
            "slope_scale": LocalStats(*map(np.sum, layers["own"])),
            "intercept_scale": LocalStats(*(x[:, self.intercept].sum() for x in of_own)),
            "noise_sd": noise,
        }
        if state["loadings"].any():
            new["loadings"], bonus = self._loadings(state, form, means, seen, layers["basis"])
            signal, information = map(np.sum, layers["own"])
            scales["slope_scale"] = LocalStats(signal + bonus, information)
        for name, prior in self.hyperpriors.learned.items():
            new[name] = _best_scale(state[name], scales[name], prior)
        if self.capped and new["loadings"].any():
            new = self._within_cap(new, layers)
        return new, log_evidence

    def hastened(self, state: State, new: State, variance: Floats) -> State:
        """Return `new`, with a longer step in all the scales together.

        Once the predictors' `variance` outweighs the likelihood's noise, stretching them all
        hardly changes the evidence, and that step is far too short.
        """
        if not {"mean_scale", "slope_scale"} & self.hyperpriors.learned.keys():
            return new
        extra = 2 * variance.mean() / LOGISTIC_VARIANCE
        step = np.clip(extra * np.log(self.scale(new) / self.scale(state)), -_STRETCH, _STRETCH)
        scales = {name: new[name] + step for name in self.hyperpriors.learned}
        return new | scales | {"loadings": new["loadings"] * np.exp(step)}

    def _loadings(
        self, state: State, form: WideForm, means: Means, seen: Assessment, basis: LocalStats
    ) -> tuple[Floats, float]:
        """Return new loadings, and the signal that their prior adds to the own parts' scale.

        A regression on the basis sets each column's direction, and its tally its length.
        """
        rank, variance, S = self.layers.rank, self.basis_variance(state), self.sources(state)
        columns, leverage = means.shared[-rank:], seen.leverage[:, -rank:]
        slope = over(means.own, form.prior.own) @ columns.T - leverage * S
        curvature = sources.curvature(form, columns) + leverage[:, :, None] * np.eye(rank)
        pull = sources.pull(S, curvature, self.layers.exponent, self.at_mode)
        # Larger loadings raise the basis's variance, which gives back part of the prior's pull.
        strain, squares = (S * pull).sum(axis=0), (S**2).sum(axis=0)
        more, less = self.hyperpriors.of_loadings(_size(state["loadings"]))
        more, less = strain.sum() / S.size + more / squares.sum(), less / squares.sum()
        turned = sources.improved(
            S, slope + (more - less) * S, curvature, self.layers.exponent, self.at_mode
        )
        signal = basis.signal.sum(axis=1) + more * squares
        ratio = over(signal.clip(0), basis.information.sum(axis=1) + strain + less * squares)
        lengths = np.minimum(ratio, np.exp(_LONGEST_STEP)) * squares * variance
        bonus = strain.sum() * self._square(state, "slope_scale") / (variance * rank)
        return turned * np.sqrt(over(lengths, (turned**2).sum(axis=0))), bonus

    def _within_cap(self, state: State, layers: dict[str, LocalStats]) -> State:
        """Even the basis and the own parts out, moving the less certain of the two further."""
        excess = max(np.log(_size(state["loadings"])) / 2 - state["slope_scale"], 0.0)
        own, basis = (layers[name].information.sum() + _TINY for name in ("own", "basis"))
        share = basis / (own + basis) * ("slope_scale" in self.hyperpriors.learned)
        return state | {
            "slope_scale": state["slope_scale"] + share * excess,
            "loadings": state["loadings"] * np.exp((share - 1) * excess),
        }

    def widened(self, state: State, used: Mask, slopes: Mask) -> State:
        """Return a state over the `used` terms as one over all, which have these slopes."""
        relative = self._distributions.keys() & state.keys()
        return state | {name: widened(state[name], used[slopes]) for name in relative}


def _size(loadings: Floats) -> float:
    """Return the variance that the basis gives a coefficient, on average over the tasks."""
    return float((loadings**2).sum() / len(loadings))


def _best_scale(log_scale: float, local_stats: Any, prior: Scale) -> float:
    signal, information = np.maximum(local_stats, 0.0)

    def loss(new: float) -> float:
        step = new - log_scale
        return information * step + signal * np.exp(-2 * step) / 2 - prior.log_density(new)

    bounds = np.clip(log_scale + np.array([-1, 1]) * _LONGEST_STEP / 2, prior.low, prior.high)
    return optimize.minimize_scalar(loss, bounds=bounds, options={"xatol": 1e-9}).x
