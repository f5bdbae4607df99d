"""The atoms of a Dirichlet process: sources that all the tasks of one component have in common.

An atom is a shared site with a standard normal prior. A sampler gives it a value. EM integrates it
out, since with point estimates every task could have an atom of its own at no cost.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from jaxtyping import Float

from mtl_ppl.families.block_uncertainty import Variation
from mtl_ppl.families.mixture import over
from mtl_ppl.families.sources import (
    AtomSites,
    ComponentState,
    Inverse,
    SourcePosterior,
    Sources,
    cavity,
    standard_divergence,
    standard_log_density,
)
from mtl_ppl.kernels.linalg import covariance_root, invert, outer, transform
from mtl_ppl.kernels.unwhiten import unwhiten_gaussian


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Atom(Sources):
    """An atom at a known value. `resolve` replaces it if the atom is to be integrated out."""

    value: Float[Array, " sources"]

    @property
    def centred(self) -> bool:
        return False

    def resolve(self, component_state: ComponentState, linear: Array) -> Sources:
        if component_state.atom_sites is not None:
            precision, H = component_state.atom_sites
            return _AtomGivenOthers(precision, -H @ linear)
        if component_state.responsibilities is not None:
            return _IntegratedAtom(self.value, component_state)
        return self

    def factorise(self, A: Array, state: None) -> Inverse:
        return Inverse(jnp.zeros_like(A[:1]), jnp.zeros(1))

    def mean(self, factors: Inverse, h: Array) -> Array:
        return jnp.broadcast_to(self.value, h.shape)

    def source_posterior(self, factors: Inverse, h: Array) -> SourcePosterior:
        score_moment = outer(self.value, self.value)[None]
        mean = self.mean(factors, h)
        return SourcePosterior(
            mean, factors.cov, divergence=jnp.zeros(len(h)), score_moment=score_moment
        )

    def width(self, rank: int, component_state: ComponentState) -> int:
        return 0 if component_state.atom_sites is None else rank

    def unwhiten(
        self, A: Array, h: Array, state: None, standard_normal: Array
    ) -> tuple[Array, Array]:
        return jnp.broadcast_to(self.value, h.shape), jnp.zeros(len(h))

    def log_normaliser(self, A: Array, h: Array, state: None, standard_normal: Array) -> Array:
        return h @ self.value - A.reshape(len(A), -1) @ outer(self.value, self.value).ravel() / 2

    def innovation(self, rank: int) -> dist.Distribution:
        return super().innovation(0)

    def from_innovations(self, innovations: Array) -> Array:
        return jnp.zeros((*innovations.shape[:-1], 1)) + self.value


def has_atoms(family: object) -> bool:
    """Whether the family's sources are atoms."""
    return isinstance(getattr(family, "sources", None), Atom)


def with_other_basis(sites: AtomSites, old: Array, new: Array) -> AtomSites:
    """Return what the same rows say of a stack of atoms, when another basis multiplies those.

    Symbols: T maps an atom under the new basis to the nearest under the old.
    """
    precision, H = sites
    root = over(lambda basis: covariance_root(basis.T @ basis), old)
    T, identity = (root @ root.mT @ old.mT @ new)[:, None], jnp.eye(precision.shape[-1])
    return identity + T.mT @ (precision - identity) @ T, T.mT @ H


@dataclass(frozen=True)
class _IntegratedAtom(Atom):
    """An atom during EM. Its posterior pools the tasks, weighted by their responsibilities."""

    component_state: ComponentState

    def _total(self, values: Array) -> Array:
        return self.component_state.total(values)[None]

    def factorise(self, A: Array, state: None) -> Inverse:
        return Inverse(*invert(jnp.eye(A.shape[-1]) + self._total(A)))

    def solve(self, factors: Inverse, columns: Array) -> Array:
        return factors.cov @ self._total(columns)

    def mean(self, factors: Inverse, h: Array) -> Array:
        return jnp.broadcast_to(transform(factors.cov, self._total(h)), h.shape)

    def source_posterior(self, factors: Inverse, h: Array) -> SourcePosterior:
        mean = self.mean(factors, h)
        divergence = standard_divergence(mean[:1], factors.cov, factors.log_det)[0]
        return SourcePosterior(
            mean=mean,
            cov=factors.cov,
            score_moment=factors.cov + outer(mean[:1], mean[:1]),
            divergence=jnp.zeros(len(h)),
            shared_divergence=divergence,
        )

    def averaged_posterior(
        self, factors: Inverse, h: Array, block: Variation, of_slope: Array
    ) -> SourcePosterior:
        posterior = self.source_posterior(factors, h)
        return posterior._replace(
            shared_divergence=posterior.shared_divergence + jnp.trace(block.cov[0]) / 2,
            score_moment=posterior.score_moment + block.cov,
            block=block,
        )

    def given_other_tasks(
        self, A: Array, h: Array, since: tuple[Array, Array] | None
    ) -> tuple[Array, Array]:
        source_posterior = self.source_posterior(self.factorise(A, None), h)
        return cavity(
            source_posterior, self.component_state.weigh(A), self.component_state.weigh(h)
        )

    def atom_sites(self, A: Array, H: Array) -> tuple[AtomSites, AtomSites]:
        precision = jnp.eye(A.shape[-1]) + self._total(A)
        pooled = self._total(H)
        # A fitted task must not count its own rows twice.
        of_others = (
            precision - self.component_state.weigh(A),
            pooled - self.component_state.weigh(H),
        )
        return of_others, (precision, pooled)


@dataclass(frozen=True)
class _AtomGivenOthers(Sources):
    """An atom after EM. Each task's prior for it is its posterior given the other fitted tasks."""

    precision: Float[Array, "tasks sources sources"]
    shift: Float[Array, "tasks sources"]

    def factorise(self, A: Array, state: None) -> Inverse:
        return Inverse(*invert(self.precision + A))

    def mean(self, factors: Inverse, h: Array) -> Array:
        return transform(factors.cov, self.shift + h)

    def source_posterior(self, factors: Inverse, h: Array) -> SourcePosterior:
        mean = self.mean(factors, h)
        prior_cov, prior_log_det = invert(self.precision)
        deviation = mean - transform(prior_cov, self.shift)
        trace = (self.precision * (factors.cov + outer(deviation, deviation))).sum(axis=(1, 2))
        divergence = (trace - h.shape[1] + factors.log_det - prior_log_det) / 2
        return SourcePosterior(
            mean, factors.cov, divergence, score_moment=factors.cov + outer(mean, mean)
        )

    def unwhiten(
        self, A: Array, h: Array, state: None, standard_normal: Array
    ) -> tuple[Array, Array]:
        # One draw serves all the tasks, so that those on one atom stay equal.
        sources, _ = unwhiten_gaussian(self.precision + A, self.shift + h, standard_normal[:1])
        return sources, standard_log_density(standard_normal)
