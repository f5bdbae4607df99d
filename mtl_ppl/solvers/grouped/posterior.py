"""The posterior that a fit with several grouping factors presents."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from jaxtyping import Float, PyTree

from mtl_ppl.core.analysis import ModelTraits, analyse, unflatten
from mtl_ppl.core.groups import prefix_of
from mtl_ppl.core.joint import Joint
from mtl_ppl.data.columns import Floats
from mtl_ppl.data.labels import Indices
from mtl_ppl.kernels.potential import TaskGram
from mtl_ppl.posteriors.base import Posterior, described, in_double, random_keys
from mtl_ppl.posteriors.joint_draws import SharedDraws
from mtl_ppl.posteriors.marginals import Estimate
from mtl_ppl.priors.sites import Dims
from mtl_ppl.runtime.compiled import jit
from mtl_ppl.solvers.grouped.components import Components, in_data_units
from mtl_ppl.support.concurrency import Lazy
from mtl_ppl.support.types import Values


class FactorFit(NamedTuple):
    """One factor's model, and the estimates of what is not its coefficients."""

    joint: Joint
    traits: ModelTraits
    reported: Values  # of each shared quantity
    local: Values  # of each site that has a value per level


class DrawnVectors(NamedTuple):
    """Joint draws of the vector of `Components`, and of each factor's learned quantities."""

    vectors: Float[np.ndarray, "draws entries"]
    values: tuple[Values, ...]


@dataclass(frozen=True, eq=False)
class GroupedPosterior(Posterior):
    """The task factor comes first, and then the further ones in the order of `Terms.groups`."""

    factors: tuple[FactorFit, ...]
    estimate: Components  # what estimates and predictions use
    # What standard deviations, intervals and draws use. It is None if that is the same.
    integrated: Lazy[Components] | None
    relation: str  # see `evidence_relation`
    bound: str  # of `EM`, for rows that arrive later
    # What each task's rows say of its coefficients, with the further effects integrated out.
    potentials: TaskGram | None = None
    as_fitted: Lazy[Components] | None = None  # `integrated` before any `adapt`, if there was one

    @property
    def joint(self) -> Joint:  # type: ignore[override]
        return self.factors[0].joint

    @property
    def joints(self) -> list[Joint]:
        return [own.joint for own in self.factors]

    @property
    def uncertain(self) -> Components:
        return self.estimate if self.integrated is None else self.integrated.value

    @property
    def params(self) -> PyTree:
        return self.estimate.params

    @property
    def population(self) -> Estimate:  # type: ignore[override]
        return self.estimate.population

    @property
    def population_sd(self) -> Floats:
        return self.uncertain.population.sd

    @property
    def reported(self) -> Values:  # type: ignore[override]
        return self.factors[0].reported

    @property
    def coef(self) -> Estimate:
        return self.uncertain.coef[0]

    @property
    def coef_mean(self) -> Floats:
        return self.estimate.coef[0].mean

    @property
    def local(self) -> Values:
        return self.factors[0].local

    @property
    def dims(self) -> Mapping[str, Dims]:
        return dict(self.analysis.dims)

    @property
    def values_per_draw(self) -> int:
        return self.estimate.mean.shape[1] + sum(len(x.terms.varying) ** 2 for x in self.joints)

    @property
    def analysis(self) -> ModelTraits:
        return self.factors[0].traits

    @property
    def evidence_relation(self) -> str:
        return self.relation

    @property
    def is_point(self) -> bool:
        return len(self.estimate.mean) == 1 and not self.estimate.covariances

    @property
    def integrates(self) -> bool:
        return self.integrated is not None

    @property
    def all_reported(self) -> Values:
        return self._with_prefixes([own.reported for own in self.factors])

    def _with_prefixes(self, of_factors: Sequence[Values]) -> Values:
        """Join the factors' quantities. A further factor's mean is zero, and is left out."""
        return {
            prefix + name: x
            for prefix, own in zip(self.prefixes, of_factors, strict=True)
            for name, x in own.items()
            if not prefix or name != "mean"
        }

    def plugged_in(self) -> "GroupedPosterior":
        return replace(self, integrated=None)

    def choose_components(self, number: int, rng: np.random.Generator) -> Indices:
        """Return the component of each of so many draws."""
        return self.uncertain.resampled(number, rng)

    def draw_vectors(self, chosen: Indices, rng: np.random.Generator) -> DrawnVectors:
        """Draw once from each of the chosen components."""
        components = self.uncertain
        vectors = components.mean[chosen]
        values = jax.tree.map(lambda x: x[chosen], components.values)
        size, of_all = vectors.shape[1], np.arange(len(components.mean))
        for covariance, span in components.by_covariance():
            (own,) = np.nonzero(np.isin(chosen, of_all[span]))
            errors = covariance.errors(len(own), rng).T
            vectors[own] += errors[:, :size]
            self._move_linear_block(values[0], own, errors[:, size:])
        return DrawnVectors(vectors, values)

    def _move_linear_block(self, values: Values, draws: Indices, errors: Floats) -> None:
        with jax.enable_x64(True):
            sites = analyse(self.joint).sites("linear")
        for name, entries in unflatten(np.arange(errors.shape[1], dtype=float), sites).items():
            values[name][draws] += errors[:, entries.astype(int)]

    def draw_shared(self, number: int, rng: np.random.Generator) -> SharedDraws:
        components, chosen = self.uncertain, self.choose_components(number, rng)
        values = jax.tree.map(lambda x: x[chosen], components.values)
        of_all = np.arange(len(components.mean))
        for covariance, span in components.by_covariance():
            (own,) = np.nonzero(np.isin(chosen, of_all[span]))
            loadings = covariance.loadings[components.mean.shape[1] :]
            errors = rng.standard_normal((len(own), loadings.shape[1])) @ loadings.T
            self._move_linear_block(values[0], own, errors)
        tasks, *further = (described(*own, number) for own in zip(self.joints, values, strict=True))
        quantities = self._with_prefixes([own.reported for own in (tasks, *further)])
        are_draws = not components.covariances and len(components.mean) > 1
        return SharedDraws(
            quantities, tasks.population, tasks.params, None if are_draws else chosen
        )

    def draws(self, number: int, rng: np.random.Generator) -> Values:
        """A further factor's draws have its prefix, as in "movie.coef"."""
        components, chosen = self.uncertain, self.choose_components(number, rng)
        vectors, values = self.draw_vectors(chosen, rng)
        keys = random_keys(rng, number)
        local_stats = [components.local_stats[chosen]] + [None] * len(self.joint.terms.groups)
        parts = zip(self.joints, values, local_stats, strict=True)
        pairs = zip(in_data_units(self.joints, vectors), parts, strict=True)
        return self._with_prefixes(
            [{"coef": coef} | in_double(_reported_at, *given, keys) for coef, given in pairs]
        )

    @property
    def prefixes(self) -> list[str]:
        """What the names of each factor's sites start with."""
        return ["", *(prefix_of(name) for name, _ in self.joint.terms.groups)]


@jit
def _reported_at(joint: Joint, draws: Values, local_stats: Array | None, keys: Array) -> Values:
    """Return the shared quantities of each draw, and a draw of the likelihood's local sites."""

    def reported(draw: tuple[Values, Array | None, Array]) -> Values:
        values, stats, key = draw
        evaluation = joint.evaluate(values)
        if stats is None:
            return evaluation.reported
        return evaluation.reported | joint.likelihood.local(evaluation.shared.params, stats, key)

    return jax.lax.map(reported, (draws, local_stats, keys))
