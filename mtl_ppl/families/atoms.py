"""Sources that all the tasks of a mixture's component have in common: a process's atom.

The atom is a standard normal shared site. A sampler sees its value. EM integrates it out, since
a point estimate would give every task an atom of its own for free.
"""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from jaxtyping import Float

from mtl_ppl.families.sources import (
    ComponentState,
    Inverse,
    SourcePosterior,
    Sources,
    cavity,
    standard_divergence,
    standard_log_density,
)
from mtl_ppl.kernels.linalg import invert, outer, transform
from mtl_ppl.kernels.unwhiten import unwhiten_gaussian


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Atom(Sources):
    """An atom at a known value."""

    value: Float[Array, " sources"]

    @property
    def centred(self) -> bool:
        return False

    def resolve(self, setting: ComponentState, linear: Array) -> Sources:
        if setting.frozen_sites is not None:
            precision, H = setting.frozen_sites
            return _Settled(precision, -H @ linear)
        return self if setting.responsibilities is None else _Integrated(self.value, setting)

    def factorise(self, A: Array, state: None) -> Inverse:
        return Inverse(jnp.zeros_like(A[:1]), jnp.zeros(1))

    def mean(self, factors: Inverse, h: Array) -> Array:
        return jnp.broadcast_to(self.value, h.shape)

    def source_posterior(self, factors: Inverse, h: Array) -> SourcePosterior:
        strain = outer(self.value, self.value)[None]
        return SourcePosterior(self.mean(factors, h), factors.cov, jnp.zeros(len(h)), strain)

    def width(self, rank: int, setting: ComponentState) -> int:
        return 0 if setting.frozen_sites is None else rank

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


def has_atoms(family: Any) -> bool:
    return isinstance(getattr(family, "sources", None), Atom)


@dataclass(frozen=True)
class _Integrated(Atom):
    """An atom whose posterior pools the tasks, each by its share."""

    setting: ComponentState

    def _pool(self, values: Array) -> Array:
        return self.setting.total(values)[None]

    def factorise(self, A: Array, state: None) -> Inverse:
        return Inverse(*invert(jnp.eye(A.shape[-1]) + self._pool(A)))

    def solve(self, factors: Inverse, columns: Array) -> Array:
        return factors.cov @ self._pool(columns)

    def mean(self, factors: Inverse, h: Array) -> Array:
        return jnp.broadcast_to(transform(factors.cov, self._pool(h)), h.shape)

    def source_posterior(self, factors: Inverse, h: Array) -> SourcePosterior:
        mean, cov = self.mean(factors, h), factors.cov
        divergence = standard_divergence(mean[:1], *factors)[0]
        strain = cov + outer(mean[:1], mean[:1])
        return SourcePosterior(mean, cov, jnp.zeros(len(h)), strain, shared_divergence=divergence)

    def alone(self, A: Array, h: Array, since: Any) -> tuple[Array, Array]:
        source_posterior = self.source_posterior(self.factorise(A, None), h)
        return cavity(source_posterior, self.setting.weigh(A), self.setting.weigh(h))

    def settle(self, A: Array, H: Array) -> Any:
        precision, pooled = jnp.eye(A.shape[-1]) + self._pool(A), self._pool(H)
        others = precision - self.setting.weigh(A), pooled - self.setting.weigh(H)
        return others, (precision, pooled)


@dataclass(frozen=True)
class _Settled(Sources):
    """What the other fitted tasks said of the atom, as each task's own prior."""

    precision: Float[Array, "tasks sources sources"]
    shift: Float[Array, "tasks sources"]

    def factorise(self, A: Array, state: None) -> Inverse:
        return Inverse(*invert(self.precision + A))

    def mean(self, factors: Inverse, h: Array) -> Array:
        return transform(factors.cov, self.shift + h)

    def source_posterior(self, factors: Inverse, h: Array) -> SourcePosterior:
        mean, (prior_cov, prior_log_det) = self.mean(factors, h), invert(self.precision)
        moved = mean - transform(prior_cov, self.shift)
        spread = (self.precision * (factors.cov + outer(moved, moved))).sum(axis=(1, 2))
        divergence = (spread - h.shape[1] + factors.log_det - prior_log_det) / 2
        return SourcePosterior(mean, factors.cov, divergence, factors.cov + outer(mean, mean))

    def unwhiten(
        self, A: Array, h: Array, state: None, standard_normal: Array
    ) -> tuple[Array, Array]:
        # One draw serves all the tasks, so that those on one atom stay equal.
        sources, _ = unwhiten_gaussian(self.precision + A, self.shift + h, standard_normal[:1])
        return sources, standard_log_density(standard_normal)
