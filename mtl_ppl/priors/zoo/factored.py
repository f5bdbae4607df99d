"""What the priors with a learned basis have in common: starts and the M-step."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array

from mtl_ppl.families.expansion import ComponentPosterior, Loadings
from mtl_ppl.families.mixture import over
from mtl_ppl.priors.base import ComponentsByPath, Prior, Rng, Values
from mtl_ppl.priors.parts import directions
from mtl_ppl.priors.parts.basis_step import Regression, sparsest_rotation
from mtl_ppl.priors.parts.covariance import Covariance, CovarianceForm
from mtl_ppl.priors.space import Space
from mtl_ppl.priors.warm_start import WarmStart
from mtl_ppl.support.messages import counted

_STARTS = 4
# The noise's first size, as a share of one that would explain the response.
_FIRST_NOISE = 0.3


def is_centred(distribution: dist.Distribution, kinds: tuple[type, ...]) -> bool:
    return type(distribution) in kinds and bool(np.asarray(distribution.loc) == 0)


class Factored(Prior):
    """θ = basis · s + mean + e. Subclasses say what the sources are."""

    rank: Any

    @property
    def _noise(self) -> CovarianceForm:
        return "diagonal"

    @property
    def _gaussian_sources(self) -> bool:
        return True

    def _basis_law(self, num_features: int) -> dist.Distribution:
        """Return the law of each entry of the basis, in standard units."""
        return dist.Normal(0.0, 1.0)

    def _sample_basis(self, space: Space, per: Array | float = 1.0) -> Array:
        distribution = self._basis_law(space.num_features).expand([space.num_features, self.rank])
        return space._basis(
            self.rank, lambda: numpyro.sample("basis_std", distribution.to_event(2)), per
        )

    @property
    def _turns_freely(self) -> bool:
        """Whether any rotation of the basis is as good as any other."""
        return self._gaussian_sources and is_centred(self._basis_law(1), (dist.Normal,))

    @property
    def _num_starts(self) -> int:
        return 1 if self._turns_freely else _STARTS

    def check(self, space: Space) -> None:
        if self._turns_freely and self.rank > space.num_features:
            terms = counted(space.num_features, "varying term")
            raise ValueError(
                f"The rank is {self.rank}, but the tasks have only {terms}, so the extra normal "
                "sources would add nothing. Lower the rank, or use SparseSources."
            )

    def _initial_values(self, space: Space, warm_start: WarmStart, rng: Rng) -> Values:
        if self.rank > space.num_features:
            basis = directions.lines(warm_start, self.rank, rng or np.random.default_rng(0))
        elif rng is None and self._gaussian_sources:
            basis = directions.principal(warm_start, self.rank)
        else:
            basis = directions.independent(warm_start, self.rank, rng or np.random.default_rng(0))
        noise = Covariance(space, self._noise).initial_values(_FIRST_NOISE * warm_start.spread)
        return noise | {"basis_std": basis}

    def _closed_forms(self, names: Sequence[str]) -> list[Sequence[str]]:
        solvable = is_centred(self._basis_law(1), (dist.Normal, dist.Laplace))
        groups = super()._closed_forms([name for name in names if name != "basis_std"])
        return groups + [["basis_std"]] * (solvable and "basis_std" in names)

    def _m_step(
        self, space: Space, values: Values, parts: ComponentsByPath, hyperprior: bool
    ) -> Values:
        (part,), update = parts.values(), {}
        basis = part.family.basis[0]
        if "basis_std" in values:
            distribution = self._basis_law(space.num_features) if hyperprior else None
            regression = jax.tree.map(lambda x: x.sum(axis=0), over(Regression.of, part))
            basis = regression.best(basis, distribution)
            changed = regression.rescale(basis, distribution)
            turn = isinstance(distribution, dist.Laplace) and self._gaussian_sources
            update["basis_std"] = sparsest_rotation(changed) if turn else changed

        def noise_given_basis(one: ComponentPosterior) -> Loadings:
            family = replace(one.family, basis=basis)
            posterior = family.complete(
                family.collapse(one.at.potential), one.at, one.posterior.sources
            )
            return Loadings.of_noise(ComponentPosterior(family, posterior, one.at))

        loadings = over(noise_given_basis, part).pooled()
        return update | Covariance(space, self._noise).m_step(values, loadings, hyperprior)
