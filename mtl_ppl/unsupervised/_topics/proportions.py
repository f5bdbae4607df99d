"""The law of a document's topic proportions, which is all that the topic models differ in."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
from jax import Array

from mtl_ppl.data.columns import Floats
from mtl_ppl.priors.base import Values
from mtl_ppl.priors.sites import Dims


class ProportionsUpdate(NamedTuple):
    """What a law makes of the words that were assigned to each document's topics."""

    bound: Floats  # per document: its bound, less Σ count · log Σₖ weight · topic
    local: Floats  # the documents' next state
    extras: Any = None  # for the M-step


class Unwhitened(NamedTuple):
    """A law's unknowns at a sampler's position. The densities include the Jacobian."""

    sites: Values
    log_proportions: Array
    log_prior: Array  # of the shared sites
    log_densities: Array  # per document


@dataclass(frozen=True)
class Proportions(ABC):
    """A NumPyro function, its variational EM, and its coordinates for SVI and NUTS.

    `shared` holds the estimate of the shared sites, and `local` each document's variational
    posterior, documents first. EM extrapolates both, so any real values must be valid.
    `assigned` is the expected number of a document's words from each topic.
    """

    size: int
    dims: ClassVar[Mapping[str, Dims]]  # of the shared quantities that a fit reports

    @abstractmethod
    def __call__(self, documents: Any) -> Array:
        """Sample the shared sites, and in this plate the `proportions`."""

    @abstractmethod
    def initial_shared(self, assigned: Floats) -> Values: ...

    @abstractmethod
    def initial_local(self, shared: Values, assigned: Floats) -> Floats: ...

    @abstractmethod
    def log_weights(self, shared: Values, local: Floats) -> Floats:
        """Return E log proportions, up to a constant per document."""

    @abstractmethod
    def update(
        self, shared: Values, local: Floats, log_weights: Floats, assigned: Floats
    ) -> ProportionsUpdate: ...

    @abstractmethod
    def m_step(self, shared: Values, update: ProportionsUpdate) -> Values: ...

    @abstractmethod
    def log_prior(self, shared: Values) -> float:
        """Return the shared sites' density in unconstrained space, up to a constant."""

    @abstractmethod
    def mean(self, shared: Values, local: Floats) -> Floats:
        """Return each document's expected proportions."""

    @abstractmethod
    def draw(
        self, shared: Values, local: Floats, lengths: Floats, number: int, rng: np.random.Generator
    ) -> Floats:
        """Return draws of each document's proportions."""

    @abstractmethod
    def report(self, shared: Values) -> Values:
        """Return the quantities in `dims`."""

    @abstractmethod
    def from_report(self, reported: Values) -> Values: ...

    @abstractmethod
    def log_covariance(self, reported: Values) -> Floats:
        """Return the covariance of the log proportions, up to a shift of them all."""

    @abstractmethod
    def coordinates(self, shared: Values, local: Floats, lengths: Floats) -> tuple[Any, int, int]:
        """Return what `unwhiten` needs, and how many values it takes: shared, and per document."""

    @abstractmethod
    def unwhiten(self, coordinates: Any, shared: Array, standard_normal: Array) -> Unwhitened:
        """Map values that are nearly standard normal under the posterior to the sites."""
