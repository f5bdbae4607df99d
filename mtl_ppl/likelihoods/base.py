"""The interface between a likelihood and the rest of the library."""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from jax import Array
from jaxtyping import Float, PyTree
from numpy.typing import ArrayLike
from scipy import special

from mtl_ppl.data.columns import Floats
from mtl_ppl.data.labels import Indices
from mtl_ppl.data.layout import ChunkedRows
from mtl_ppl.data.table import Mask, Table, Terms
from mtl_ppl.data.weights import require_plain_frequencies
from mtl_ppl.kernels.mixtures import NormalMixture
from mtl_ppl.kernels.potential import Gram, Moments, Potential
from mtl_ppl.kernels.rows import RowSites, predictor, sum_by_task
from mtl_ppl.kernels.tilts import Tilt
from mtl_ppl.support.messages import listing
from mtl_ppl.support.types import AnyArray

Classes = tuple[Hashable, ...]
Weights = TypeVar("Weights", bound=AnyArray)

# Levels nearer to 0 or 1 than this are lost to rounding. Its normal score is about 8.
_LEAST_LEVEL = 1e-15


class Expectation(NamedTuple):
    """The expected log-likelihood of some rows, under a normal posterior of the coefficients."""

    values: Float[Array, " tasks"]  # summed by task; may be a lower bound
    sites: RowSites | None  # each row's Gaussian site, which matches the derivatives of `values`
    local_stats: Float[Array, "tasks statistics"]  # see `BaseLikelihood`


class Ranks(NamedTuple):
    """Where each row's response lies among ordered outcomes, which are numbered from 0.

    A row's likelihood falls as its predictor falls, unless `highest` is 0. It falls as its
    predictor rises, unless `lowest` is the last outcome. So a row with both successes and failures
    has the ranks 0 and 1, and so does a count above zero.
    """

    lowest: Indices
    highest: Indices
    learns_thresholds: bool = False  # between the outcomes

    @classmethod
    def of_two(cls, is_first: Mask, is_last: Mask) -> "Ranks":
        """Return the ranks of rows that fit best at a predictor of -∞, of +∞, or of neither."""
        return cls(is_last.astype(np.intp), (~is_first).astype(np.intp))


class RowContext(NamedTuple):
    """What the distribution of a new response depends on, besides its linear predictor."""

    params: PyTree  # each leaf has a leading axis for the components of the predictor's mixture
    trials: Float[np.ndarray, " rows"] | None
    local_stats: Float[np.ndarray, "components rows statistics"]  # of each row's task
    # For a choice that is scored, the largest predicted probability among those not chosen.
    best_rival: Float[np.ndarray, " rows"] | None = None


