"""Normal noise whose level differs between tasks, which implements `Gaussian(per_task=True)`.

A task's noise precision is λ ~ Gamma(ν/2, rate ν s²/2), with s = noise_sd and ν = noise_df. This
prior is conjugate. The sufficient statistics are the task's number of rows n and its sum of squared
residuals S, which update ν to ν + n and ν s² to ν s² + S. The log marginal likelihood is convex in
S, so replacing S by its expectation gives a lower bound.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from jaxtyping import Float
from numpy.typing import ArrayLike
from scipy import special

from mtl_ppl.data.columns import Floats
from mtl_ppl.data.layout import ChunkedRows
from mtl_ppl.kernels.mixtures import NormalMixture
from mtl_ppl.kernels.potential import Gram, Moments
from mtl_ppl.kernels.predictive import log_average
from mtl_ppl.kernels.quadrature import NODES, WEIGHTS
from mtl_ppl.kernels.rows import RowSites, predictor, predictor_variance, sum_by_task
from mtl_ppl.kernels.special import backend, log_rising_ratio
from mtl_ppl.likelihoods.base import Expectation, RowContext, precision_of
from mtl_ppl.likelihoods.normal_noise import NormalNoise
from mtl_ppl.likelihoods.rowwise import response_variance, starting_gram
from mtl_ppl.support.types import AnyArray, ArrayT

# From this many posterior draws on, one noise level per draw is accurate enough for a quantile.
# With fewer components, each is expanded over quadrature nodes of the noise level.
_MANY_COMPONENTS = 400


class Pool(NamedTuple):
    """A distribution of noise levels: their squares are scaled inverse chi-squared."""

    sd: Float[Any, "..."]  # the typical level, in the data's units
    df: Float[Any, "..."]
    unit: AnyArray | float  # the scale of the noise; see `Units.noise`

    def after(self, local_stats: AnyArray) -> "Pool":
        """Return the posterior of each task's noise level, given its sufficient statistics."""
        df = self.df + local_stats[..., 0]
        squares = self.df * self.sd**2 + self.unit**2 * local_stats[..., 1]
        return Pool((squares / df) ** 0.5, df, self.unit)


