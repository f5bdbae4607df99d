"""The posterior of SVI and NUTS for several grouping factors."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from mtl_ppl.core.analysis import ModelTraits
from mtl_ppl.core.groups import prefix_of
from mtl_ppl.core.joint import Joint
from mtl_ppl.data.labels import Indices
from mtl_ppl.data.table import Mask
from mtl_ppl.kernels.potential import TaskGram
from mtl_ppl.likelihoods.adaptive import NORMAL
from mtl_ppl.posteriors.base import described, is_drawn
from mtl_ppl.posteriors.joint_draws import SharedDraws, kept_draws
from mtl_ppl.posteriors.marginals import Estimate
from mtl_ppl.posteriors.sampled.posterior import SampledPosterior
from mtl_ppl.solvers.grouped.components import Components, in_data_units
from mtl_ppl.solvers.grouped.posterior import FactorFit, GroupedPosterior
from mtl_ppl.support.types import AnyArray, Values


class FactorDraws(NamedTuple):
    """A further factor's model, and its draws."""

    joint: Joint
    traits: ModelTraits
    effects: Float[AnyArray, "draws levels terms"]  # in standard units
    values: Values  # of the learned quantities; see `core.parameters`
    reported: Values


@dataclass(frozen=True, eq=False)
class SampledGroupedPosterior(GroupedPosterior):
    """Each component is a draw, with no covariance. They lie chain after chain."""

    quantities: Values = field(default_factory=dict)  # the draws of every factor's shared ones
    local_draws: Values = field(default_factory=dict)  # of the sites that have a value per task
    num_chains: int = 1

    @classmethod
    def of(
        cls, tasks: SampledPosterior, further: Sequence[FactorDraws], potentials: TaskGram | None
    ) -> "SampledGroupedPosterior":
        """Join the draws of the tasks to those of the further factors that they were made at."""
        factors = [FactorFit(tasks.joint, tasks.analysis, tasks.reported, tasks.local)]
        quantities = dict(tasks.quantities)
        for (factor, _), own in zip(tasks.joint.terms.groups, further, strict=True):
            means = {name: x.mean(axis=0) for name, x in own.reported.items()}
            factors.append(FactorFit(own.joint, own.traits, means, {}))
            quantities |= {prefix_of(factor) + name: x for name, x in own.reported.items()}

        count = len(tasks.tasks.mean)
        coefficients = [tasks.tasks.mean, *(own.effects for own in further)]
        vectors = np.hstack([*(x.reshape(count, -1) for x in coefficients), tasks.common.mean])
        in_data = in_data_units([own.joint for own in factors], vectors)
        components = Components(
            log_weights=np.full(count, -np.log(count)),
            mean=vectors,
            covariances=(),
            values=(tasks.values, *(own.values for own in further)),
            params=tasks.params,
            local_stats=tasks.tasks.local_stats,
            coef=tuple(Estimate(x.mean(axis=0), x.std(axis=0)) for x in in_data),
            population=tasks.population,
        )
        return cls(
            factors=tuple(factors),
            estimate=components,
            integrated=None,
            relation=">=",
            bound=NORMAL,
            potentials=potentials,
            quantities=quantities,
            local_draws={name: x for name, x in tasks.tasks.local.items() if is_drawn(name)},
            num_chains=tasks.num_chains,
        )

    def with_local_draws_of(self, kept: Mask | None) -> "SampledGroupedPosterior":
        """Keep those of some tasks, or none if they no longer match the draws of `coef`."""
        local = {} if kept is None else {name: x[:, kept] for name, x in self.local_draws.items()}
        return replace(self, local_draws=local)

    @property
    def kept_shape(self) -> tuple[int, int]:
        return self.num_chains, len(self.estimate.mean) // self.num_chains

    def choose_components(self, number: int, rng: np.random.Generator) -> Indices:
        return kept_draws(len(self.estimate.mean), number, rng)

    def draw_shared(self, number: int, rng: np.random.Generator) -> SharedDraws:
        chosen, estimate, population = self.choose_components(number, rng), self.estimate, None
        if self.analysis.learns_average:
            population = described(self.joint, estimate.values[0], len(estimate.mean)).population
        every = SharedDraws(self.quantities, population, estimate.params, stratum=None)
        return jax.tree.map(lambda x: x[chosen], every)

    def draws(self, number: int, rng: np.random.Generator) -> Values:
        return self._take(np.resize(rng.permutation(len(self.estimate.mean)), number))

    def chains(self) -> Values:
        return self._take(np.arange(len(self.estimate.mean)).reshape(self.num_chains, -1))

    def _take(self, chosen: Indices) -> Values:
        in_data = in_data_units(self.joints, self.estimate.mean[chosen])
        coef = {f"{prefix}coef": x for prefix, x in zip(self.prefixes, in_data, strict=True)}
        return coef | {name: x[chosen] for name, x in (self.local_draws | self.quantities).items()}
