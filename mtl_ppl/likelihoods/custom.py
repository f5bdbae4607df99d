"""A likelihood from a user's own NumPyro function."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
from jax import Array
from numpy.typing import ArrayLike
from scipy import special

from mtl_ppl.data.columns import Floats, as_floats
from mtl_ppl.data.labels import Indices
from mtl_ppl.data.layout import ChunkedRows
from mtl_ppl.data.table import Terms
from mtl_ppl.kernels.mixtures import NormalMixture
from mtl_ppl.kernels.predictive import average, focused_grid, log_average
from mtl_ppl.kernels.quadrature import gauss_hermite, split_legendre, with_sites, without_convexity
from mtl_ppl.kernels.rows import RowSites
from mtl_ppl.likelihoods.base import Classes, Ranks, RowContext, normal_scores
from mtl_ppl.likelihoods.response_function import EXAMPLE, Quantity, ResponseFunction, SiteValues
from mtl_ppl.likelihoods.rowwise import RowWise, response_variance
from mtl_ppl.runtime.postponed import PostponedCheck
from mtl_ppl.support.fingerprint import Watched
from mtl_ppl.support.messages import counted, listing

# The standard deviation of the prior on each row's predictor, when a start is computed.
_START_SD = 2.0
_START_ROWS_AT_ONCE = 1 << 13
# The predictors at which a log density is tried, and a difference in it that counts as none.
_PROBES, _LEVEL = np.linspace(-30, 30, 13), 1e-6


class CustomParams(NamedTuple):
    """The parameters of a `Likelihood`."""

    sites: SiteValues  # the value of each site that the user's function samples
    unit: Array  # the response's scale


@dataclass(frozen=True, repr=False)
class Likelihood(RowWise):
    """A response whose distribution is any NumPyro function of the linear predictor.

    The function takes a vector of predictors, in the data's units, and returns a distribution
    with one response for each. Sites that it samples are shared by all tasks, appear in
    `fit.shared`, and can be replaced through `priors=`.

    `predict` gives the distribution's mean. An interval for an observation is simulated, with a
    fixed seed, and is accurate to about 1% of its width. If the response is the predictor plus
    noise, the default priors adapt to its units as they do under `Gaussian()`.

    Example:
        >>> import numpyro, numpyro.distributions as dist
        >>> def robust(eta):
        ...     return dist.StudentT(4, eta, numpyro.sample("noise", dist.HalfNormal(10)))
        >>> Likelihood(robust)
        Likelihood(robust)
    """

    function: Callable[[Array], dist.Distribution] = field(compare=False)
    _wrapped: ResponseFunction = field(init=False)
    _postponed: PostponedCheck | None = field(default=None, init=False, compare=False)

    def __post_init__(self) -> None:
        self._wrap()
        self._wrapped.check()

    def _wrap(self) -> None:
        if isinstance(self.function, dist.Distribution) or not callable(self.function):
            raise TypeError(
                "Likelihood takes a function from the linear predictor to a NumPyro "
                f"distribution, such as {EXAMPLE}, not a {type(self.function).__name__}."
            )
        object.__setattr__(self, "_wrapped", ResponseFunction(Watched(self.function)))

    @property
    def _response(self) -> ResponseFunction:
        if self._postponed is not None:
            self._postponed()
        return self._wrapped

    def __repr__(self) -> str:
        return f"Likelihood({self._wrapped.function.name})"

    @property
    def has_units(self) -> bool:
        return self._response.traits.is_additive

    @property
    def is_smooth_and_concave(self) -> bool:
        # Noise that is added to the predictor may have a corner, as Laplace's does.
        return self._response.traits.is_concave and not self.has_units

    def bound_to(self, classes: Classes, terms: Terms) -> "Likelihood":
        # Fingerprint the function again, since a variable that it reads may have changed.
        return Likelihood(self.function)

    def encode(self, y: pd.Series, classes: Classes, trials: Floats | None) -> Floats:
        values = as_floats(y, y.name or "y", f"Code it as the numbers that {self} describes.")
        if self.has_units:
            return values
        allowed = self._at_start("support", np.zeros(len(values)), values).astype(bool)
        if not allowed.all():
            raise ValueError(
                f"The distribution of {self} cannot give the response of "
                f"{counted(int((~allowed).sum()), 'row')}, such as "
                f"{listing(np.unique(values[~allowed])[:3])}."
            )
        return values

    def ranks(self, y: Floats, trials: Floats | None) -> Ranks | None:
        if self.has_units:
            return None
        # A response is extreme if its density is highest, and has levelled off, at a far predictor.
        ends = np.array([[y.min()], [y.max()]])
        density = self._at_start("log_density", np.tile(_PROBES, (2, 1)), ends)
        density = np.fmax(density, -1e300)
        is_best = density >= density.max(axis=1, keepdims=True) - _LEVEL
        is_first, is_last = is_best[:, :2].all(axis=1), is_best[:, -2:].all(axis=1)
        return Ranks.of_two(np.isin(y, ends[is_first]), np.isin(y, ends[is_last]))

    def rough_log_density(self, eta: Floats, y: Floats, trials: Floats | None) -> Floats:
        return self._at_start("log_density", eta, y)

    def sample_shared(self, unit: Array) -> CustomParams:
        return CustomParams(self._response.sample_sites(), unit)

    def initial_values(self, rows: ChunkedRows, spread: float) -> dict[str, ArrayLike]:
        return dict(self._response.traits.start)

    def distribution(
        self, predictor: Array, params: CustomParams, trials: None
    ) -> dist.Distribution:
        return self._response.distribution(jnp.asarray(predictor), params.sites)

    def log_density(self, eta: Array, y: Array, params: CustomParams, trials: None) -> Array:
        # With units, the density depends only on y - η, so the centring need not be undone.
        unit = params.unit if self.has_units else 1.0
        return self._response.log_density(unit * eta, unit * y, params.sites)

    def expect_rows(
        self, mean: Array, variance: Array, y: Array, params: CustomParams, trials: None, bound: str
    ) -> tuple[Array, RowSites]:
        def log_density(eta: Array) -> Array:
            return self.log_density(eta, y, params, None)

        def value(mean: Array, variance: Array) -> Array:
            if self.has_units:
                expected = split_legendre(log_density, mean, variance, y)
            else:
                expected = gauss_hermite(log_density, mean, variance)
            if self._response.traits.is_concave:
                return expected
            return without_convexity(expected, log_density, mean, variance)

        return with_sites(value, mean, variance)

    def start(self, rows: ChunkedRows) -> tuple[Floats | float, Floats]:
        if self.has_units:
            return 1 / response_variance(rows), rows.y
        # Take each row's posterior under a broad prior, centred on the best constant predictor.
        used = rows.weights > 0
        y, offset = rows.y[used], rows.offset[used]
        centre = self._pooled_predictor(y, offset) + offset
        moments = [
            self._row_moments(centre[i : i + _START_ROWS_AT_ONCE], y[i : i + _START_ROWS_AT_ONCE])
            for i in range(0, len(y), _START_ROWS_AT_ONCE)
        ]
        precision, target = np.zeros((2, *used.shape))
        precision[used], target[used] = np.concatenate(moments, axis=1)
        return precision, target

    def _pooled_predictor(self, y: Floats, offset: Floats) -> float:
        """Return the constant predictor that best fits a sample of the rows, by grid search."""
        subsample = slice(None, None, max(1, len(y) // 200))
        levels = np.linspace(-30, 30, 121) - np.median(offset)
        log_likelihoods = self._at_start(
            "log_density", levels[:, None] + offset[subsample], y[subsample]
        ).sum(axis=1)
        if not np.isfinite(log_likelihoods).any():
            raise ValueError(
                f"{self} gives this response no finite log density at any predictor. Check for "
                "values on the edge of the distribution's support, such as exact zeros."
            )
        return levels[np.where(np.isfinite(log_likelihoods), log_likelihoods, -np.inf).argmax()]

    def _row_moments(self, centre: Floats, y: Floats) -> Floats:
        """Return the posterior precision and mean of each row's predictor, stacked."""

        def log_density(eta: Floats) -> Floats:
            return np.fmax(self._at_start("log_density", eta, y[:, None]), -1e300)

        eta, log_weights = focused_grid(centre, np.full(len(y), _START_SD), log_density)
        posterior = special.softmax(log_weights + log_density(eta), axis=1)
        mean = (posterior * eta).sum(axis=1)
        variance = (posterior * (eta - mean[:, None]) ** 2).sum(axis=1)
        return np.stack([1 / np.maximum(variance, 1e-12), mean])

    def _at_start(self, quantity: Quantity, eta: Floats, y: Floats) -> Floats:
        """Evaluate the user's distribution with its sites at their starting values."""
        start = {name: value[None] for name, value in self._response.traits.start.items()}
        return self._response.evaluate(quantity, start, 0, eta, y)

    def expected_response(self, eta: Floats, context: RowContext) -> Floats:
        return self._mean(context, eta, np.arange(len(eta))[:, None])

    def quantile_residuals(
        self, eta: Floats, context: RowContext, y: Floats, rng: np.random.Generator
    ) -> Floats:
        sites = context.params.sites
        if self._response.traits.has_cdf:
            return normal_scores(self._response.evaluate("cdf", sites, 0, eta, y), 0.0, rng)
        below, tied = self._response.ranks({name: x[0] for name, x in sites.items()}, eta, y, rng)
        return normal_scores(below, tied, rng)

    def mean_quantile(
        self, predictor: NormalMixture, context: RowContext, probability: float
    ) -> Floats:
        return predictor.quantile_of(lambda eta: self.expected_response(eta, context), probability)

    def predictive_mean(self, predictor: NormalMixture, context: RowContext) -> Floats:
        def mean(eta: Floats, component: Indices) -> Floats:
            return self._mean(context, eta, component)

        if self.has_units:
            return predictor.average(mean(predictor.mean, _component_index(predictor)))
        return average(predictor, mean, lambda eta, _: 0 * eta, _component_index(predictor))

    def _mean(self, context: RowContext, eta: Floats, component: Indices) -> Floats:
        """Return the response's mean, or its centre under noise such as Cauchy's that has none."""
        if self._response.traits.has_mean:
            mean = self._response.evaluate("mean", context.params.sites, component, eta)
            return np.where(np.isfinite(mean), mean, eta) if self.has_units else mean
        if self.has_units:
            return eta
        raise ValueError(
            f"NumPyro knows no mean for the distribution of {self}. For a point prediction, "
            "take the median from predict_interval."
        )

    def predictive_quantile(
        self, predictor: NormalMixture, context: RowContext, probability: float
    ) -> Floats:
        mean, variance, log_weights = np.broadcast_arrays(
            predictor.mean, predictor.variance, predictor.log_weights
        )
        result = np.empty(mean.shape[1])
        for row, draws in enumerate(self._response.draws(context.params.sites, mean, variance)):
            mixing = np.exp(log_weights[:, row, None])
            weights = np.broadcast_to(mixing, draws.shape) if np.ptp(mixing) else None
            result[row] = np.quantile(draws, probability, weights=weights, method="inverted_cdf")
        return result

    def log_predictive(self, predictor: NormalMixture, context: RowContext, y: Floats) -> Floats:
        def log_density(eta: Floats, y: Floats, component: Indices) -> Floats:
            values = self._response.evaluate("log_density", context.params.sites, component, eta, y)
            return np.fmax(values, -np.inf)

        return log_average(predictor, log_density, y, _component_index(predictor))


def untried_likelihood(
    function: Callable[[Array], dist.Distribution], check: PostponedCheck | None = None
) -> Likelihood:
    """Return `Likelihood(function)` without starting JAX. Its first use runs `check` first."""
    likelihood = object.__new__(Likelihood)
    vars(likelihood).update(function=function, _postponed=check)
    likelihood._wrap()
    return likelihood


def _component_index(predictor: NormalMixture) -> Indices:
    """Return the index of each mixture component, as a column that broadcasts over rows."""
    return np.arange(len(predictor.mean))[:, None]
