"""Tasks that repeat one another: a Dirichlet process (thesis 3.2.8)."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field, replace

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from mtl_ppl.data.columns import Floats
from mtl_ppl.families.atoms import Atom
from mtl_ppl.families.distributions import LatentStructure
from mtl_ppl.families.mixture import over
from mtl_ppl.priors.base import ComponentsByPath, Prior, Rng, Values
from mtl_ppl.priors.parts.covariance import Covariance, CovarianceForm
from mtl_ppl.priors.parts.regrouping import regroupings
from mtl_ppl.priors.space import Space
from mtl_ppl.priors.warm_start import WarmStart
from mtl_ppl.priors.zoo.process import Process
from mtl_ppl.support.messages import require_whole

_STARTS = 3
# The shape and rate of the concentration's gamma prior.
_SHAPE, _RATE = 2.0, 1.0
_STICKS = ("sticks", "concentration")


@dataclass(frozen=True)
class Duplicated(Process):
    """Each task repeats one of an unknown number of distinct ones: θₖ ~ Σ weights[c] · δ(atoms[c]).

    This is a Dirichlet process by stick breaking (Zhang 2006, 3.2.8). The atoms are normal
    around `mean`, and the `concentration` is learned. `fit.local` has each task's `membership`.
    If similar tasks are not identical, give a rank, or see `Clusters`.

    Args:
        rank: If given, the process is on so many sources, and tasks differ by noise too:
            θₖ = basis · sₖ + mean + eₖ.
        truncation: The number of sticks to begin with. It doubles while the last is in use.
    """

    rank: int | None = None
    _: KW_ONLY
    truncation: int = field(default=16, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_whole("truncation", self.truncation, 2)

    def __call__(self, space: Space) -> dist.Distribution:
        report, size = space._sites.report, self.rank or space.num_features
        concentration = numpyro.sample("concentration", dist.Gamma(_SHAPE, _RATE))
        distribution = dist.Beta(1.0, concentration).expand([self.truncation - 1]).to_event(1)
        sticks = numpyro.sample("sticks", distribution, infer={"hidden": True, "sticks": True})
        weights = jnp.append(sticks, 1.0) * jnp.append(1.0, jnp.cumprod(1 - sticks))

        distribution = dist.Normal().expand([self.truncation, size]).to_event(2)
        atoms = numpyro.sample(
            "atoms_std", distribution, infer={"hidden": True, "integrated": True}
        )
        mean, factor = space._mean(), Covariance(space, "diagonal").sample()
        if self.rank is None:
            each = LatentStructure(mean, factor, Atom(atoms))
        else:
            each = LatentStructure(mean, self._sample_basis(space), Atom(atoms), factor, "sources")
        report("atoms", space._units.to_data(mean + atoms @ each.basis.T), ("cluster", "feature"))
        labels = dist.Categorical(report("weights", weights, ("cluster",)))
        return space.from_standard(dist.MixtureSameFamily(labels, each))

    @property
    def _form(self) -> CovarianceForm:
        return "diagonal"

    def _initial_values(self, space: Space, warm_start: WarmStart, rng: Rng) -> Values:
        sticks = {"sticks": 1 / np.arange(self.truncation, 1.0, -1), "concentration": 2.0}
        return super()._initial_values(space, warm_start, rng) | sticks

    def _initial_shares(
        self, warm_start: WarmStart, number: int, rng: np.random.Generator
    ) -> list[Floats]:
        sizes = np.geomspace(number - 1, max(1, number // 4), _STARTS).round().astype(int)
        return [
            np.pad(warm_start.clusters(size, rng), ((0, number - size), (0, 0))) for size in sizes
        ]

    def _closed_forms(self, names: Sequence[str]) -> list[Sequence[str]]:
        return [*super()._closed_forms([name for name in names if name not in _STICKS]), _STICKS]

    def _m_step(
        self, space: Space, values: Values, parts: ComponentsByPath, hyperprior: bool
    ) -> Values:
        update = super()._m_step(space, values, parts, hyperprior)
        if "sticks" not in values:
            return update
        counts = over(lambda part: part.count, *parts.values())
        later, concentration = jnp.cumsum(counts[::-1])[-2::-1], values["concentration"]
        own, others = (1.0, concentration) if hyperprior else (1e-9, 1e-9)
        sticks = (counts[:-1] + own) / (counts[:-1] + own + later + others)
        if hyperprior:
            concentration = (len(sticks) + _SHAPE) / (_RATE - jnp.log1p(-sticks).sum())
        return update | {"sticks": sticks, "concentration": concentration}

    def _revisions(self, responsibilities: Floats, warm_start: WarmStart) -> list[Floats]:
        return regroupings(responsibilities, warm_start)

    def _enlarged(self, counts: Floats) -> Prior | None:
        in_use = (counts > 0.5).all() and self.truncation <= round(counts.sum())
        return replace(self, truncation=2 * self.truncation) if in_use else None
