"""What the engines and a fit need from a likelihood."""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from typing import Any, ClassVar

import numpy as np
import numpyro.distributions as dist
import pandas as pd
from jax import Array

from mtl_ppl.data.columns import Floats
from mtl_ppl.data.layout import Rows
from mtl_ppl.kernels.mixtures import NormalMixture
from mtl_ppl.kernels.potential import Gram, Moments, Potential

Classes = tuple[Hashable, ...]


class BaseLikelihood(ABC):
    """The distribution of a response given its linear predictor.

    Subclasses are frozen dataclasses, because compiled code is cached under them. `params`
    is whatever `sample_shared` returns. In the predictive methods it has a leading axis of
    components, and the predictor is in the data's units.
    """

    exact: ClassVar[bool]
    """Whether `summarise` holds all that the rows say, so that they are never read again."""

    has_units: ClassVar[bool]
    """Whether the response is centred and scaled along with the columns."""

    def classes(self, y: pd.Series) -> Classes:
        """Return the classes of a categorical response, in the order that they are coded."""
        return ()

    @abstractmethod
    def encode(self, y: pd.Series, classes: Classes) -> Floats:
        """Return the response as numbers."""

    def sample_shared(self, unit: Array) -> Any:
        """Sample the likelihood's NumPyro sites, for a response measured in `unit`."""
        return None

    @abstractmethod
    def distribution(self, predictor: Array, params: Any) -> dist.Distribution:
        """Return the distribution of the response."""

    @abstractmethod
    def summarise(self, rows: Rows, num_tasks: int, num_features: int) -> Gram:
        """Return the rows' Gram form: final if the likelihood is exact, else a safe start."""

    def potential(self, gram: Gram, params: Any) -> Potential:
        """Return the potential that a Gram form stands for under these parameters."""
        return Potential(gram)

    @abstractmethod
    def expect(
        self, rows: Rows, gram: Gram, params: Any, moments: Moments, bound: str
    ) -> tuple[Array, Gram]:
        """Return the expected log-likelihood or a bound on it, and the Gram form refitted."""

    def initial_values(self, spread: float) -> dict[str, Any]:
        """Return a start for each site that `m_step` updates, given the response's spread."""
        return {}

    def m_step(self, gram: Gram, params: Any, moments: Moments, hyperprior: bool) -> dict[str, Any]:
        """Return the best values of the likelihood's sites under their default priors."""
        return {}

    def caveat(self, gram: Gram, params: Any, log_evidence: float) -> str | None:
        """Return what a user should be warned of at this estimate, if anything."""
        return None

    @abstractmethod
    def response_mean(self, predictor: Floats) -> Floats:
        """Return the response's mean at a known predictor. It increases with the predictor."""

    @abstractmethod
    def predictive_mean(self, predictor: NormalMixture, params: Any) -> Floats:
        """Return the mean of a new response."""

    @abstractmethod
    def predictive_quantile(
        self, predictor: NormalMixture, params: Any, probability: float
    ) -> Floats:
        """Return a quantile of a new response."""

    @abstractmethod
    def log_predictive(self, predictor: NormalMixture, params: Any, y: Floats) -> Floats:
        """Return the log density of new responses, each on its own."""

    def class_probabilities(self, predictor: NormalMixture, params: Any, count: int) -> Floats:
        """Return the probability of each class (first axis) for each row."""
        codes = np.broadcast_to(np.arange(count)[:, None], (count, predictor.mean.shape[1]))
        return np.exp([self.log_predictive(predictor, params, y) for y in codes])
