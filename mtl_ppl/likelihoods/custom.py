"""A likelihood from a user's own NumPyro function."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
from jax import Array
from scipy import special

from mtl_ppl.data.columns import Floats, as_floats
from mtl_ppl.data.layout import ChunkedRows
from mtl_ppl.data.table import Terms
from mtl_ppl.kernels.mixtures import NormalMixture
from mtl_ppl.kernels.predictive import average, focused_grid, log_average
from mtl_ppl.kernels.quadrature import gauss_hermite, split_legendre, with_sites, without_convexity
from mtl_ppl.kernels.rows import RowSites
from mtl_ppl.likelihoods.base import Classes, RowContext
from mtl_ppl.likelihoods.response_function import EXAMPLE, ResponseFunction
from mtl_ppl.likelihoods.rowwise import RowWise, response_variance
from mtl_ppl.support.fingerprint import Watched
from mtl_ppl.support.messages import counted, listing

_START_SD = 2.0
_START_ROWS = 1 << 13


class CustomParams(NamedTuple):
    sites: dict[str, Any]
    unit: Any  # of the response


@dataclass(frozen=True, repr=False)
class Likelihood(RowWise):
    """A response whose distribution is any NumPyro function of the linear predictor.

    The function takes a vector of predictors, in the data's units, and returns a distribution
    with one number for each. Sites that it samples are shared by all tasks, appear in
    `fit.shared`, and can be replaced through `priors=`.

    `predict` gives the distribution's mean. An interval for an observation is simulated, with a
    fixed seed, and is good to about 1% of its width. If the response is the predictor plus noise,
    the default priors adapt to its units as they do under `Gaussian()`.

    Example:
        >>> import numpyro, numpyro.distributions as dist
        >>> def robust(eta):
        ...     return dist.StudentT(4, eta, numpyro.sample("noise", dist.HalfNormal(10)))
        >>> Likelihood(robust)
        Likelihood(robust)
    """

    function: Callable[[Array], dist.Distribution] = field(compare=False)
    _response: ResponseFunction = field(init=False)

    def __post_init__(self) -> None:
        if isinstance(self.function, dist.Distribution) or not callable(self.function):
            raise TypeError(
                "Likelihood takes a function from the linear predictor to a NumPyro "
                f"distribution, such as {EXAMPLE}, not a {type(self.function).__name__}."
            )
        response = ResponseFunction(Watched(self.function))
        object.__setattr__(self, "_response", response)
        response.check()

    def __repr__(self) -> str:
        return f"Likelihood({self._response.function.name})"

    @property
    def has_units(self) -> bool:
        return self._response.traits.location

    def bound_to(self, classes: Classes, terms: Terms) -> "Likelihood":
        # What the function reads may have changed since it was last seen.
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

    def sample_shared(self, unit: Array) -> CustomParams:
        return CustomParams(self._response.sample_sites(), unit)

    def initial_values(self, rows: ChunkedRows, spread: float) -> dict[str, Any]:
        return dict(self._response.traits.start)

    def distribution(
        self, predictor: Array, params: CustomParams, trials: None
    ) -> dist.Distribution:
        return self._response.distribution(jnp.asarray(predictor), params.sites)

    def log_density(self, eta: Array, y: Array, params: CustomParams, trials: None) -> Array:
        # A response with units depends only on y - η, so its level need not be put back.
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
            if self._response.traits.concave:
                return expected
            return without_convexity(expected, log_density, mean, variance)

        return with_sites(value, mean, variance)

    def start(self, rows: ChunkedRows) -> tuple[Any, Floats]:
        if self.has_units:
            return 1 / response_variance(rows), rows.y
        # Each row's posterior, under a wide prior around the best predictor for all rows.
        used = rows.weights > 0
        y, offset = rows.y[used], rows.offset[used]
        centre = self._pooled_predictor(y, offset) + offset
        moments = [
            self._row_moments(centre[i : i + _START_ROWS], y[i : i + _START_ROWS])
            for i in range(0, len(y), _START_ROWS)
        ]
        precision, target = np.zeros((2, *used.shape))
        precision[used], target[used] = np.concatenate(moments, axis=1)
        return precision, target

    def _pooled_predictor(self, y: Floats, offset: Floats) -> float:
        some = slice(None, None, max(1, len(y) // 200))
        levels = np.linspace(-30, 30, 121) - np.median(offset)
        fits = self._at_start("log_density", levels[:, None] + offset[some], y[some]).sum(axis=1)
        if not np.isfinite(fits).any():
            raise ValueError(
                f"{self} gives this response no finite log density at any predictor. Check for "
                "values on the edge of the distribution's support, such as exact zeros."
            )
        return levels[np.where(np.isfinite(fits), fits, -np.inf).argmax()]

    def _row_moments(self, centre: Floats, y: Floats) -> Floats:
        def log_density(eta: Floats) -> Floats:
            return np.fmax(self._at_start("log_density", eta, y[:, None]), -1e300)

        eta, log_weights = focused_grid(centre, np.full(len(y), _START_SD), log_density)
        shares = special.softmax(log_weights + log_density(eta), axis=1)
        mean = (shares * eta).sum(axis=1)
        variance = (shares * (eta - mean[:, None]) ** 2).sum(axis=1)
        return np.stack([1 / np.maximum(variance, 1e-12), mean])

    def _at_start(self, what: str, eta: Floats, y: Floats) -> Floats:
        start = {name: value[None] for name, value in self._response.traits.start.items()}
        return self._response.evaluate(what, start, 0, eta, y)

    def mean_quantile(
        self, predictor: NormalMixture, given: RowContext, probability: float
    ) -> Floats:
        component = _components(predictor)
        return predictor.quantile_of(lambda eta: self._mean(given, eta, component), probability)

    def predictive_mean(self, predictor: NormalMixture, given: RowContext) -> Floats:
        def mean(eta: Floats, component: Any) -> Floats:
            return self._mean(given, eta, component)

        if self.has_units:
            return predictor.average(mean(predictor.mean, _components(predictor)))
        return average(predictor, mean, lambda eta, _: 0 * eta, _components(predictor))

    def _mean(self, given: RowContext, eta: Floats, component: Any) -> Floats:
        """Return the mean, or the centre of noise such as Cauchy's that has none."""
        if self._response.traits.has_mean:
            mean = self._response.evaluate("mean", given.params.sites, component, eta)
            return np.where(np.isfinite(mean), mean, eta) if self.has_units else mean
        if self.has_units:
            return eta
        raise ValueError(
            f"NumPyro knows no mean for the distribution of {self}. For a point prediction, "
            "take the median from predict_interval."
        )

    def predictive_quantile(
        self, predictor: NormalMixture, given: RowContext, probability: float
    ) -> Floats:
        mean, variance, log_weights = np.broadcast_arrays(*predictor)
        result = np.empty(mean.shape[1])
        for row, draws in enumerate(self._response.draws(given.params.sites, mean, variance)):
            shares = np.exp(log_weights[:, row, None])
            weights = np.broadcast_to(shares, draws.shape) if np.ptp(shares) else None
            result[row] = np.quantile(draws, probability, weights=weights, method="inverted_cdf")
        return result

    def log_predictive(self, predictor: NormalMixture, given: RowContext, y: Floats) -> Floats:
        def log_density(eta: Floats, y: Floats, component: Any) -> Floats:
            values = self._response.evaluate("log_density", given.params.sites, component, eta, y)
            return np.fmax(values, -np.inf)

        return log_average(predictor, log_density, y, _components(predictor))


def _components(predictor: NormalMixture) -> Any:
    return np.arange(len(predictor.mean))[:, None]
