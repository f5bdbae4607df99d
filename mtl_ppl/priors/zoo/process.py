"""What the priors with a process over tasks have in common: it runs on θ, or on the sources."""

from mtl_ppl.families.expansion import Loadings
from mtl_ppl.families.mixture import over
from mtl_ppl.priors.base import ComponentsByPath, Rng, Values
from mtl_ppl.priors.parts.covariance import Covariance, CovarianceForm
from mtl_ppl.priors.space import Space
from mtl_ppl.priors.warm_start import WarmStart
from mtl_ppl.priors.zoo.factored import Factored
from mtl_ppl.support.messages import require_whole


class Process(Factored):
    """With no rank, θ = mean + L s for a square factor L. With one, θ = basis · s + mean + e."""

    rank: int | None

    @property
    def _form(self) -> CovarianceForm:
        """The form of L Lᵀ."""
        return "full"

    def __post_init__(self) -> None:
        if self.rank is not None:
            require_whole("rank", self.rank, 1)

    def check(self, space: Space) -> None:
        if self.rank is not None:
            super().check(space)

    def _initial_values(self, space: Space, warm_start: WarmStart, rng: Rng) -> Values:
        if self.rank is None:
            return Covariance(space, self._form).initial_values(warm_start.spread)
        return super()._initial_values(space, warm_start, rng)

    def _m_step(
        self, space: Space, values: Values, parts: ComponentsByPath, hyperprior: bool
    ) -> Values:
        if self.rank is None:
            loadings = over(Loadings.of_sources, *parts.values()).pooled()
            return Covariance(space, self._form).m_step(values, loadings, hyperprior)
        return super()._m_step(space, values, parts, hyperprior)
