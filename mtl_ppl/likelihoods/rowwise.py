"""The base class of non-conjugate likelihoods whose rows are independent given the predictor."""

from abc import abstractmethod
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jaxtyping import PyTree

from mtl_ppl.data.columns import Floats
from mtl_ppl.data.layout import ChunkedRows
from mtl_ppl.kernels.potential import Gram, Moments
from mtl_ppl.kernels.quadrature import gauss_hermite, with_sites
from mtl_ppl.kernels.rows import (
    RowSites,
    least_squares_gram,
    predictor,
    predictor_variance,
    sum_by_task,
)
from mtl_ppl.likelihoods.base import BaseLikelihood, Expectation
from mtl_ppl.support.types import AnyArray


class RowWise(BaseLikelihood):
    """A likelihood that is defined by the log density of one row.

    A subclass gives `log_density` and `start`, and this class derives what EM, SVI and NUTS need.
    Expectations are taken by quadrature, unless the subclass overrides `expect_rows`.
    """

    @property
    def is_smooth_and_concave(self) -> bool:
        """Whether the log density is so in the predictor, as `likelihoods.adaptive` needs."""
        return True

    @abstractmethod
    def log_density(self, eta: Array, y: Array, params: PyTree, trials: Any) -> Array:
        """Return log p(y | η) for each row."""

    @abstractmethod
    def start(self, rows: ChunkedRows) -> tuple[Floats | float, Floats]:
        """Return a precision and a mean for each row's predictor, guessed from its response."""

    def expect_rows(
        self, mean: Array, variance: Array, y: Array, params: PyTree, trials: Any, bound: str
    ) -> tuple[Array, RowSites]:
        """Return each row's expected log-likelihood, or a bound on it, and its Gaussian site."""
        log_density = partial(self.log_density, y=y, params=params, trials=trials)
        return with_sites(partial(gauss_hermite, log_density), mean, variance)

    def summarise(self, rows: ChunkedRows, num_tasks: int, num_features: int) -> Gram:
        return starting_gram(rows, *self.start(rows), num_tasks, num_features)

    def expect(
        self, rows: ChunkedRows, params: PyTree, moments: Moments, bound: str, earlier: Array
    ) -> Expectation:
        mean = predictor(rows, moments.mean, moments.common)
        variance = predictor_variance(rows, moments)
        mean, variance, y, trials = fill_unused(rows, mean, variance, rows.y, rows.trials)
        values, sites = self.expect_rows(mean, variance, y, params, trials, bound)
        return Expectation(sum_by_task(rows, values, len(moments.mean)), sites, earlier)

    def log_likelihood(
        self, rows: ChunkedRows, params: PyTree, coef: Array, common: Array
    ) -> Expectation:
        eta, y, trials = fill_unused(rows, predictor(rows, coef, common), rows.y, rows.trials)
        values = sum_by_task(rows, self.log_density(eta, y, params, trials), len(coef))
        return Expectation(values, None, jnp.zeros((len(coef), 0)))


class CodedCategorical(dist.CategoricalLogits):
    """A categorical distribution that accepts class codes stored as floats, and has a mean."""

    def log_prob(self, value: Array) -> Array:
        return super().log_prob(jnp.asarray(value).astype(int))

    @property
    def mean(self) -> Array:
        return self.probs @ jnp.arange(self.probs.shape[-1])


def starting_gram(
    rows: ChunkedRows, precision: Floats | float, target: Floats, num_tasks: int, num_features: int
) -> Gram:
    """Return the Gram matrices of Gaussian sites with these precisions and means.

    The constant term is left out.
    """
    weighted = rows._replace(weights=rows.weights * precision)
    gram = least_squares_gram(weighted, target - rows.offset, num_tasks, num_features)
    gram.total[-1, -1] = 0.0
    return gram._replace(count=rows.weights.sum())


def response_variance(rows: ChunkedRows) -> float:
    """Return the variance of the response less its offset, or 1 if that is constant."""
    residual = rows.y - rows.offset
    residual = residual - np.average(residual, weights=rows.weights)
    return float(np.average(residual**2, weights=rows.weights)) or 1.0


def fill_unused(rows: ChunkedRows, *arrays: AnyArray | None) -> list[Any]:
    """Copy a real row's values into the unused slots, where a weight of 0 would not cancel NaN."""
    used = rows.weights > 0
    # XLA vectorises a maximum, and not the search for its place.
    chunk = jnp.argmax(rows.weights.max(axis=1))
    slot = jnp.argmax(jnp.asarray(rows.weights)[chunk])
    return [x if x is None else jnp.where(used, x, jnp.asarray(x)[chunk, slot]) for x in arrays]
