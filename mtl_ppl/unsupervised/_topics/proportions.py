"""The distribution of a document's topic proportions, in which alone the topic models differ."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
import numpyro
from jax import Array
from jaxtyping import PyTree

from mtl_ppl.data.columns import Floats
from mtl_ppl.priors.sites import Dims
from mtl_ppl.support.types import Values


class ProportionsUpdate(NamedTuple):
    """The documents' update, given how many of their words were assigned to each topic."""

    bound: Floats  # per document: its bound, less Σ count · log Σₖ weight · topic
    local: Floats  # the documents' next state
    scatter: Floats | None = None  # the sum of their posterior covariances, if the M-step needs it


class Coordinates(NamedTuple):
    """The coordinates in which SVI and NUTS see a distribution's unknowns."""

    origin: PyTree  # EM's estimate, in the form that `unwhiten` takes
    num_shared: int  # the number of coordinates of the shared sites
    width: int  # the number of coordinates of each document


class Unwhitened(NamedTuple):
    """The unknowns at a sampler's position. The densities include the Jacobian."""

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
    def __call__(self, documents: numpyro.plate) -> Array:
        """Sample the shared sites, and in this plate the `proportions`."""

    @abstractmethod
    def initial_shared(self, assigned: Floats) -> Values:
        """Return the shared sites from which EM starts."""

    @abstractmethod
    def initial_local(self, assigned: Floats) -> Floats:
        """Return the documents' state from which EM starts."""

    @abstractmethod
    def log_weights(self, shared: Values, local: Floats) -> Floats:
        """Return E log proportions, up to a constant per document."""

    @abstractmethod
    def update(
        self, shared: Values, local: Floats, log_weights: Floats, assigned: Floats
    ) -> ProportionsUpdate:
        """Return the documents' bounds at their current state, and their next state."""

    @abstractmethod
    def m_step(self, shared: Values, update: ProportionsUpdate) -> Values:
        """Return the shared sites' next values."""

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
    def from_report(self, reported: Values) -> Values:
        """Undo `report`."""

    @abstractmethod
    def log_covariance(self, reported: Values) -> Floats:
        """Return the covariance of the log proportions, up to a shift of them all."""

    @abstractmethod
    def coordinates(self, shared: Values, local: Floats, lengths: Floats) -> Coordinates:
        """Return coordinates that are centred and scaled by EM's estimate."""

    @abstractmethod
    def unwhiten(self, origin: PyTree, shared: Array, standard_normal: Array) -> Unwhitened:
        """Map values that are nearly standard normal under the posterior to the sites."""
