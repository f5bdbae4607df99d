"""What the engines and a fit need from a likelihood."""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from jax import Array
from jaxtyping import Float

from mtl_ppl.data.columns import Floats
from mtl_ppl.data.layout import ChunkedRows
from mtl_ppl.data.table import Terms
from mtl_ppl.kernels.mixtures import NormalMixture
from mtl_ppl.kernels.potential import Gram, Moments, Potential
from mtl_ppl.kernels.rows import RowSites, predictor, sum_by_task
from mtl_ppl.kernels.tilts import Tilt
from mtl_ppl.support.messages import listing

Classes = tuple[Hashable, ...]


class Expectation(NamedTuple):
    """What the rows make of a belief about the coefficients."""

    values: Float[Array, " tasks"]  # the expected log-likelihood, or a bound on it
    sites: RowSites | None  # its derivatives, unless the likelihood is exact
    local_stats: Float[Array, "tasks statistics"]


class RowContext(NamedTuple):
    """What a new response depends on besides its predictor."""

    params: Any  # with a leading axis of components
    trials: Float[np.ndarray, " rows"] | None
    local_stats: Float[np.ndarray, "components rows statistics"]  # of each row's task


class BaseLikelihood(ABC):
    """The distribution of a response given its linear predictor.

    Subclasses are frozen dataclasses, because compiled code is cached under them. `params` is
    whatever `sample_shared` returns. `ChunkedRows` are in standard units, but log-likelihoods are those
    of the response as given, and `distribution` and the predictive methods use the data's units.

    A likelihood may have a site of its own per task, which it integrates out itself. A task's
    tally is the sums over its rows that decide that site's posterior; zeros give its prior.
    """

    @property
    def has_units(self) -> bool:
        """Whether the response is centred and scaled along with the columns."""
        return False

    @property
    def exact(self) -> bool:
        """Whether `summarise` holds all that the rows say, so that they are never read again."""
        return False

    @property
    def suits_wide_data(self) -> bool:
        """Whether it has a `tilt` and no shared sites, or is normal with one `noise_sd`."""
        return False

    @property
    def is_logistic(self) -> bool:
        """Whether `EM(bound=)` applies to it."""
        return False

    @property
    def local_stats_size(self) -> int:
        return 0

    def classes(self, y: pd.Series) -> Classes:
        """Return the classes of a categorical response, in the order that they are coded."""
        return ()

    def bound_to(self, classes: Classes, terms: Terms) -> "BaseLikelihood":
        """Return the likelihood for this response; a simulation may have no classes."""
        return self

    def check_trials(self, trials: Floats | None) -> None:
        """Refuse trials that would be ignored, or their absence where they are needed."""
        if trials is not None:
            raise ValueError(f"The data has trials, which {self} would ignore. Use Binomial().")

    @abstractmethod
    def encode(self, y: pd.Series, classes: Classes, trials: Floats | None) -> Floats:
        """Return the response as numbers."""

    def decode(self, y: Any) -> Any:
        """Return draws from `distribution` on the scale of the predictions."""
        return y

    def sample_shared(self, unit: Array) -> Any:
        """Sample the likelihood's shared NumPyro sites, for a response measured in `unit`."""
        return None

    def sample_local(self, plate: numpyro.plate, params: Any, task: Array) -> Any:
        """Sample any site per task, and return `params` for rows of these tasks."""
        return params

    def local(self, params: Any, local_stats: Array, key: Array | None) -> dict[str, Array]:
        """Return each site per task: a posterior draw, or with no key the posterior mean."""
        return {}

    @abstractmethod
    def distribution(self, predictor: Array, params: Any, trials: Any) -> dist.Distribution:
        """Return the distribution of the response."""

    def start(self, rows: ChunkedRows) -> tuple[Any, Floats]:
        """Return a rough precision and value of each row's predictor, from its response."""
        return 1.0, rows.y

    @abstractmethod
    def summarise(self, rows: ChunkedRows, num_tasks: int, num_features: int) -> Gram:
        """Return the rows' Gram form: final if the likelihood is exact, else a safe start."""

    def potential(self, gram: Gram, params: Any) -> Potential:
        """Return the potential that a Gram form stands for under these parameters."""
        return Potential(gram)

    def expect(
        self, rows: ChunkedRows, params: Any, moments: Moments, bound: str, earlier: Array
    ) -> Expectation:
        """Return what these rows add to tasks whose `earlier` rows left that tally.

        The values are differentiable in `params` and `moments`, and the tally is of these rows
        alone. An exact likelihood is never asked.
        """
        raise TypeError(f"{self} is exact, so its potential says it all.")

    def tilt(self, mean: Floats, variance: Floats, y: Floats, trials: Floats | None) -> Tilt:
        """Return each row's evidence under a normal predictor, and its derivatives, in NumPy."""
        raise TypeError(f"{self} is not fitted by expectation propagation.")

    def log_likelihood(
        self, rows: ChunkedRows, params: Any, coef: Array, common: Array
    ) -> Expectation:
        """Return each task's exact log-likelihood at known coefficients, with no sites."""
        distribution = self.distribution(predictor(rows, coef, common), params, rows.trials)
        values = sum_by_task(rows, distribution.log_prob(rows.y), len(coef))
        return Expectation(values, None, jnp.zeros((len(coef), 0)))

    def initial_values(self, rows: ChunkedRows, spread: float) -> dict[str, Any]:
        """Return a start for any of the shared sites, given the response's spread."""
        return {}

    @property
    def closed_forms(self) -> tuple[str, ...]:
        """The sites that `m_step` updates. EM takes gradient steps in the others."""
        return ()

    def m_step(self, gram: Gram, params: Any, expected: Array, hyperprior: bool) -> dict[str, Any]:
        """Return those sites' best values, given the expected log-likelihood of all rows."""
        return {}

    def caveat(self, gram: Gram, params: Any, log_evidence: float) -> str | None:
        """Return what a user should be warned of at this estimate, if anything."""
        return None

    @abstractmethod
    def mean_quantile(
        self, predictor: NormalMixture, given: RowContext, probability: float
    ) -> Floats:
        """Return a quantile of the quantity whose average is `predictive_mean`."""

    @abstractmethod
    def predictive_mean(self, predictor: NormalMixture, given: RowContext) -> Floats:
        """Return the mean of a new response, or the probability of a success."""

    @abstractmethod
    def predictive_quantile(
        self, predictor: NormalMixture, given: RowContext, probability: float
    ) -> Floats:
        """Return a quantile of a new response."""

    @abstractmethod
    def log_predictive(self, predictor: NormalMixture, given: RowContext, y: Floats) -> Floats:
        """Return the log density of new responses, each on its own."""

    def class_probabilities(
        self, predictor: NormalMixture, given: RowContext, count: int
    ) -> Floats:
        """Return the probability of each class (first axis) for each row."""
        codes = np.broadcast_to(np.arange(count)[:, None], (count, predictor.mean.shape[1]))
        return np.exp([self.log_predictive(predictor, given, y) for y in codes])


def code_classes(y: pd.Series, classes: Classes) -> Floats:
    """Return the position of each response among the classes."""
    codes, found = pd.factorize(y)
    if unknown := [value for value in found.tolist() if value not in classes]:
        raise ValueError(
            f"The response has the value {listing(unknown)}, but the fitted classes are "
            f"{listing(classes)}."
        )
    return np.array([classes.index(value) for value in found.tolist()], dtype=float)[codes]
