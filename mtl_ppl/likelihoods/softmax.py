"""A choice among alternatives, and a response with unordered classes."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
from jax import Array
from scipy import special

from mtl_ppl.data.columns import Floats, holds_numbers, require_distinct
from mtl_ppl.data.layout import ChunkedRows
from mtl_ppl.data.table import Table, Terms
from mtl_ppl.kernels import tilts
from mtl_ppl.kernels.mixtures import NormalMixture
from mtl_ppl.kernels.potential import Moments
from mtl_ppl.kernels.rows import predictor, predictor_variance, sum_by_task
from mtl_ppl.kernels.softmax import expected_log_softmax, log_softmax
from mtl_ppl.likelihoods.base import BaseLikelihood, Classes, Expectation, RowContext
from mtl_ppl.likelihoods.bernoulli import Bernoulli
from mtl_ppl.likelihoods.rowwise import CodedCategorical
from mtl_ppl.support.messages import listing

_MOST_CLASSES = 200


class Softmax(Bernoulli):
    """One of an observation's alternatives, with probabilities proportional to exp(η).

    The coded response is the position of the chosen one. Rows that have no `rivals` are pairs,
    whose differences are Bernoulli rows. Predictions treat each alternative as a Bernoulli row too,
    whose predictor is its log odds against the rest of its set, as a mixture of points.
    """

    @property
    def gives_bound(self) -> bool:
        return False

    def ranks(self, y: Floats, trials: Floats | None) -> None:  # type: ignore[override]
        return None

    def distribution(self, predictor: Array, params: None, trials: None) -> dist.Distribution:
        return CodedCategorical(predictor)

    def start(self, rows: ChunkedRows) -> tuple[Floats, Floats]:
        if (rivals := rows.rivals) is None:
            return super().start(rows)
        # The curvature in each utility is at most ½, so a step from η = 0 does not overshoot.
        precision = np.maximum((rivals.loadings**2).sum(axis=2), 1.0) / 2
        total = np.logaddexp(0, special.logsumexp(rivals.offset, axis=2, keepdims=True))
        slope = -(np.exp(rivals.offset - total)[..., None] * rivals.loadings).sum(axis=2)
        return precision.reshape(rows.y.shape), (slope / precision).reshape(rows.y.shape)

    def expect(
        self, rows: ChunkedRows, params: None, moments: Moments, bound: str, earlier: Array
    ) -> Expectation:
        if rows.rivals is None:
            return super().expect(rows, params, moments, bound, earlier)
        mean, cov = predictor(rows, moments.mean, moments.common), predictor_variance(rows, moments)
        values, sites = expected_log_softmax(rows.rivals, rows.weights, mean, cov)
        return Expectation(sum_by_task(rows, values, len(moments.mean)), sites, earlier)

    def log_likelihood(
        self, rows: ChunkedRows, params: None, coef: Array, common: Array
    ) -> Expectation:
        if rows.rivals is None:
            return super().log_likelihood(rows, params, coef, common)
        values = log_softmax(rows.rivals, rows.weights, predictor(rows, coef, common))
        return Expectation(sum_by_task(rows, values, len(coef)), None, jnp.zeros((len(coef), 0)))

    def predictive_mean(self, predictor: NormalMixture, context: RowContext) -> Floats:
        return predictor.average(special.expit(predictor.mean))

    def log_predictive(self, predictor: NormalMixture, context: RowContext, y: Floats) -> Floats:
        """The predictor is that of each observation's chosen alternative."""
        return predictor.log_expectation(special.log_expit)


@dataclass(frozen=True)
class DiscreteChoice(Softmax):
    """A choice among the rows of a `choice_set`: P(row j is chosen) = exp(ηⱼ) / Σ exp(η).

    This is the conditional logit, and under `Noisy()` the mixed logit of conjoint analysis. The
    response is true for the one chosen row of each set. Only differences within a set matter, so
    there is no intercept. `predict` gives each row's probability within its set.
    """

    @property
    def suits_wide_data(self) -> bool:
        return False

    def check_choice_sets(self, table: Table) -> None:
        if table.alternatives is None:
            raise ValueError(
                "DiscreteChoice() needs a row for each alternative, and choice_set= to say which "
                "rows belong to one choice. For one row that names its class, use Categorical()."
            )

    def classes(self, y: pd.Series) -> Classes:
        return ()

    def encode(self, y: pd.Series, classes: Classes, trials: Floats | None) -> Floats:
        return y.to_numpy(dtype=float)


@dataclass(frozen=True, repr=False)
class Categorical(Softmax):
    """One of several unordered classes: P(class c) = exp(ηᶜ) / Σ exp(η).

    Each class has its own coefficient of every term, named like `bus: income`. No class is a
    reference, so results do not depend on their order. Only differences between classes matter, so
    coefficients are shown less their average over the classes. `predict_proba` has a column per
    class. Two classes are `Bernoulli()`.

    Args:
        levels: The classes, in the order of the results. By default they are the response's values,
            sorted or in category order.
    """

    levels: Sequence[Hashable] | None = None

    def __post_init__(self) -> None:
        if self.levels is None:
            return
        if not pd.api.types.is_list_like(self.levels, allow_sets=False) or len(self.levels) < 2:
            raise ValueError(
                f"levels must list two or more classes, such as ['bus', 'car', 'train'], not "
                f"{self.levels!r}."
            )
        require_distinct(self.levels, "The levels")
        object.__setattr__(self, "levels", tuple(pd.Index(self.levels).tolist()))

    def __repr__(self) -> str:
        return f"Categorical({'' if self.levels is None else f'levels=[{listing(self.levels)}]'})"

    def check_rows(self, table: Table) -> None:
        super().check_rows(table)
        if table.offset.any():
            raise ValueError(
                "Categorical() takes no offset, since one that is added to every class cancels. "
                "For an offset per class, write a row for each, and use DiscreteChoice()."
            )

    def classes(self, y: pd.Series) -> Classes:
        if self.levels is not None:
            return tuple(self.levels)
        values = pd.Series(pd.factorize(y, sort=True)[1].tolist())
        is_measured = len(values) > 2 and holds_numbers(values) and (values % 1).any()
        if is_measured or len(values) > _MOST_CLASSES:
            raise ValueError(
                f"Categorical() needs at most {_MOST_CLASSES} classes that are labels or whole "
                f"numbers, but {y.name or 'y'!r} has {len(values):,} values: {listing(values)}. "
                "For a measurement, use Gaussian()."
            )
        return tuple(values.tolist())

    def bound_to(self, classes: Classes, terms: Terms) -> BaseLikelihood:
        if not (levels := classes or self.levels):
            raise ValueError(
                "With no response, Categorical() cannot know the classes. List them, as in "
                "Categorical(levels=['bus', 'car', 'train'])."
            )
        return Categorical(levels) if len(levels) > 2 else Bernoulli()

    def tilt(self, mean: Floats, variance: Floats, y: Floats, trials: Floats | None) -> tilts.Tilt:
        assert self.levels is not None
        tilt = tilts.softmax(*(x.reshape(-1, len(self.levels)) for x in (y, mean, variance)))
        return tilts.Tilt(*map(np.ravel, tilt))

    def log_likelihood_of_rows(self, eta: Array, y: Array, trials: None) -> Array:
        assert self.levels is not None
        return y * jax.nn.log_softmax(eta.reshape(-1, len(self.levels))).ravel()
