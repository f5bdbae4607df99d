"""The thesis's general structure, with any laws for its sources and basis (3.1)."""

from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
import numpyro.distributions as dist

from mtl_ppl.families.distributions import LatentStructure
from mtl_ppl.families.elementwise import Elementwise
from mtl_ppl.families.opaque import is_real
from mtl_ppl.families.sources import Sources, Standard
from mtl_ppl.priors.base import Rng, Values
from mtl_ppl.priors.parts.covariance import Covariance, CovarianceForm, require_form
from mtl_ppl.priors.space import Space
from mtl_ppl.priors.warm_start import WarmStart
from mtl_ppl.priors.zoo.factored import Factored, is_centred
from mtl_ppl.support.fingerprint import fingerprint
from mtl_ppl.support.messages import require_whole

_SYMMETRIC = (dist.Cauchy, dist.Laplace, dist.Logistic, dist.Normal, dist.StudentT)


@dataclass(frozen=True, repr=False)
class Latent(Factored):
    """Each task mixes a few basis tasks: θₖ = basis · sₖ + mean + eₖ, with normal noise eₖ.

    `Subspace`, `SparseSources` and `SparseBasis` are its named cases (Zhang 2006, 3.1).

    Args:
        rank: The number of sources.
        sources: A scalar NumPyro distribution for each entry of sₖ; by default standard normal.
            One on the whole real line has a fast kernel.
        basis: The same for each entry of the basis, in standard units. A zero-mean normal or
            Laplace one has a closed-form M-step.
        covariance: The form of the noise's covariance, as in `Noisy`.
    """

    rank: int
    sources: Any = field(default=None, compare=False)
    basis: Any = field(default=None, compare=False)
    covariance: CovarianceForm = "diagonal"
    _distributions: Any = field(init=False)  # what the two distributions are compared by

    def __post_init__(self) -> None:
        require_whole("rank", self.rank, 1)
        require_form(self.covariance)
        for name in ("sources", "basis"):
            distribution = getattr(self, name) or dist.Normal(0.0, 1.0)
            if (
                not isinstance(distribution, dist.Distribution)
                or distribution.shape()
                or distribution.is_discrete
            ):
                raise TypeError(
                    f"{name} must be a continuous NumPyro distribution of one number, such as "
                    "dist.Laplace(0, 1)."
                )
            object.__setattr__(
                self, name, jax.tree.map(lambda x: np.asarray(x, float), distribution)
            )
        object.__setattr__(self, "_distributions", fingerprint((self.sources, self.basis)))

    def __repr__(self) -> str:
        distributions = f"sources={type(self.sources).__name__}, basis={type(self.basis).__name__}"
        return f"Latent(rank={self.rank}, {distributions}, covariance={self.covariance!r})"

    def __call__(self, space: Space) -> dist.Distribution:
        mean, basis = space._mean(), self._sample_basis(space)
        noise = Covariance(space, self.covariance).sample()
        sources: Sources = Elementwise(self.sources, is_centred(self.sources, _SYMMETRIC))
        sources = Standard() if self._gaussian_sources else sources
        return space.from_standard(LatentStructure(mean, basis, sources, noise, "sources"))

    @property
    def _noise(self) -> CovarianceForm:
        return self.covariance

    @property
    def _gaussian_sources(self) -> bool:
        return is_centred(self.sources, (dist.Normal,)) and bool(self.sources.scale == 1)

    def _basis_law(self, num_features: int) -> dist.Distribution:
        return self.basis

    def _initial_values(self, space: Space, warm_start: WarmStart, rng: Rng) -> Values:
        values = super()._initial_values(space, warm_start, rng)
        basis = values["basis_std"]
        if not is_real(self.basis.support):
            basis = np.abs(basis)
        return values | {"basis_std": basis}
