"""Ordered classes, such as ratings or grades."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from jax import Array
from numpy.typing import ArrayLike
from scipy import special

from mtl_ppl.data.columns import Floats, holds_numbers, require_distinct
from mtl_ppl.data.layout import ChunkedRows
from mtl_ppl.data.table import Terms
from mtl_ppl.kernels.mixtures import NormalMixture
from mtl_ppl.kernels.special import backend
from mtl_ppl.likelihoods.base import Classes, Ranks, RowContext, code_classes, normal_scores
from mtl_ppl.likelihoods.cutpoints import Cutpoints
from mtl_ppl.likelihoods.rowwise import CodedCategorical, RowWise
from mtl_ppl.support.messages import listing
from mtl_ppl.support.types import ArrayT

_MAX_CLASSES = 101
# The outer edges of the first and last class. Infinite ones would give NaN gradients.
_OUTER_EDGE = 1e6


@dataclass(frozen=True, repr=False)
class Ordinal(RowWise):
    """Ordered classes with proportional odds, P(y ≤ class c) = 1 / (1 + exp(η - cutpointsᶜ)).

    The site `cutpoints` is shared by all tasks. If the model has an intercept, the cutpoints
    are constrained to average zero, so that both are identified. `predict_proba` gives each
    class's probability. `predict` and the intervals use the classes' own values if those are
    numbers, and otherwise their positions, 0, 1, 2, ...

    Args:
        levels: The classes, from lowest to highest. By default they are the categories of an
            ordered categorical response, or the sorted values of a numeric one.
    """

    levels: Sequence[Hashable] | None = None
    _centred: bool = field(default=True, kw_only=True)

    def __post_init__(self) -> None:
        if self.levels is None:
            return
        if not pd.api.types.is_list_like(self.levels, allow_sets=False) or len(self.levels) < 2:
            raise ValueError(
                "levels must list two or more classes from lowest to highest, such as "
                f"['low', 'high'] or range(1, 6), not {self.levels!r}."
            )
        require_distinct(self.levels, "The levels")
        object.__setattr__(self, "levels", tuple(pd.Index(self.levels).tolist()))

    def __repr__(self) -> str:
        return f"Ordinal({'' if self.levels is None else f'levels=[{listing(self.levels)}]'})"

    def classes(self, y: pd.Series) -> Classes:
        if self.levels is not None:
            return tuple(self.levels)
        name = y.name or "y"
        if isinstance(y.dtype, pd.CategoricalDtype) and y.dtype.ordered:
            classes = y.dtype.categories.tolist()
        elif holds_numbers(distinct := pd.Series(y.drop_duplicates().tolist())):
            classes = sorted(distinct.tolist())
        else:
            raise ValueError(
                f"Ordinal() cannot tell the order of {name!r}, which holds {listing(distinct)}. "
                "List them from lowest to highest, in Ordinal(levels=[...]) or an ordered "
                "categorical."
            )
        if not 2 <= len(classes) <= _MAX_CLASSES:
            raise ValueError(
                f"Ordinal() needs from 2 to {_MAX_CLASSES} classes, but {name!r} has "
                f"{len(classes):,}: {listing(classes)}. For a measurement, use Gaussian()."
            )
        return tuple(classes)

    def bound_to(self, classes: Classes, terms: Terms) -> "Ordinal":
        if not (levels := classes or self.levels):
            raise ValueError(
                "With no response, Ordinal() cannot know the classes. List them, as in "
                "Ordinal(levels=range(1, 6))."
            )
        return Ordinal(levels, _centred=terms.intercept is not None and bool(terms.constant))

    @property
    def _scores(self) -> Floats:
        """The number reported for each class: its own value, or else its position."""
        levels = pd.Series(self.levels)
        if holds_numbers(levels) and (
            levels.is_monotonic_increasing or levels.is_monotonic_decreasing
        ):
            return levels.to_numpy(dtype=float)
        return np.arange(len(levels), dtype=float)

    @property
    def _num_cutpoints(self) -> int:
        return len(self.levels or ()) - 1

    def encode(self, y: pd.Series, classes: Classes, trials: Floats | None) -> Floats:
        return code_classes(y, classes)

    def ranks(self, y: Floats, trials: Floats | None) -> Ranks:
        return Ranks(y.astype(np.intp), y.astype(np.intp), learns_thresholds=True)

    def rough_log_density(self, eta: Floats, y: Floats, trials: Floats | None) -> Floats:
        share = y / self._num_cutpoints  # as if the class were a share of successes
        return share * special.log_expit(eta) + (1 - share) * special.log_expit(-eta)

    def decode(self, y: Floats) -> Floats:
        return np.where(np.isnan(y), np.nan, self._scores[np.nan_to_num(y).astype(int)])

    def sample_shared(self, unit: Array) -> Array:
        if self._centred and self._num_cutpoints == 1:
            return jnp.zeros(1)
        distribution = Cutpoints(self._num_cutpoints, self._centred)
        return numpyro.sample("cutpoints", distribution, infer={"dims": ("cutpoint",)})

    def distribution(self, predictor: Array, params: Array, trials: None) -> dist.Distribution:
        edges = _edges(jnp.asarray(params))
        return CodedCategorical(
            _log_between(jnp.asarray(predictor)[..., None], edges[:-1], edges[1:])
        )

    def log_density(self, eta: Array, y: Array, params: Array, trials: None) -> Array:
        edges = _edges(jnp.asarray(params))
        code = y.astype(int)
        return _log_between(eta, edges[code], edges[code + 1])

    def start(self, rows: ChunkedRows) -> tuple[float, Floats]:
        # One Fisher scoring step from the predictor that gives the classes' overall frequencies.
        cutpoints, centre = self._marginal_cutpoints(rows)
        below = special.expit(_edges(cutpoints - centre))
        code = rows.y.astype(int)
        return 1 / 3, centre + 3 * (below[code] + below[code + 1] - 1)

    def initial_values(self, rows: ChunkedRows, spread: float) -> dict[str, ArrayLike]:
        if self._centred and self._num_cutpoints == 1:
            return {}
        cutpoints, _ = self._marginal_cutpoints(rows)
        return {"cutpoints": cutpoints}

    def _marginal_cutpoints(self, rows: ChunkedRows) -> tuple[Floats, float]:
        """Return cutpoints and a constant predictor that give the classes' overall frequencies."""
        code = rows.y.astype(int).ravel()
        counts = np.bincount(code, rows.weights.ravel(), self._num_cutpoints + 1) + 0.5
        cutpoints = special.logit(np.cumsum(counts)[:-1] / counts.sum())
        centre = -cutpoints.mean() if self._centred else 0.0
        return cutpoints + centre, centre

    def expected_response(self, eta: Floats, context: RowContext) -> Floats:
        steps = zip(np.diff(self._scores), context.params.T, strict=True)
        return self._scores[0] + sum(s * special.expit(eta - c[:, None]) for s, c in steps)

    def quantile_residuals(
        self, eta: Floats, context: RowContext, y: Floats, rng: np.random.Generator
    ) -> Floats:
        edges, code = _edges(context.params[0]), y.astype(int)
        mass = np.exp(_log_between(eta, edges[code], edges[code + 1]))
        scores = normal_scores(special.expit(edges[code] - eta), mass, rng)
        return scores if self._scores[0] < self._scores[-1] else -scores

    def mean_quantile(
        self, predictor: NormalMixture, context: RowContext, probability: float
    ) -> Floats:
        return predictor.quantile_of(lambda eta: self.expected_response(eta, context), probability)

    def predictive_mean(self, predictor: NormalMixture, context: RowContext) -> Floats:
        return self._scores[0] + np.diff(self._scores) @ _above(predictor, context.params)

    def predictive_quantile(
        self, predictor: NormalMixture, context: RowContext, probability: float
    ) -> Floats:
        scores = self._scores
        level = probability if scores[0] < scores[-1] else 1 - probability
        return scores[(1 - _above(predictor, context.params) < level).sum(axis=0)]

    def log_predictive(self, predictor: NormalMixture, context: RowContext, y: Floats) -> Floats:
        edges = _edges(context.params)
        code = y.astype(int)
        return predictor.log_expectation(_log_between, edges[:, code], edges[:, code + 1])


def _edges(cutpoints: ArrayT) -> ArrayT:
    """Return the cutpoints with the two outer edges added."""
    xp, _ = backend(cutpoints)
    far = xp.full((*cutpoints.shape[:-1], 1), _OUTER_EDGE)
    return xp.concatenate([-far, cutpoints, far], axis=-1)


def _log_between(eta: ArrayT, low: ArrayT, high: ArrayT) -> ArrayT:
    """Return log(σ(high - η) - σ(low - η)), written as a product to avoid cancellation."""
    xp, _ = backend(eta, low)
    return xp.log(-xp.expm1(low - high)) - xp.logaddexp(0, eta - high) - xp.logaddexp(0, low - eta)


def _above(predictor: NormalMixture, cutpoints: Floats) -> Floats:
    """Return the probability of exceeding each cutpoint (first axis), for each row."""
    shifted = (predictor._replace(mean=predictor.mean - c[:, None]) for c in cutpoints.T)
    return np.exp([eta.log_expectation(special.log_expit) for eta in shifted])
