"""The thesis's general structure, with any distributions for its sources and basis (3.1)."""

from collections.abc import Hashable
from dataclasses import dataclass, field

import jax
import numpy as np
import numpyro.distributions as dist

from mtl_ppl.families.distributions import is_centred
from mtl_ppl.priors import parts
from mtl_ppl.priors.base import Prior
from mtl_ppl.priors.parts.covariance_prior import CovarianceForm
from mtl_ppl.priors.parts.covariances import require_form
from mtl_ppl.priors.space import Space
from mtl_ppl.priors.zoo.checks import require_terms_for
from mtl_ppl.support.fingerprint import fingerprint
from mtl_ppl.support.messages import require_whole


@dataclass(frozen=True, repr=False)
class Latent(Prior):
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
    sources: dist.Distribution | None = field(default=None, compare=False)
    basis: dist.Distribution | None = field(default=None, compare=False)
    covariance: CovarianceForm = "diagonal"
    _distributions: Hashable = field(init=False)  # what the two distributions are compared by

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
        mean = parts.mean(space)
        basis = parts.basis(space, self.rank, self.basis)
        noise = parts.covariance(space, self.covariance)
        return space.from_standard(parts.LatentStructure(mean, basis, self.sources, noise))

    def check(self, space: Space) -> None:
        sources, basis = self.sources, self.basis
        assert sources is not None
        are_normal = is_centred(sources, (dist.Normal,)) and is_centred(basis, (dist.Normal,))
        if are_normal and sources.scale == 1:
            require_terms_for(self.rank, space.num_features)