@dataclass(frozen=True, repr=False)
class TaskNoise(NormalNoise):
    """A real response, y ~ Normal(η, task_noise_sd), with the noise levels integrated out."""

    def __repr__(self) -> str:
        return "Gaussian(per_task=True)"

    @property
    def local_stats_size(self) -> int:
        return 2

    def sample_shared(self, unit: Array) -> Pool:
        sd = numpyro.sample("noise_sd", dist.HalfNormal(unit))
        return Pool(sd, numpyro.sample("noise_df", dist.Gamma(2.0, 0.1)), unit)

    def sample_local(self, plate: numpyro.plate, params: Pool, task: Array) -> Pool:
        precision = dist.Gamma(params.df / 2, params.df / 2 * params.sd**2)
        distribution = dist.TransformedDistribution(precision, dist.transforms.PowerTransform(-0.5))
        with plate:
            return params._replace(sd=numpyro.sample("task_noise_sd", distribution)[task])

    def local(self, params: Pool, local_stats: Array, key: Array | None) -> dict[str, Array]:
        posterior = params.after(local_stats)
        sd, df = posterior.sd, posterior.df
        if key is not None:
            return {"task_noise_sd": sd * jnp.sqrt(df / 2 / jax.random.gamma(key, df / 2))}
        # The mean is infinite at one degree of freedom, which only a task with no rows can have.
        xp, _ = backend(df)
        return {"task_noise_sd": sd * xp.exp(log_rising_ratio(xp.maximum(df / 2, 0.51), -0.5))}

    def distribution(
        self, predictor: Array, params: Pool, trials: AnyArray | None
    ) -> dist.Distribution:
        return dist.Normal(predictor, params.sd / precision_of(trials) ** 0.5)

    def summarise(self, rows: ChunkedRows, num_tasks: int, num_features: int) -> Gram:
        precision = 4 * precision_of(rows.trials) / response_variance(rows)
        return starting_gram(rows, precision, rows.y, num_tasks, num_features)

    def initial_values(self, rows: ChunkedRows, spread: float) -> dict[str, ArrayLike]:
        return {"noise_sd": 0.5 * spread, "noise_df": 10.0}

    def expect(
        self, rows: ChunkedRows, params: Pool, moments: Moments, bound: str, earlier: Array
    ) -> Expectation:
        residual = rows.y - predictor(rows, moments.mean, moments.common)
        local_stats = _local_stats(
            rows, residual**2 + predictor_variance(rows, moments), len(moments.mean)
        )
        before = params.after(earlier)
        task_precision = (params.unit / before.after(local_stats).sd) ** 2
        precision = task_precision[rows.task, None] * precision_of(rows.trials)
        precision = jnp.broadcast_to(precision, residual.shape)
        values = _log_evidence(before, local_stats[:, 0], params.unit**2 * local_stats[:, 1])
        return Expectation(values, RowSites(precision, precision * rows.y), local_stats)

    def log_likelihood(
        self, rows: ChunkedRows, params: Pool, coef: Array, common: Array
    ) -> Expectation:
        local_stats = _local_stats(rows, (rows.y - predictor(rows, coef, common)) ** 2, len(coef))
        values = _log_evidence(params, local_stats[:, 0], params.unit**2 * local_stats[:, 1])
        return Expectation(values, None, local_stats)

    def quantile_residuals(
        self, eta: Floats, context: RowContext, y: Floats, rng: np.random.Generator
    ) -> Floats:
        levels = _noise_by_row(context)
        sd = levels.sd[0] * np.sqrt(levels.df[0] / rng.chisquare(levels.df[0]))
        return (y - eta) / sd

    def predictive_quantile(
        self, predictor: NormalMixture, context: RowContext, probability: float
    ) -> Floats:
        # Student's t is a mixture of normals, so each component becomes several.
        levels = _noise_by_row(context)
        mean, variance, log_weights, sd, df = np.broadcast_arrays(
            predictor.mean, predictor.variance, predictor.log_weights, levels.sd, levels.df
        )
        if len(mean) < _MANY_COMPONENTS:
            quantiles, weights = special.ndtr(NODES[2:-2, None, None]), WEIGHTS[2:-2, None, None]
        else:
            evenly = np.random.default_rng(0).permutation(len(mean)) + 0.5
            quantiles, weights = evenly[None, :, None] / len(mean), np.ones((1, 1, 1))
        noise = sd**2 * (df / 2) / np.maximum(special.gammaincinv(df / 2, quantiles), 1e-100)
        mean, variance, log_weights = np.broadcast_arrays(
            mean, variance + noise, log_weights + np.log(weights)
        )
        expanded = NormalMixture(
            mean=np.concatenate(mean),
            variance=np.concatenate(variance),
            log_weights=np.concatenate(log_weights),
        )
        return expanded.quantile(probability)

    def log_predictive(self, predictor: NormalMixture, context: RowContext, y: Floats) -> Floats:
        def log_density(eta: Floats, y: Floats, sd: Floats, df: Floats) -> Floats:
            return _log_evidence(Pool(sd, df, 1.0), 1.0, (y - eta) ** 2)

        levels = _noise_by_row(context)
        return log_average(predictor, log_density, y, levels.sd, levels.df)


def _local_stats(rows: ChunkedRows, squares: Array, num_tasks: int) -> Array:
    """Return each task's weighted number of rows, and sum of `squares` times their precision."""
    per_row = jnp.ones_like(squares), squares * precision_of(rows.trials)
    sums = [sum_by_task(rows, values, num_tasks) for values in per_row]
    return jnp.stack(sums, axis=1)


def _log_evidence(pool: Pool, count: ArrayT | float, squares: ArrayT) -> ArrayT:
    """Return the log density of `count` residuals with this sum of squares, in the data's units."""
    xp, _ = backend(pool.sd, squares)
    normal = -count * (np.log(2 * np.pi) / 2 + xp.log(pool.sd))
    misfit = (pool.df + count) / 2 * xp.log1p(squares / (pool.df * pool.sd**2))
    return normal + log_rising_ratio(pool.df / 2, count / 2) - misfit


def _noise_by_row(context: RowContext) -> Pool:
    """Return the posterior of the noise level of each row, as components by rows."""
    params = context.params
    prior = Pool(sd=params.sd[:, None], df=params.df[:, None], unit=params.unit[:, None])
    of_task = prior.after(context.local_stats)
    return of_task._replace(sd=of_task.sd / precision_of(context.trials) ** 0.5)
