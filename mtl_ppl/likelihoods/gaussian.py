"""Regression with normal noise."""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpy.typing import ArrayLike

from mtl_ppl.data.columns import Floats
from mtl_ppl.data.layout import ChunkedRows
from mtl_ppl.data.table import Terms
from mtl_ppl.kernels.mixtures import NormalMixture
from mtl_ppl.kernels.potential import Gram, Moments, Potential
from mtl_ppl.kernels.rows import (
    RowSites,
    least_squares_gram,
    predictor,
    predictor_variance,
    sum_by_task,
)
from mtl_ppl.kernels.scales import scale_mode
from mtl_ppl.likelihoods.base import BaseLikelihood, Classes, Expectation, RowContext, precision_of
from mtl_ppl.likelihoods.normal_noise import NormalNoise
from mtl_ppl.likelihoods.task_noise import TaskNoise
from mtl_ppl.support.types import AnyArray

# A Gram matrix holds squares, so noise this far below the response's size is lost to rounding.
_MIN_RELATIVE_NOISE = 3e-7


class NoiseParams(NamedTuple):
    """The parameters of `Gaussian()`."""

    sd: AnyArray  # in the data's units
    unit: AnyArray  # the scale of the noise; see `Units.noise`


@dataclass(frozen=True, repr=False)
class Gaussian(NormalNoise):
    """A real response, y ~ Normal(η, noise_sd).

    Each task is reduced once to a Gram matrix, and its coefficients are integrated out exactly.
    The site `noise_sd` has a half-normal prior whose scale is the response's standard deviation.
    With precision weights w, a row's noise is `noise_sd` / √w, and that scale is multiplied by the
    root of a typical weight.

    Args:
        per_task: Whether each task has a noise level of its own, `task_noise_sd`. The levels are
            partially pooled: their squares are scaled inverse chi-squared around the typical
            `noise_sd`, with `noise_df` degrees of freedom. `noise_df` is learned, and is large if
            the tasks' levels are similar. The fit then reads the rows at every step, and its
            `log_evidence` is a lower bound.
    """

    per_task: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.per_task, bool | np.bool_):
            raise TypeError(
                f"per_task must be True or False, not {self.per_task!r}. To fix the noise level, "
                "give the model priors={'noise_sd': value}."
            )

    def __repr__(self) -> str:
        return "Gaussian(per_task=True)" if self.per_task else "Gaussian()"

    @property
    def exact(self) -> bool:
        return not self.per_task

    @property
    def suits_wide_data(self) -> bool:
        return self.exact

    def bound_to(self, classes: Classes, terms: Terms) -> BaseLikelihood:
        return TaskNoise() if self.per_task else self

    def sample_shared(self, unit: Array) -> NoiseParams:
        return NoiseParams(numpyro.sample("noise_sd", dist.HalfNormal(unit)), unit)

    def distribution(
        self, predictor: Array, params: NoiseParams, trials: AnyArray | None
    ) -> dist.Distribution:
        return dist.Normal(predictor, params.sd / precision_of(trials) ** 0.5)

    def summarise(self, rows: ChunkedRows, num_tasks: int, num_features: int) -> Gram:
        weighted = (
            rows if rows.trials is None else rows._replace(weights=rows.weights * rows.trials)
        )
        gram = least_squares_gram(weighted, rows.y - rows.offset, num_tasks, num_features)
        return gram._replace(count=rows.weights.sum())

    def potential(self, gram: Gram, params: NoiseParams) -> Potential:
        constant = -gram.count * (jnp.log(2 * jnp.pi) / 2 + jnp.log(params.sd))
        return Potential(gram, (params.unit / params.sd) ** 2, constant)

    def expect(
        self, rows: ChunkedRows, params: NoiseParams, moments: Moments, bound: str, earlier: Array
    ) -> Expectation:
        residual = rows.y - predictor(rows, moments.mean, moments.common)
        precision = (params.unit / params.sd) ** 2 * precision_of(rows.trials)
        misfit = precision * (residual**2 + predictor_variance(rows, moments))
        values = -(misfit + jnp.log(2 * jnp.pi * params.sd**2)) / 2
        sites = RowSites(jnp.broadcast_to(precision, residual.shape), precision * rows.y)
        return Expectation(sum_by_task(rows, values, len(moments.mean)), sites, earlier)

    def initial_values(self, rows: ChunkedRows, spread: float) -> dict[str, ArrayLike]:
        return {"noise_sd": 0.5 * spread}

    @property
    def closed_forms(self) -> tuple[str, ...]:
        return ("noise_sd",)

    def m_step(
        self, gram: Gram, params: NoiseParams, expected: Array, spent: Array, hyperprior: bool
    ) -> dict[str, ArrayLike]:
        potential = self.potential(gram, params)
        sum_of_squares = 2 * (potential.constant - expected) / potential.scale
        sum_of_squares = jnp.maximum(sum_of_squares, _MIN_RELATIVE_NOISE**2 * gram.total[-1, -1])
        # A degree of freedom that the coefficients have taken only repeats the present variance.
        # Leaving those out reaches the same fixed point in fewer steps (MacKay 1992). With no more
        # than half left out, the step is at most twice as long as EM's own.
        spent = jnp.minimum(spent, jnp.minimum(gram.count, potential.scale * sum_of_squares) / 2)
        sd = scale_mode(sum_of_squares - spent / potential.scale, gram.count - spent, hyperprior)
        return {"noise_sd": params.unit * sd}

    def warning(self, gram: Gram, params: NoiseParams) -> str | None:
        size = params.unit * np.sqrt(gram.total[-1, -1] / gram.count)
        if params.sd > 3 * _MIN_RELATIVE_NOISE * size:
            return None
        return (
            "The terms explain the response almost exactly, so noise_sd, the intervals and "
            "log_evidence are limited by rounding. Check that no feature is derived from the "
            "response, and that a response far from zero has an intercept and standardize=True."
        )

    def quantile_residuals(
        self, eta: Floats, context: RowContext, y: Floats, rng: np.random.Generator
    ) -> Floats:
        return (y - eta) * precision_of(context.trials) ** 0.5 / context.params.sd

    def predictive_quantile(
        self, predictor: NormalMixture, context: RowContext, probability: float
    ) -> Floats:
        return _with_noise(predictor, context).quantile(probability)

    def log_predictive(self, predictor: NormalMixture, context: RowContext, y: Floats) -> Floats:
        return _with_noise(predictor, context).log_density(y)


def _with_noise(predictor: NormalMixture, context: RowContext) -> NormalMixture:
    """Return the distribution of a new response, which is its predictor plus noise."""
    noise = context.params.sd[:, None] ** 2 / precision_of(context.trials)
    return predictor._replace(variance=predictor.variance + noise)