class BaseLikelihood(ABC):
    """The distribution of a response given its linear predictor.

    Subclasses are frozen dataclasses, because they are keys of the compilation cache. In every
    method, `params` is the pytree that `sample_shared` returns.

    `ChunkedRows` are in standard units, but log-likelihoods are those of the response as the user
    gave it. `distribution` and the predictive methods work in the data's units. The predictive
    methods take the posterior of each row's predictor as a mixture of normals.

    A likelihood may have a parameter of its own for each task, such as a noise level, which it
    integrates out itself. `local_stats` are the sufficient statistics for that parameter: sums over
    the task's rows, which are all zero for a task with no rows.
    """

    @property
    def has_units(self) -> bool:
        """Whether the response is centred and scaled along with the columns."""
        return False

    @property
    def exact(self) -> bool:
        """Whether the Gram matrices from `summarise` are sufficient statistics of the rows."""
        return False

    @property
    def suits_wide_data(self) -> bool:
        """Whether the wide solver supports it.

        It must have a `tilt` and no shared sites, or be normal with a single `noise_sd`.
        """
        return False

    @property
    def takes_precision(self) -> bool:
        """Whether it has a noise variance, which any `trials` divide as precision weights.

        Its log-likelihoods of `ChunkedRows` then leave out a constant, half the weights' logs.
        """
        return False

    @property
    def is_logistic(self) -> bool:
        """Whether it has a logistic link, so that `EM(bound=)` applies."""
        return False

    @property
    def gives_bound(self) -> bool:
        """Whether `expect` never gives more than a lower bound on the evidence allows."""
        return True

    @property
    def local_stats_size(self) -> int:
        """The number of sufficient statistics per task in `local_stats`."""
        return 0

    def classes(self, y: pd.Series) -> Classes:
        """Return the classes of a categorical response, in the order that they are coded."""
        return ()

    def bound_to(self, classes: Classes, terms: Terms) -> "BaseLikelihood":
        """Return the likelihood specialised to these classes and terms.

        `classes` may be empty for tasks that are only simulated.
        """
        return self

    def check_rows(self, table: Table) -> None:
        """Raise if the rows' weights or trials do not suit this likelihood."""
        self.check_choice_sets(table)
        require_plain_frequencies(table, continuous=self.has_units)
        if table.weight_type != "precision":
            self.check_trials(table.trials)
        elif not self.takes_precision:
            raise ValueError(
                f"Precision weights divide a noise variance, so they need Gaussian(), not "
                f"{self}. For a proportion, use Binomial() with trials. For a rate, use "
                'log(exposure) as an offset. Otherwise use weight_type="frequency" or "sampling".'
            )

    def check_choice_sets(self, table: Table) -> None:
        """Raise if choice sets are given but would be ignored, or are needed but absent."""
        if table.alternatives is not None and not table.alternatives.num_classes:
            raise ValueError(
                f"The tasks have choice sets, which {self} would ignore. Use DiscreteChoice()."
            )

    def check_trials(self, trials: Floats | None) -> None:
        """Raise if trials are given but would be ignored, or are needed but absent."""
        if trials is not None:
            raise ValueError(f"The data has trials, which {self} would ignore. Use Binomial().")

    @abstractmethod
    def encode(self, y: pd.Series, classes: Classes, trials: Floats | None) -> Floats:
        """Check the response, and return it as numbers."""

    def ranks(self, y: Floats, trials: Floats | None) -> Ranks | None:
        """Return the ranks of the coded response, or None if terms can never separate it."""
        return None

    def rough_log_density(self, eta: Floats, y: Floats, trials: Floats | None) -> Floats:
        """Return each row's log density in NumPy, roughly and without the shared sites.

        It finds where on the link's scale the response lies, so one with units needs none.
        """
        raise TypeError(f"{self} has no link.")

    def decode(self, y: Floats) -> Floats:
        """Convert draws from `distribution` to the scale that predictions are reported on."""
        return y

    def sample_shared(self, unit: Array) -> PyTree:
        """Sample the likelihood's shared NumPyro sites, for noise that is measured in `unit`."""
        return None

    def sample_local(self, plate: numpyro.plate, params: PyTree, task: Array) -> PyTree:
        """Sample any per-task NumPyro sites, and return `params` for rows of these tasks."""
        return params

    def local(self, params: PyTree, local_stats: Array, key: Array | None) -> dict[str, Array]:
        """Return each per-task parameter: a posterior draw, or the mean if `key` is None."""
        return {}

    @abstractmethod
    def distribution(self, predictor: Array, params: PyTree, trials: Any) -> dist.Distribution:
        """Return the distribution of the response."""

    def start(self, rows: ChunkedRows) -> tuple[Floats | float, Floats]:
        """Return a precision and a mean for each row's predictor, guessed from its response.

        They define the weighted least-squares problem that a fit starts from.
        """
        return 1.0, rows.y

    @abstractmethod
    def summarise(self, rows: ChunkedRows, num_tasks: int, num_features: int) -> Gram:
        """Reduce the rows to Gram matrices.

        They are final for an exact likelihood, and otherwise a starting approximation.
        """

    def potential(self, gram: Gram, params: PyTree) -> Potential:
        """Return the Gaussian potential on the coefficients that these Gram matrices define."""
        return Potential(gram)

    @abstractmethod
    def expect(
        self, rows: ChunkedRows, params: PyTree, moments: Moments, bound: str, earlier: Array
    ) -> Expectation:
        """Return the expected log-likelihood of these rows, given the coefficients' moments.

        `earlier` holds the `local_stats` of rows that the tasks had before, and the result holds
        those of these rows alone. The values are differentiable in `params` and `moments`. The
        E-step does not call this on an exact likelihood, whose potential is enough.
        """

    def tilt(self, mean: Floats, variance: Floats, y: Floats, trials: Floats | None) -> Tilt:
        """Return each row's marginal likelihood under a normal predictor, with its derivatives.

        Expectation propagation calls this, with NumPy arrays.
        """
        raise TypeError(f"{self} is not fitted by expectation propagation.")

    def log_likelihood_of_rows(self, eta: Array, y: Array, trials: Any) -> Array:
        """Return the log-likelihood of each of the wide solver's observations."""
        # NumPyro's Bernoulli has the wrong gradient at exactly zero, where a search starts.
        return self.distribution(eta + 1e-100, None, trials).log_prob(y)

    def log_likelihood(
        self, rows: ChunkedRows, params: PyTree, coef: Array, common: Array
    ) -> Expectation:
        """Return each task's exact log-likelihood at known coefficients, without Gaussian sites."""
        distribution = self.distribution(predictor(rows, coef, common), params, rows.trials)
        values = sum_by_task(rows, distribution.log_prob(rows.y), len(coef))
        return Expectation(values, None, jnp.zeros((len(coef), 0)))

    def initial_values(self, rows: ChunkedRows, spread: float) -> dict[str, ArrayLike]:
        """Return starting values for any of the shared sites, given the response's spread."""
        return {}

    @property
    def closed_forms(self) -> tuple[str, ...]:
        """The sites that `m_step` updates. EM takes gradient steps in the others."""
        return ()

    def m_step(
        self, gram: Gram, params: PyTree, expected: Array, spent: Array, hyperprior: bool
    ) -> dict[str, ArrayLike]:
        """Return better values of the `closed_forms`, given the expected log-likelihood.

        `spent` is the number of the rows' degrees of freedom that the tasks' coefficients take.
        """
        return {}

    def warning(self, gram: Gram, params: PyTree) -> str | None:
        """Return a warning about this estimate for the user, or None."""
        return None

    @property
    def mean_is_predictor(self) -> bool:
        """Whether the link is the identity."""
        return False

    @abstractmethod
    def expected_response(self, eta: Floats, context: RowContext) -> Floats:
        """Return what `predictive_mean` averages, at predictors that are components by rows."""

    @abstractmethod
    def quantile_residuals(
        self, eta: Floats, context: RowContext, y: Floats, rng: np.random.Generator
    ) -> Floats:
        """Return Φ⁻¹(P(Y ≤ y)) for each row, at a known predictor and one component's context.

        A discrete response gets a random level within its step (Dunn and Smyth 1996).
        """

    @abstractmethod
    def mean_quantile(
        self, predictor: NormalMixture, context: RowContext, probability: float
    ) -> Floats:
        """Return a posterior quantile of the expected response, or of a success probability."""

    @abstractmethod
    def predictive_mean(self, predictor: NormalMixture, context: RowContext) -> Floats:
        """Return the mean of a new response, or the probability of a success."""

    @abstractmethod
    def predictive_quantile(
        self, predictor: NormalMixture, context: RowContext, probability: float
    ) -> Floats:
        """Return a quantile of a new response."""

    @abstractmethod
    def log_predictive(self, predictor: NormalMixture, context: RowContext, y: Floats) -> Floats:
        """Return the log predictive density of each new response, taken separately."""

    def class_probabilities(
        self, predictor: NormalMixture, context: RowContext, count: int
    ) -> Floats:
        """Return the probability of each class (first axis) for each row."""
        codes = np.broadcast_to(np.arange(count)[:, None], (count, predictor.mean.shape[1]))
        return np.exp([self.log_predictive(predictor, context, y) for y in codes])


def normal_scores(below: Floats, mass: Floats | float, rng: np.random.Generator) -> Floats:
    """Return Φ⁻¹ of a level that is uniform between P(Y < y) and that plus P(Y = y)."""
    level = below + mass * rng.random(np.shape(below))
    return special.ndtri(np.clip(level, _LEAST_LEVEL, 1 - _LEAST_LEVEL))


def precision_of(trials: Weights | None) -> Weights | float:
    """Return the precision weights of a normal likelihood's rows, which are 1 if it has none."""
    return 1.0 if trials is None else trials


def code_classes(y: pd.Series, classes: Classes) -> Floats:
    """Return the position of each response among the classes."""
    codes, distinct = pd.factorize(y)
    if unknown := [value for value in distinct.tolist() if value not in classes]:
        raise ValueError(
            f"The response has the value {listing(unknown)}, but the fitted classes are "
            f"{listing(classes)}."
        )
    return np.array([classes.index(value) for value in distinct.tolist()], dtype=float)[codes]
